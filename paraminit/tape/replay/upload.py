"""Copy values from the host to a device. Draws, files and computed values all take this path.

Values are made in a few pinned buffers. Threads fill some buffers while others are being copied,
and a buffer is reused once its copy has ended. Only the calling thread talks to the device, on its
current stream, so the copies are ordered with whatever the caller queues before and afterwards.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from paraminit._compat import torch_ops

# A buffer is large enough for a copy to reach full bandwidth, and to hide Python's overhead.
BUFFER_BYTES = 8 << 20
MAX_BUFFERS = 16
# This many buffers are reserved for copies in flight, however many threads could fill them.
MIN_COPYING = 2
# Parts that share a copy land in a device temporary, of at most 1/16 of all that was uploaded.
PACKED_SHARE = 16
ALIGNMENT = 64

Fill = Callable[[torch.Tensor], object]


class _Part(NamedTuple):
    """Bytes [start, stop) of a buffer contain the values of `target`, in row-major order."""

    target: torch.Tensor
    start: int
    stop: int

    def within(self, memory: torch.Tensor, origin: int = 0) -> torch.Tensor:
        """Return this part's values in `memory`, which starts at byte `origin` of the buffer."""
        values = memory[self.start - origin : self.stop - origin].view(self.target.dtype)
        return values.view(self.target.shape)

    def leads_to(self, target: torch.Tensor) -> bool:
        """Return whether `target` directly follows this part's target in the same storage."""
        current = self.target
        return (
            current.is_contiguous()
            and target.is_contiguous()
            and current.dtype == target.dtype
            and current.untyped_storage() is target.untyped_storage()
            and current.storage_offset() + current.numel() == target.storage_offset()
        )


@dataclass
class _Batch:
    """One use of a pinned buffer: the parts in it, and the functions that will fill them."""

    buffer: torch.Tensor
    device: torch.device
    parts: list[_Part] = field(default_factory=list)
    fills: list[tuple[Fill, torch.Tensor]] = field(default_factory=list)

    def place(self, target: torch.Tensor) -> torch.Tensor | None:
        """Reserve and return buffer memory for the values of `target`, or None if it won't fit."""
        last = self.parts[-1] if self.parts else None
        extends = last is not None and last.leads_to(target)
        used = last.stop if last else 0
        start = used if extends else used + -used % ALIGNMENT
        part = _Part(target, start, start + target.nbytes)
        if part.stop > len(self.buffer) or target.device != self.device:
            return None
        if last and extends:
            joined = last.target.as_strided((last.target.numel() + target.numel(),), (1,))
            self.parts[-1] = _Part(joined, last.start, part.stop)
        else:
            self.parts.append(part)
        return part.within(self.buffer)

    def fill(self) -> None:
        with torch_ops.plain_torch():
            for fill, staged in self.fills:
                fill(staged)


class Upload:
    """The pipeline of pinned buffers. A batch is first open, then filling, and then copying.

    Writes reach the device in the order given. Until `finish`, any of them may be under way.
    """

    def __init__(self, pool: Executor | None, threads: int) -> None:
        self._pool = pool
        # Each thread has a buffer to fill, and one more that waits for it.
        self._most_filling = min(2 * threads, MAX_BUFFERS - MIN_COPYING)
        self._open: _Batch | None = None
        self._filling: deque[tuple[_Batch, Future[None] | None]] = deque()
        self._copying: deque[tuple[torch.Tensor, torch.Event]] = deque()
        self._uploaded = 0

    def write(self, target: torch.Tensor, fill: Fill, *, now: bool = False) -> None:
        """Queue a write to `target`, which has at most `BUFFER_BYTES`.

        `fill` writes the values into a host tensor of the target's shape and dtype. It runs later
        and on any thread, unless `now` is set. It must not upload anything itself.
        """
        while self._open is None or (staged := self._open.place(target)) is None:
            self._close()
            self._open = _Batch(self._free_buffer(target.device), target.device)
        if now or self._pool is None:
            fill(staged)
        else:
            self._open.fills.append((fill, staged))

    def flush(self) -> None:
        """Queue every copy, so that later work on the caller's stream sees the values."""
        self._close()
        while self._filling:
            self._send_oldest()

    def finish(self) -> None:
        """Flush, wait for the copies to end, and release the buffers."""
        self.flush()
        while self._copying:
            self._copying.popleft()[1].synchronize()

    def _close(self) -> None:
        """Hand the open batch to a thread that fills it."""
        batch, self._open = self._open, None
        if batch is not None:
            filled = self._pool.submit(batch.fill) if self._pool and batch.fills else None
            self._filling.append((batch, filled))

    def _free_buffer(self, device: torch.device) -> torch.Tensor:
        """Return a buffer for the next batch: a new buffer, or the oldest once it is copied."""
        while self._filling:
            _, filled = self._filling[0]
            if filled and not filled.done() and len(self._filling) < self._most_filling:
                break
            self._send_oldest()
        # Pinning is slower than filling, so allocate a new buffer only to avoid waiting.
        is_idle = len(self._copying) > MIN_COPYING and self._copying[0][1].query()
        count = len(self._filling) + len(self._copying)
        if count < self._most_filling + MIN_COPYING and not is_idle:
            # Pinning initialises the current device, so make the target's device current.
            with torch.accelerator.device_index(device.index):
                return torch.empty(BUFFER_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
        buffer, copied = self._copying.popleft()
        copied.synchronize()
        return buffer

    def _send_oldest(self) -> None:
        """Wait until the oldest batch is filled, and queue its copies to the device."""
        batch, filled = self._filling.popleft()
        if filled:
            filled.result()
        self._uploaded += batch.parts[-1].stop
        with torch_ops.plain_torch():
            for parts in _packs(batch.parts, self._uploaded // PACKED_SHARE):
                _copy(parts, batch)
        copied = torch.accelerator.current_stream(batch.device).record_event()
        self._copying.append((batch.buffer, copied))


def _packs(parts: list[_Part], limit: int) -> Iterator[list[_Part]]:
    """Group neighbouring parts into packs of at most `limit` bytes. A larger part goes alone."""
    pack: list[_Part] = []
    for part in parts:
        if pack and part.stop - pack[0].start > limit:
            yield pack
            pack = []
        pack.append(part)
    yield pack


def _copy(parts: list[_Part], batch: _Batch) -> None:
    """Send the parts in one transfer. The device then copies them to their strided targets."""
    first = parts[0]
    if len(parts) == 1 and first.target.is_contiguous():
        first.target.copy_(first.within(batch.buffer), non_blocking=True)
        return
    arrived = batch.buffer[first.start : parts[-1].stop].to(batch.device, non_blocking=True)
    for part in parts:
        part.target.copy_(part.within(arrived, first.start))
