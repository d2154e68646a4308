"""Read a `torch.save` archive with torch's own loader, and locate its tensors in the file.

The archive is a whole `.pt` or `.bin` file, or a byte range of a larger file.
"""

import io
import pickle
import re
import struct
import sys
import zipfile
from collections.abc import Mapping
from typing import IO, Any

import torch

from paraminit._compat import torch_tensor
from paraminit.base.views import View
from paraminit.weights.checkpoint import Checkpoint, from_state_dict, is_dense, load_error
from paraminit.weights.files import File, FileTensor
from paraminit.weights.pinning import Stream

ZIP_MAGIC = b"PK\x03\x04"
# This unpacks, from a zip record's local header, the lengths of the two fields before its data.
_RECORD_HEADER = struct.Struct("<26xHH")


def read_whole(file: File) -> Checkpoint:
    """Load a file that cannot be read by region into memory, with `torch.load`."""
    if file.head.startswith(ZIP_MAGIC):
        Archive(file, 0, file.size)  # this raises with the cause if the archive is damaged
    state = _load(file, 0, file.size, "cpu")
    if not isinstance(state, Mapping):
        raise load_error(file.path, f"it holds a {type(state).__name__}, not a state dict.")
    checkpoint = from_state_dict(state, str(file.path))
    checkpoint.notes.append(
        f"{file.path.name} was read whole, because it is compressed or in an old format; "
        "save it again with torch.save."
    )
    return checkpoint


class Archive:
    """The zip archive in the `length` bytes of a file that begin at `start`."""

    def __init__(self, file: File, start: int, length: int) -> None:
        self._file, self._start, self._length = file, start, length
        with file.open() as stream:
            try:
                self._sizes = _raw_records(_window(stream, start, length))
            except (zipfile.BadZipFile, struct.error, ValueError) as error:
                raise load_error(
                    file.path, f"it is truncated or damaged ({error}). Download or save it again."
                ) from error

    @property
    def is_plain(self) -> bool:
        """Whether the tensors are uncompressed and in this machine's byte order."""
        return bool(self._sizes)

    def load(self, device: str) -> Any:
        return _load(self._file, self._start, self._length, device)

    def locate(self, tensor: torch.Tensor) -> FileTensor | None:
        """Return a source for a tensor from `load("meta")`, if the zip directory confirms its
        place.
        """
        if not is_dense(tensor) or tensor.is_conj() or tensor.is_neg():
            return None
        offset, view = torch_tensor.checkpoint_offset(tensor), View.of(tensor)
        if offset is None or self._sizes.get(offset) != tensor.untyped_storage().nbytes():
            return None
        if view.numel and view.end * tensor.element_size() > self._sizes[offset]:
            return None
        return FileTensor(self._file, self._start + offset, view, tensor.dtype)


def _raw_records(stream: IO[bytes]) -> dict[int, int]:
    """Return each record's size by the offset of its data.

    The result is empty if the archive is compressed or has another byte order.
    """
    sizes = {}
    with zipfile.ZipFile(stream) as archive:
        for record in archive.infolist():
            if record.filename.endswith("/byteorder"):
                if archive.read(record).decode() != sys.byteorder:
                    return {}
            elif record.compress_type != zipfile.ZIP_STORED:
                return {}
            sizes[data_offset(stream, record)] = record.file_size
    return sizes


def data_offset(stream: IO[bytes] | Stream, record: zipfile.ZipInfo) -> int:
    """Return the offset in the archive at which the data of `record` begins."""
    stream.seek(record.header_offset)
    names = sum(_RECORD_HEADER.unpack(stream.read(_RECORD_HEADER.size)))
    return record.header_offset + _RECORD_HEADER.size + names


def _load(file: File, start: int, length: int, device: str) -> Any:
    """Run `torch.load(weights_only=True)` on a byte range, and explain a failure."""
    with file.open() as stream:
        try:
            return torch.load(_window(stream, start, length), device, weights_only=True)
        except Exception as error:
            named = re.search(r"GLOBAL (\S+)", str(error))
            if isinstance(error, pickle.UnpicklingError) and named:
                cause = (
                    f"it is not plain weights: its pickle refers to {named[1]}, and loading that "
                    "could run code. Save the state_dict() alone or, if you trust the file, allow "
                    "it with torch.serialization.add_safe_globals."
                )
            elif "not in the zipfile format" in str(error) and _has_old_format(stream, start):
                cause = (
                    "it has the format from before torch 1.6, which this torch cannot load "
                    "safely. If you trust the file, load it with weights_only=False and save it "
                    "again."
                )
            else:
                cause = "it is truncated, damaged, or neither safetensors nor torch.save's weights."
            raise load_error(file.path, cause) from error


def _has_old_format(stream: Stream, start: int) -> bool:
    magic = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)
    stream.seek(start)
    return stream.read(len(magic)) == magic


def _window(stream: Stream, start: int, length: int) -> IO[bytes]:
    stream.seek(start)
    return io.BufferedReader(_Window(stream, start, length), buffer_size=1024)


class _Window(io.RawIOBase):
    """A byte range of a file, presented as a file of its own."""

    def __init__(self, stream: Stream, start: int, length: int) -> None:
        self._stream, self._start, self._length = stream, start, length

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._stream.tell() - self._start

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self.tell(), self._length)[whence]
        if position < 0:
            raise OSError("it is truncated or damaged")
        return self._stream.seek(self._start + position) - self._start

    def readinto(self, buffer: Any) -> int:
        left = max(self._length - self.tell(), 0)
        return self._stream.readinto(memoryview(buffer).cast("B")[:left]) or 0
