"""Read a box of a tensor that lies in a file.

Bytes are read, not mapped: they land in their final memory, no file page counts towards the
process, and a file that shrinks meanwhile gives an error rather than a SIGBUS.

A box is read with as few calls as pay off. Short gaps between its elements are read through, and
long gaps are skipped. Data that needs a cast or other strides passes through a small staging
buffer.
"""

import contextlib
import ctypes
import random
import re
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from paraminit.base.boxes import Region
from paraminit.base.views import Piece, View, coalesce
from paraminit.tape.replay.readers import note_slow_file
from paraminit.weights.checkpoint import load_error
from paraminit.weights.identity import CheckpointTensor, read_sample, sampled_ranges
from paraminit.weights.pinning import Pin, Stream, Version
from paraminit.weights.places import place_of_file

# The size of the staging buffer, which should fit in the processor's cache.
STAGED_BYTES = 1 << 20
# Reading through a gap shorter than this costs less than another call.
GAP_BYTES = 1 << 14
# A read that takes longer than this did not come from the page cache.
CACHED_SECONDS = 20e-6
# With round trips this long, as on shared storage, a gap of many rows costs less than another call.
REMOTE_SECONDS = 1e-3
REMOTE_GAP_BYTES = STAGED_BYTES // 2
# Read-ahead also fetches other ranks' slices, so it only pays for reads of at least this size.
READ_AHEAD_BYTES = 8 << 20
_LFS_POINTER = b"version https://git-lfs"
_IN_HUB_CACHE = re.compile(r"/snapshots/([0-9a-f]{40})/")


class File:
    """A checkpoint file, pinned as it was when opened, whatever happens to its name afterwards.

    Attributes:
        head: The first bytes, which show the format.
        commit: The Hub commit that the file is from, if it is in the Hub's cache.
        is_remote: Whether a read takes as long as on network storage.
    """

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise load_error(
                path, "the file is missing." if not path.exists() else "it is not a file."
            )
        self.path = path
        self.commit = cached[1] if (cached := _IN_HUB_CACHE.search(path.as_posix())) else None
        with _refusing(path):
            self._pin = Pin.of(path)
        self.size, self.place = self._pin.version.size, place_of_file(path, self._pin.version)
        with self.open() as stream:
            self.head = stream.read(64)
            latency = _latency(stream, self.size)
        self.is_remote = latency >= REMOTE_SECONDS
        if latency > CACHED_SECONDS:
            note_slow_file(self)
        if not self.head:
            raise load_error(path, "the file is empty. Download or save it again.")
        if self.head.startswith(_LFS_POINTER):
            raise load_error(path, "it is a Git LFS pointer, not the weights. Run `git lfs pull`.")
        if self.head.lstrip().lower().startswith((b"<!doctype", b"<html")):
            raise load_error(path, "it is a web page, not the weights. Download the file itself.")

    def is_at_its_path(self) -> bool:
        """Return whether `path` still leads to this file, unchanged."""
        return self.path.exists() and Version.of(self.path.stat()) == self._pin.version

    @contextlib.contextmanager
    def open(self) -> Iterator[Stream]:
        with _refusing(self.path), self._pin.open() as stream:
            stream.allow_read_ahead(False)
            yield stream


def _latency(stream: Stream, size: int) -> float:
    """Measure the seconds to read a byte, at random offsets that no other rank has just cached."""
    seconds, byte, places = [], memoryview(bytearray(1)), random.SystemRandom()
    for place in [places.randrange(size or 1) for _ in range(3)]:
        began = time.perf_counter()
        stream.read_at(byte, place)
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


@contextlib.contextmanager
def _refusing(path: Path) -> Iterator[None]:
    """Turn an `OSError` into a `WeightsError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise load_error(path, f"{error.strerror or error}.") from error


class FileTensor(CheckpointTensor):
    """A tensor in a file: a `view` of the storage that begins at byte `start` of `file`."""

    def __init__(self, file: File, start: int, view: View, dtype: torch.dtype) -> None:
        self.shape, self.dtype, self.label = torch.Size(view.shape), dtype, file.path.name
        self._file, self.start, self._view = file, start, view
        self.commit = file.commit

    @property
    def place(self) -> object:
        """A value that is equal in two processes only if both read the same bytes."""
        return self._file.place, self.start, self._view, self.dtype

    def has_place_of(self, other: object) -> bool:
        """Return whether both are the same bytes, as tied tensors are in a `torch.save` file."""
        return isinstance(other, FileTensor) and vars(self) == vars(other)

    def sample(self) -> bytes:
        if not self._view.is_contiguous:
            return read_sample(self.shape, self.dtype, self.read)
        size, parts = self.dtype.itemsize, []
        with self._file.open() as stream:
            for span in sampled_ranges(self._view.numel):
                stream.seek(self.start + (self._view.offset + span.start) * size)
                parts.append(stream.read(len(span) * size))
        return b"".join(parts)

    def read(self, region: Region, out: torch.Tensor) -> None:
        if not out.numel():
            return
        piece = Piece(*coalesce(self._view.box(region), View(tuple(out.shape), out.stride())))
        is_raw = out.is_cpu and out.dtype == self.dtype
        with self._file.open() as stream:
            if self._is_column_slice(piece):
                self._read_rows(stream, piece, out)
                return
            for source, target in self._spans(piece):
                length = (source.end - source.offset) * self.dtype.itemsize
                stream.allow_read_ahead(length >= READ_AHEAD_BYTES)
                if is_raw and source.is_contiguous and target.is_contiguous:
                    address = out.data_ptr() + target.offset * self.dtype.itemsize
                    self._read_bytes(stream, source, address)
                else:
                    self._read_staged(stream, Piece(source, target), out)

    def _is_column_slice(self, piece: Piece) -> bool:
        """Return whether the piece consists of short rows with long gaps between them."""
        shape, strides, _ = piece.source
        is_short = shape[-1] * self.dtype.itemsize <= STAGED_BYTES
        return strides[1:] == (1,) and is_short and self._has_gap(piece.source)

    def _has_gap(self, view: View) -> bool:
        gap = REMOTE_GAP_BYTES if self._file.is_remote else GAP_BYTES
        return _has_gap(view, self.dtype.itemsize, gap)

    def _read_rows(self, stream: Stream, piece: Piece, out: torch.Tensor) -> None:
        """Read a column slice with one call for each row, and little other work.

        Tensor parallelism asks for thousands of such rows.
        """
        size = self.dtype.itemsize
        width, stride = piece.source.shape[1] * size, piece.source.strides[0] * size
        memory = memoryview(bytearray(min(piece.source.numel * size, STAGED_BYTES)))
        buffer = torch.frombuffer(memory, dtype=self.dtype, count=len(memory) // size)
        slots = [memory[at : at + width] for at in range(0, len(memory) - width + 1, width)]
        for source, target in piece.chunks(len(buffer)):
            first = self.start + source.offset * size
            for row, slot in enumerate(slots[: source.shape[0]]):
                if stream.read_at(slot, first + row * stride) != width:
                    raise load_error(self._file.path, "the file is truncated.")
            target.on(out).copy_(View.contiguous(source.shape).on(buffer))

    def _spans(self, piece: Piece, dim: int = 0) -> Iterator[Piece]:
        """Cut a piece at the long gaps between its elements."""
        if not self._has_gap(piece.source):
            yield piece
            return
        for index in range(piece.source.shape[dim]):
            yield from self._spans(piece.narrow(dim, index, index + 1), dim + 1)

    def _read_staged(self, stream: Stream, piece: Piece, out: torch.Tensor) -> None:
        """Read a piece into the staging buffer, and copy it from there to `out`, part by part."""
        limit = STAGED_BYTES // self.dtype.itemsize
        span = piece.source.end - piece.source.offset
        buffer = torch.empty(min(span, limit), dtype=self.dtype, device="cpu")
        for source, target in _within(piece, limit):
            self._read_bytes(stream, source, buffer.data_ptr())
            target.on(out).copy_(source._replace(offset=0).on(buffer))

    def _read_bytes(self, stream: Stream, view: View, address: int) -> None:
        """Read all bytes from the view's first element to its last into memory at `address`."""
        count = (view.end - view.offset) * self.dtype.itemsize
        # Going through numpy would make the storage unresizable for good.
        memory = memoryview((ctypes.c_ubyte * count).from_address(address)).cast("B")
        if stream.read_at(memory, self.start + view.offset * self.dtype.itemsize) != count:
            raise load_error(self._file.path, "the file is truncated.")


def bytes_to_read(view: View, itemsize: int) -> int:
    """Return how many bytes a read of `view` fetches: its elements, and the short gaps between."""
    if not _has_gap(view, itemsize, GAP_BYTES):
        return (view.end - view.offset) * itemsize
    return view.shape[0] * bytes_to_read(View(view.shape[1:], view.strides[1:]), itemsize)


def _has_gap(view: View, itemsize: int, gap: int) -> bool:
    """Return whether the view skips at least `gap` bytes between two of its elements."""
    reach = 1
    for size, stride in zip(view.shape[::-1], view.strides[::-1], strict=True):
        if size > 1 and (stride - reach) * itemsize >= gap:
            return True
        reach += (size - 1) * stride
    return False


def _within(piece: Piece, limit: int, dim: int = 0) -> Iterator[Piece]:
    """Cut a piece into parts that each span at most `limit` elements of the file."""
    shape, strides, offset = piece.source
    if piece.source.end - offset <= limit:
        yield piece
        return
    inner = View(shape[dim + 1 :], strides[dim + 1 :]).end
    step = max((limit - inner) // strides[dim], 0) + 1
    for start in range(0, shape[dim], step):
        yield from _within(piece.narrow(dim, start, start + step), limit, dim + 1)
