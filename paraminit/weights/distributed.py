"""A `torch.distributed.checkpoint` folder, however many ranks wrote it.

torch's own reader loads every saved chunk that a region touches whole, and unpickles the metadata
without limits. Here each chunk is read by region like any other `torch.save` archive.
"""

import functools
import io
import pickle
from collections.abc import Sequence
from math import prod
from pathlib import Path, PurePath
from typing import Any, Protocol

import torch

from paraminit._compat import torch_dist
from paraminit.tape import Region, Source
from paraminit.weights.boxes import box_at, overlap, relative, shape_of
from paraminit.weights.checkpoint import Checkpoint, MemoryTensor, refuse
from paraminit.weights.files import File
from paraminit.weights.folders import inside
from paraminit.weights.pickles import Archive

METADATA = ".metadata"
_CLASSES = (
    "BytesStorageMetadata ChunkStorageMetadata Metadata MetadataIndex StorageMeta TensorProperties "
    "TensorStorageMetadata"
)
_ALLOWED = {
    *(("torch.distributed.checkpoint.metadata", name) for name in _CLASSES.split()),
    *torch_dist.DCP_GLOBALS,
    ("collections", "OrderedDict"),
    ("torch", "Size"),
}


def open_distributed(folder: Path) -> Checkpoint:
    from torch.distributed.checkpoint import TensorStorageMetadata

    metadata = _read_metadata(File(folder / METADATA))
    open_file = functools.cache(lambda name: File(folder / inside(folder / METADATA, name)))
    places = {}
    for index, place in metadata.storage_data.items():
        file = open_file(place.relative_path)
        if place.offset + place.length > file.size:
            raise refuse(file.path, f"it is truncated: {index.fqn} lies past its end.")
        if place.transform_descriptors:
            raise refuse(file.path, "it is compressed. Save it without extensions.")
        places[index.fqn, index.offset] = file, place.offset, place.length
    checkpoint = Checkpoint(str(folder), {})
    for key, entry in metadata.state_dict_metadata.items():
        if isinstance(entry, TensorStorageMetadata):
            chunks = [
                _Chunk(box_at(chunk.offsets, chunk.sizes), *places[key, chunk.offsets])
                for chunk in entry.chunks
                if torch.Size(chunk.sizes).numel() and (key, chunk.offsets) in places
            ]
            shape, dtype = torch.Size(entry.size), entry.properties.dtype
            checkpoint.tensors[key] = Chunked(folder, key, shape, dtype, chunks)
    return checkpoint


class _Chunk:
    """What one rank saved of a tensor. It is opened only if some region needs it."""

    def __init__(self, box: Region, file: File, start: int, length: int) -> None:
        self.box, self.file, self._start, self._length = box, file, start, length
        self.shape = torch.Size(shape_of(box))

    @functools.cached_property
    def source(self) -> Source:
        archive = Archive(self.file, self._start, self._length)
        tensor = archive.load("meta") if archive.is_plain else None
        located = archive.locate(tensor) if isinstance(tensor, torch.Tensor) else None
        source = located or MemoryTensor(archive.load("cpu"), self.file.path.name)
        if source.shape != self.shape:
            raise refuse(self.file.path, f"it does not hold what {METADATA} says it does.")
        return source


class Chunk(Protocol):
    @property
    def box(self) -> Region: ...

    @property
    def source(self) -> Source: ...


class Chunked:
    """A tensor of which several ranks each saved a box."""

    def __init__(
        self, folder: Path, key: str, shape: torch.Size, dtype: torch.dtype, chunks: Sequence[Chunk]
    ) -> None:
        self.shape, self.dtype, self.label, self._chunks = shape, dtype, folder.name, chunks
        if sum(prod(shape_of(chunk.box)) for chunk in chunks) != shape.numel():
            raise refuse(
                folder,
                f"the saved chunks of {key} do not add up to the whole tensor. A rank's file is "
                "missing, or is from another save.",
            )

    def read(self, region: Region, out: torch.Tensor) -> None:
        for chunk in self._chunks:
            if (shared := overlap(region, chunk.box)) is not None:
                chunk.source.read(relative(shared, chunk.box), out[relative(shared, region)])


def _read_metadata(file: File) -> Any:
    from torch.distributed.checkpoint import Metadata

    with file.open() as stream:
        data = stream.readall()
    try:
        metadata = _MetadataUnpickler(io.BytesIO(data)).load()
    except Exception as error:
        raise refuse(file.path, f"it is truncated, or not plain metadata ({error}).") from error
    if not isinstance(metadata, Metadata):
        raise refuse(file.path, "it is not the metadata of a distributed checkpoint.")
    return metadata


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name.endswith("Path"):
            return PurePath  # where it was saved, perhaps on another system
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or (module, name) in _ALLOWED:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"its pickle refers to {module}.{name}")
