"""Keep many reads in flight while files are on slow storage.

A read from the page cache keeps a core busy, so threads beyond the cores would only add cost. A
read from a disk or a network mostly waits. So while any such file is open, replay hands its sources
to a pool whose size does not depend on the cores, and goes on to the next tensor.
"""

import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch

from paraminit.base import interrupts
from paraminit.tape.replay.planning import Segment

READERS = 16
# How many elements of a tensor one reader takes. A plain copy is a single read call, and disks are
# faster with long reads. A cast or a slice of columns takes several calls in a row.
PLAIN_CHUNK = 1 << 23
READ_CHUNK = 1 << 20
# A longer queue would only make the progress bar run ahead.
_MAX_QUEUED = 4 * READERS

_slow_files: "weakref.WeakSet[object]" = weakref.WeakSet()


def note_slow_file(file: object) -> None:
    """Make new sessions use the reader threads for as long as `file` is alive."""
    _slow_files.add(file)


def has_slow_files() -> bool:
    return bool(_slow_files)


def is_worth_handing_over(out: torch.Tensor, *, defer: bool) -> bool:
    """Return whether to use the readers. They gain nothing if the caller waits for one chunk."""
    return defer or out.numel() > READ_CHUNK


class Readers:
    """A pool of threads for slow reads, with a bounded queue."""

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(READERS, "paraminit-read")
        self._queued: deque[Future[None]] = deque()

    def submit(
        self, segments: list[Segment], dtype: torch.dtype, read: Callable[[Segment], None]
    ) -> None:
        """Have the readers `read` the segments of a tensor of `dtype`, in chunks."""
        for segment in segments:
            is_plain = segment.piece.source.is_contiguous and segment.node.dtype == dtype
            limit = PLAIN_CHUNK if is_plain else READ_CHUNK
            for chunk in segment.chunks(limit):
                self._wait_until(_MAX_QUEUED - 1)
                self._queued.append(self.pool.submit(read, chunk))

    def finish(self) -> None:
        self._wait_until(0)

    def _wait_until(self, left: int) -> None:
        """Wait until at most `left` reads are queued. On an error, stop all reads first."""
        try:
            while len(self._queued) > left:
                interrupts.check()
                self._queued.popleft().result()
        except BaseException:
            wait([future for future in self._queued if not future.cancel()])
            self._queued.clear()
            raise
