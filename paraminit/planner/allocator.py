"""How much memory CUDA's caching allocator reserves for a series of allocations on one stream.

The allocator takes segments from the driver, and keeps them. A request gets the smallest free block
that fits, and a new segment if there is none. Free neighbours in a segment merge, but segments
never do. So a job reserves more than its tensors ever take at one time.

A trace knows an allocation by its size alone, since the events of equal blocks are copies. A
release is taken to be that of the latest allocation of its size, as it mostly is in autograd.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterable

_MIB = 2**20
# These are the allocator's defaults, from c10/core/AllocatorConfig.h.
_ALIGNMENT = 512
_LARGEST_SMALL, _SMALL_SEGMENT = 1 * _MIB, 2 * _MIB
_LARGEST_SHARED, _SHARED_SEGMENT = 10 * _MIB, 20 * _MIB
_OWN_SEGMENT_ALIGNMENT = 2 * _MIB


def reserved_bytes(moves: Iterable[int]) -> int:
    """Return the bytes that the allocator reserves to serve `moves`.

    A positive move allocates that many bytes, and a negative move releases an allocation.
    """
    small, large = _Pool(least_remainder=_ALIGNMENT), _Pool(least_remainder=_LARGEST_SMALL + 1)
    for move in moves:
        if not move:
            continue
        size = _round_up(abs(move), _ALIGNMENT)
        pool = small if size <= _LARGEST_SMALL else large
        if move > 0:
            pool.allocate(size)
        else:
            pool.release(size)
    return small.reserved + large.reserved


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _segment_for(size: int) -> int:
    """Return the size of the segment that the allocator creates for a request of `size`."""
    if size <= _LARGEST_SMALL:
        return _SMALL_SEGMENT
    return _SHARED_SEGMENT if size < _LARGEST_SHARED else _round_up(size, _OWN_SEGMENT_ALIGNMENT)


class _Pool:
    """One of the allocator's two pools, for small or for large requests.

    Segments lie at made-up addresses, with a gap after each so that they cannot merge.
    """

    def __init__(self, least_remainder: int) -> None:
        self.reserved = 0
        self._least_remainder, self._next_address = least_remainder, 0
        self._free: list[tuple[int, int]] = []
        """The size and start of each free block, in order."""
        self._end_of_free: dict[int, int] = {}
        self._start_of_free: dict[int, int] = {}
        self._used: dict[int, list[tuple[int, int]]] = defaultdict(list)
        """The start and end of each block in use, by the size that was asked for."""

    def allocate(self, size: int) -> None:
        place = bisect.bisect_left(self._free, (size, 0))
        if place < len(self._free):
            start = self._free[place][1]
            end = self._remove_free(start)
        else:
            start, end = self._next_address, self._next_address + _segment_for(size)
            self.reserved += end - start
            self._next_address = end + 1
        if end - start - size >= self._least_remainder:
            self._add_free(start + size, end)
            end = start + size
        self._used[size].append((start, end))

    def release(self, size: int) -> None:
        if not self._used[size]:  # A pipeline's stage releases what another stage has allocated.
            return
        start, end = self._used[size].pop()
        if end in self._end_of_free:
            end = self._remove_free(end)
        if start in self._start_of_free:
            start = self._start_of_free[start]
            self._remove_free(start)
        self._add_free(start, end)

    def _remove_free(self, start: int) -> int:
        """Remove the memory block at `start` from the free list, and return its end."""
        end = self._end_of_free.pop(start)
        del self._start_of_free[end]
        del self._free[bisect.bisect_left(self._free, (end - start, start))]
        return end

    def _add_free(self, start: int, end: int) -> None:
        self._end_of_free[start], self._start_of_free[end] = end, start
        bisect.insort(self._free, (end - start, start))
