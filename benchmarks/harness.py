"""Time and weigh a piece of start-up in new processes, on real ranks or as one rank of many."""

import ctypes
import hashlib
import mmap
import multiprocessing
import os
import re
import socket
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from paraminit import rng
from paraminit.ranks.devices import job_device
from paraminit.ranks.dtensor import local

MIB = 1 << 20
_M_MMAP_THRESHOLD = -3  # glibc's
_TOUCH_MARGIN = 2048  # MiB, since some goes back to the host while a run is under way
# Does the imports and set-up that are not to be timed, and returns the work that is.
Method = Callable[..., Callable[[], nn.Module]]


class Run(NamedTuple):
    """The slowest and fullest rank's figures. Memory is the growth over the start, in MiB."""

    seconds: float
    peak: float
    shard: float
    digest: str
    system: float
    """CPU seconds in the kernel, most of them on page faults."""
    cpu: float
    """CPU seconds in all."""
    first: float = 0
    """The seconds of a run before which no memory was touched."""


def measure(
    method: Method,
    *args: Any,
    ranks: int = 1,
    playing: int | None = None,
    touch: float = 0,
    start: str = "spawn",
) -> Run:
    """Run on `ranks` real ranks, or with `playing` as the middle rank of that many fake ones.

    Each rank touches and frees `touch` MiB just before the clock starts. `start` is how
    multiprocessing starts it.
    """
    rng.kernel_status()  # the one compilation on a new machine is no part of a start-up
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with ProcessPoolExecutor(ranks, multiprocessing.get_context(start)) as pool:
        places = [_Place(rank, ranks, port, playing) for rank in range(ranks)]
        calls = [pool.submit(_rank, method, args, place, touch) for place in places]
        runs = [call.result() for call in calls]
    return max(runs)._replace(
        peak=max(run.peak for run in runs),
        shard=max(run.shard for run in runs),
        cpu=max(run.cpu for run in runs),
        digest="".join(run.digest for run in runs),
    )


def best(count: int, method: Method, *args: Any, **options: Any) -> Run:
    """The fastest of a first run and `count` more, with the highest peak.

    A virtual machine may hand idle memory back to its host, and then take far longer to get it
    again than any method takes to fill it. The first run tells how much to fetch before the others.
    """
    first = measure(method, *args, **options)
    touch = first.peak + _TOUCH_MARGIN / options.get("ranks", 1)
    runs = [first, *(measure(method, *args, touch=touch, **options) for _ in range(count))]
    return min(runs)._replace(peak=max(run.peak for run in runs), first=first.seconds)


def table(header: list[str], rows: list[list[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


class _Place(NamedTuple):
    rank: int
    ranks: int
    port: int
    playing: int | None


def _rank(method: Method, args: Any, place: _Place, touch: float) -> Run:
    ranks = place.ranks
    if ranks > 1 or place.playing:
        _join(*place)
    device = job_device()
    work = method(*args)
    _touch(int(touch * MIB), ranks)
    Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    before = resident("VmRSS")
    torch.manual_seed(0)
    began, system, cpu = time.perf_counter(), os.times().system, time.process_time()
    model = work()
    if device.type != "cpu":
        torch.accelerator.synchronize()
    seconds, system = time.perf_counter() - began, os.times().system - system
    cpu, peak = time.process_time() - cpu, resident("VmHWM") - before
    parts = [local(getattr(p, "ds_tensor", p)).detach() for p in model.parameters()]
    if device.type != "cpu":
        peak += torch.accelerator.max_memory_allocated() / MIB
    digest = hashlib.sha1()
    for part in parts:
        digest.update(part.cpu().flatten().view(torch.uint8).numpy().data)
    if ranks > 1:
        dist.barrier()
    shard = sum(local(part).nbytes for part in (*parts, *model.buffers())) / MIB
    return Run(seconds, peak, shard, digest.hexdigest(), system, cpu)


def _touch(nbytes: int, ranks: int) -> None:
    """All ranks hold theirs at once, so that none touches what another has just freed."""
    memory = torch.empty(0, dtype=torch.uint8).set_(rng.allocate(nbytes))
    memory[:: mmap.PAGESIZE].zero_()
    if ranks > 1:
        dist.barrier()


def _join(rank: int, ranks: int, port: int, playing: int | None) -> None:
    """Each rank gets one thread, as under torchrun on a node with a core for each."""
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    if playing:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", rank=playing // 2, world_size=playing, store=FakeStore())
    else:
        dist.init_process_group(dist.get_default_backend_for_device(job_device()))


def return_freed_memory() -> None:
    """Make malloc return large freed blocks to the system, so that a peak is of memory in use."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, MIB)


def resident(field: str) -> float:
    """A size from /proc, such as VmRSS, in MiB."""
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) / 1024
