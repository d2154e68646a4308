"""Write a `torch.save` archive from start to end, reading its tensors a chunk at a time.

Under `skip_data`, torch writes everything but the storages' bytes, and seeks over those bytes. That
skeleton is kept in memory, as the stretches of bytes between the holes. A zip file has each
record's CRC twice: in a descriptor that follows the data, and in the central directory at the end.
So both copies can be corrected before they are written, and the file has exactly the layout that
torch gives it.
"""

import os
import pickle
import struct
import types
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

_DESCRIPTOR, _ZIP64_LOCATOR = b"PK\x07\x08", b"PK\x06\x07"
_END_BYTES, _LOCATOR_BYTES, _ZIP64_END_BYTES, _ENTRY_BYTES = 22, 20, 56, 46
_CRC_IN_ENTRY, _SIZE_IN_ENTRY, _LENGTHS_IN_ENTRY, _SIZE_IN_END = 16, 24, 28, 12


class Skeleton:
    """The archive of `value`, with a hole in the place of each storage's bytes.

    A tensor for which `has_no_memory` is true is saved as a CPU tensor.

    Attributes:
        tensors: For each hole, the first tensor that views its storage.
    """

    def __init__(
        self, save: Callable[..., None], value: Any, has_no_memory: Callable[[Any], bool]
    ) -> None:
        from torch._subclasses import FakeTensorMode

        self.tensors: list[torch.Tensor] = []
        self._stretches, self._holes = [bytearray()], list[int]()
        self._crcs: list[int] = []
        self._sizes: list[int] = []
        mode, storages, skeleton = FakeTensorMode(), set(), self

        class Pickler(pickle.Pickler):
            def reducer_override(self, obj: Any) -> Any:
                if has_no_memory(obj):
                    skeleton._note(obj, obj.numel() * obj.dtype.itemsize)
                    shape, dtype = obj.shape, obj.dtype
                    with mode:
                        fake = torch.empty(shape, dtype=dtype, device="cpu")
                    return fake.__reduce_ex__(2)
                if isinstance(obj, torch.Tensor):
                    if (storage := obj.untyped_storage())._cdata not in storages:
                        storages.add(storage._cdata)
                        skeleton._note(obj, storage.nbytes())
                return NotImplemented

        pickler = types.SimpleNamespace(Pickler=Pickler, __name__="pickle")
        with torch.serialization.skip_data(materialize_fake_tensors=True):
            save(value, self, pickler)

    @property
    def is_understood(self) -> bool:
        """Whether the holes match the sizes of `tensors`, and each has a descriptor after it."""
        follows = all(stretch.startswith(_DESCRIPTOR) for stretch in self._stretches[1:])
        return follows and self._holes == self._sizes

    def fill(self, append: Callable[[Any], None], chunks_of: Callable[..., Iterator[Any]]) -> None:
        """Write the archive through `append`, with `chunks_of(tensor)` in each tensor's hole."""
        append(self._stretches[0])
        for tensor, stretch in zip(self.tensors, self._stretches[1:], strict=True):
            crc = 0
            for chunk in chunks_of(tensor):
                append(chunk)
                crc = zlib.crc32(chunk, crc)
            self._crcs.append(crc)
            struct.pack_into("<I", stretch, len(_DESCRIPTOR), crc)
            if stretch is self._stretches[-1]:
                self._correct_directory(stretch)
            append(stretch)

    def _note(self, tensor: torch.Tensor, nbytes: int) -> None:
        if nbytes:
            self.tensors.append(tensor)
            self._sizes.append(nbytes)

    def _correct_directory(self, tail: bytearray) -> None:
        """Write the tensors' CRCs into the central directory, which is in `tail`."""
        end = len(tail) - _END_BYTES
        (size,) = struct.unpack_from("<I", tail, end + _SIZE_IN_END)
        if tail.startswith(_ZIP64_LOCATOR, end - _LOCATOR_BYTES):
            end -= _LOCATOR_BYTES + _ZIP64_END_BYTES
        entry, crcs = end - size, iter(self._crcs)
        while entry < end:
            (nbytes,) = struct.unpack_from("<I", tail, entry + _SIZE_IN_ENTRY)
            lengths = struct.unpack_from("<3H", tail, entry + _LENGTHS_IN_ENTRY)
            name = tail[entry + _ENTRY_BYTES : entry + _ENTRY_BYTES + lengths[0]]
            if nbytes and name.partition(b"/")[2].startswith(b"data/"):
                struct.pack_into("<I", tail, entry + _CRC_IN_ENTRY, next(crcs))
            entry += _ENTRY_BYTES + sum(lengths)

    # `torch.save` writes to this object as to a file, through the methods below.

    def write(self, data: Any) -> int:
        self._stretches[-1] += data
        return len(data)

    def seek(self, distance: int, whence: int) -> None:
        assert whence == os.SEEK_CUR
        if distance:
            self._holes.append(distance)
            self._stretches.append(bytearray())

    def flush(self) -> None:
        pass
