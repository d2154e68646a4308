"""Simulated CUDA devices and NCCL for a CPU-only build of torch, with real values on real ranks.

It catches host and device tensors mixed, host tensors given to NCCL, the host following a device
pointer (a segmentation fault), two ranks on one GPU, device 0 on a worker thread, and a pinned
buffer reused before its copy ends. It counts copies, and the bytes on each device.

It cannot catch races between streams, which are all one queue. Its kernels are the CPU's, so it
has neither CUDA's numerics nor its random values, and says nothing of speed.
"""

import contextlib
import ctypes
import faulthandler
import hashlib
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

import torch
from filelock import FileLock

from . import nccl, runtime


class Counts(NamedTuple):
    """An upload is a copy from the host to a device. `after - before` gives a stretch's counts."""

    uploads: int
    uploaded_bytes: int
    blocking_uploads: int
    default_stream_copies: int
    pinned_allocations: int
    pinned_bytes: int

    def __sub__(self, earlier):
        return Counts(*(now - then for now, then in zip(self, earlier, strict=True)))


def counts():
    numbers = (ctypes.c_int64 * len(Counts._fields))()
    ctypes.CDLL(str(build())).read_counts(numbers)
    return Counts(*numbers)


def stop_checking_copies():
    """For timings. The check duplicates each asynchronous copy, which a real GPU does not."""
    ctypes.CDLL(str(build())).stop_checking_copies()


def install():
    """Give this process $SIMGPU_COUNT devices (default 4), for good.

    Call it before importing any library that looks for a GPU.
    """
    library = ctypes.CDLL(str(build()))
    library.install()
    runtime.install(library)
    nccl.install()
    faulthandler.enable()  # following a device pointer is a segmentation fault: say where


@contextlib.contextmanager
def fused_attention():
    """Attention allocates what CUDA's fused kernels do, where they apply. It drops nothing out."""
    aten = torch.ops.aten

    def attention(query, key, value, mask=None, dropout_p=0.0, is_causal=False, **options):
        is_flash = query.itemsize == 2 and mask is None
        if not (is_flash or query.size(1) == key.size(1)):
            arguments = query, key, value, mask, dropout_p, is_causal
            return aten.scaled_dot_product_attention.default.decompose(*arguments, **options)
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.where(mask, 0.0, -torch.inf).to(query.dtype)
        fused = aten._scaled_dot_product_flash_attention_for_cpu
        return fused(query, key, value, 0.0, is_causal, attn_mask=mask, scale=options.get("scale"))[
            0
        ]

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("scaled_dot_product_attention", attention, "AutogradCUDA")
        yield


def build():
    """Compile device.cpp into $SIMGPU_CACHE (default ~/.cache/simgpu), unless it is there."""
    source, home = Path(__file__).with_name("device.cpp"), Path(torch.__file__).parent
    key = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    cache = Path(os.environ.get("SIMGPU_CACHE") or Path.home() / ".cache" / "simgpu")
    cache.mkdir(parents=True, exist_ok=True)
    library, unfinished = cache / f"{key}.so", cache / f"{key}.unfinished"
    with FileLock(cache / f"{key}.lock"):
        if not library.exists():
            command = [os.environ.get("CXX", "g++"), "-std=c++20", "-O0", "-shared", "-fPIC"]
            command += [source, f"-I{home / 'include'}", f"-L{home / 'lib'}"]
            subprocess.run([*command, "-lc10", "-ltorch_cpu", "-o", unfinished], check=True)
            unfinished.rename(library)
    return library
