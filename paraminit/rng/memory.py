"""Memory that is cheap to touch for the first time."""

import ctypes
import functools
import sys
from collections.abc import Callable

import torch

_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = 14


def allocate(nbytes: int) -> torch.UntypedStorage:
    """Uninitialised memory from torch's CPU allocator, in huge pages where the OS offers them."""
    storage = torch.UntypedStorage(nbytes, device="cpu")
    if nbytes >= _HUGE_PAGE and sys.platform == "linux":
        start = storage.data_ptr()
        first = start + -start % _HUGE_PAGE
        _madvise()(first, (start + nbytes - first) // _HUGE_PAGE * _HUGE_PAGE, _MADV_HUGEPAGE)
    return storage


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return madvise
