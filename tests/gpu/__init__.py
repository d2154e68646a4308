"""Run a function on ranks that have GPUs: real ones where there are some, or else simulated ones.

The simulator cannot be taken out of a process, and CUDA does not survive a fork. So the ranks are
forked from a server of their own, which has the slow imports behind it and has used no GPU.
"""

import functools
import multiprocessing
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

# In a rank too, where the simulator makes `torch.cuda.is_available()` true.
SIMULATED = torch.version.cuda is None and torch.version.hip is None

GPUS = int(os.environ.get("SIMGPU_COUNT", 4)) if SIMULATED else torch.cuda.device_count()

# For tests that hold on any number of ranks, so that one real GPU runs them too.
RANKS = 2 if GPUS > 1 else 1

needs_simulator = pytest.mark.skipif(not SIMULATED, reason="needs the simulated GPUs")


def run_on_gpus(world_size, function, *args, backend=None, strays=False, timeout=300, **kwargs):
    """Call a module-level `function` on every rank, and return the results in rank order.

    A rank starts as torchrun leaves it: no GPU selected, no process group. With a `backend`, such
    as "nccl", it has selected its GPU and started the group. It fails if it ever allocated on
    another GPU than its own, unless `strays` allows that. Return tensors on the host.
    """
    if world_size > GPUS:
        pytest.skip(f"needs {world_size} GPUs, or a CPU-only build of torch to simulate them")
    call = pickle.dumps((function, args, kwargs))
    server, connection = _server()
    try:
        connection.send(
            (sys.path, os.getcwd(), dict(os.environ), world_size, timeout, call, backend, strays)
        )
        ok, result = pickle.loads(connection.recv_bytes())
    except BaseException:  # a late answer would be taken for the next call's
        server.kill()
        _server.cache_clear()
        raise
    assert ok, result
    return result


def own_gpu():
    """The GPU of this rank."""
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]))


@functools.cache
def _server():
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        command = [sys.executable, "-m", "tests.gpu.server", str(theirs.fileno())]
        root = Path(__file__).parents[2]
        return subprocess.Popen(command, pass_fds=[theirs.fileno()], cwd=root), ours
