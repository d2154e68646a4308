"""The process that forks the ranks of `run_on_gpus`. It ends with the process that started it."""

import contextlib
import gc
import importlib.util
import multiprocessing.connection
import os
import pickle
import sys
import traceback
from unittest import mock

import torch
import torch.distributed as dist

import paraminit
from tests.gpu import SIMULATED, own_gpu, simulator

SETTINGS = {
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # or else asking for a GPU spoils later forks
    "USE_HUB_KERNELS": "NO",  # or else transformers downloads CUDA kernels
}


def serve(connection):
    adopt(dict(os.environ))
    torch.set_num_threads(1)  # a thread pool would not survive the forks
    if SIMULATED:
        simulator.install()
    if SIMULATED and importlib.util.find_spec("bitsandbytes"):
        # It then runs its pure-torch kernels, and does not start the first GPU in this process.
        with mock.patch("torch.cuda.is_available", return_value=False):
            importlib.import_module("bitsandbytes")
    from tests.preload import finish_imports
    from tests.ranks import run_ranks  # only now, since it looks for a GPU

    warm_up()

    context = multiprocessing.get_context("fork" if SIMULATED or forks_work() else "spawn")
    while True:
        sys.path[:], folder, environment, world_size, timeout, call, *options = connection.recv()
        try:
            os.chdir(folder)
            adopt(environment)
            if SIMULATED:  # import the test's module once; on real GPUs that might start CUDA
                pickle.loads(call)
                finish_imports()
            how = {"backend": None, "timeout": timeout, "context": context}
            answer = True, run_ranks(world_size, be_rank, call, *options, **how)
        except AssertionError as error:
            answer = False, str(error)
        except Exception:
            answer = False, traceback.format_exc()
        connection.send_bytes(pickle.dumps(answer))


def warm_up():
    """Pay for first uses once, on the host, and spare the ranks from collecting the imports."""
    with paraminit.InitContext(lazy=True):
        model = torch.nn.Linear(64, 64)
    paraminit.materialize(model, threads=1)
    gc.freeze()


def adopt(environment):
    os.environ.clear()
    os.environ.update(environment | SETTINGS)
    os.environ.pop("DS_ACCELERATOR", None)  # the tests on the CPU set it


def forks_work():
    """False if one of the imports has started CUDA."""
    probe = multiprocessing.get_context("fork").Process(target=torch.cuda.synchronize)
    probe.start()
    probe.join()
    return probe.exitcode == 0


def be_rank(call, backend, strays):
    function, args, kwargs = pickle.loads(call)
    if backend:
        torch.cuda.set_device(own_gpu())
        dist.init_process_group(backend)
    result = function(*args, **kwargs)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize(own_gpu())  # the simulator checks unfinished copies here
        for index in set(range(torch.cuda.device_count())) - {own_gpu().index}:
            size = torch.cuda.max_memory_allocated(index)
            assert strays or not size, f"{size} bytes were allocated on cuda:{index}"
    return result


if __name__ == "__main__":
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        serve(multiprocessing.connection.Connection(int(sys.argv[1])))
    os._exit(0)  # tearing the libraries down takes seconds
