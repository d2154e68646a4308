"""Allocate host memory in huge pages, which makes the first write to it cheaper."""

import contextlib
import ctypes
import functools
import mmap
import sys
from collections.abc import Iterator
from ctypes import c_int, c_long, c_size_t, c_void_p

import torch

_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = 14


def allocate(nbytes: int) -> torch.UntypedStorage:
    """Allocate uninitialised memory from torch's CPU allocator, in huge pages where possible."""
    if nbytes < _HUGE_PAGE or sys.platform != "linux":
        return torch.UntypedStorage(nbytes, device="cpu")
    with _next_mapping_ends_on_a_huge_page(nbytes):
        storage = torch.UntypedStorage(nbytes, device="cpu")
    # Only huge pages that lie wholly inside the range are used, so nothing extra becomes resident.
    lead = storage.data_ptr() % mmap.PAGESIZE
    _libc().madvise(storage.data_ptr() - lead, nbytes + lead, _MADV_HUGEPAGE)
    return storage


@contextlib.contextmanager
def _next_mapping_ends_on_a_huge_page(nbytes: int) -> Iterator[None]:
    """Make the allocation in this `with` block end on a huge page boundary.

    Unaligned ends would put 2 MiB of it in small pages. Linux maps at the top of the highest gap
    that fits, so this occupies the top of that gap, down to a boundary. The start is left
    unaligned, because malloc's header puts a small page there anyway. With another allocator, or a
    thread that maps meanwhile, the memory lands elsewhere, which is harmless.
    """
    libc = _libc()
    size = (nbytes // _HUGE_PAGE + 3) * _HUGE_PAGE + mmap.PAGESIZE
    start = libc.mmap(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    if start == c_void_p(-1).value:
        yield
        return
    boundary = (start + size - 1) // _HUGE_PAGE * _HUGE_PAGE
    libc.munmap(start, boundary - start)
    try:
        yield
    finally:
        libc.munmap(boundary, start + size - boundary)


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.madvise.argtypes = [c_void_p, c_size_t, c_int]
    libc.munmap.argtypes = [c_void_p, c_size_t]
    libc.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, c_long]
    libc.mmap.restype = c_void_p
    return libc
