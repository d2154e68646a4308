"""Read a `torch.distributed.checkpoint` folder, however many ranks wrote it.

torch's own reader loads every saved chunk that a region touches whole, and unpickles the metadata
without limits. Here each chunk is read by region like any other `torch.save` archive.
"""

import functools
import io
import pickle
import re
from pathlib import Path, PurePath
from typing import Any

import torch

from paraminit._compat import torch_dist
from paraminit.base.boxes import Region, box_at, shape_of
from paraminit.base.source import Source
from paraminit.weights.checkpoint import Checkpoint, MemoryTensor, from_leaves, load_error
from paraminit.weights.chunks import Chunked
from paraminit.weights.files import File
from paraminit.weights.folders import inside
from paraminit.weights.nesting import KeyPath, of_optimizers
from paraminit.weights.pickles import ZIP_MAGIC, Archive
from paraminit.weights.safetensors import read_safetensors

METADATA = ".metadata"
# With `use_collectives=False`, each rank describes its own chunks.
_RANK_METADATA = re.compile(r"__\d+\.metadata")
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


def metadata_files(folder: Path, names: list[str]) -> list[list[Path]]:
    """Return the metadata files of each save among the files `names` of `folder`."""
    of_ranks = sorted(filter(_RANK_METADATA.fullmatch, names), key=lambda name: (len(name), name))
    saves = [[METADATA] if METADATA in names else [], of_ranks]
    return [[folder / name for name in save] for save in saves if save]


def open_distributed(metadata_files: list[Path]) -> Checkpoint:
    """Open the save that these metadata files describe. A chunk is parsed when it is first read."""
    from torch.distributed.checkpoint import TensorStorageMetadata

    folder = metadata_files[0].parent
    data_file = functools.cache(lambda name: _DataFile(folder / inside(folder / METADATA, name)))
    entries: dict[KeyPath, Any] = {}
    chunks: dict[str, dict[torch.Size, _Chunk]] = {}
    for metadata in (_read_metadata(File(path)) for path in metadata_files):
        locations = {(at.fqn, at.offset): place for at, place in metadata.storage_data.items()}
        # The default planner notes the keys of the nested dicts that it has flattened.
        nested = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
        for key, entry in metadata.state_dict_metadata.items():
            place = tuple(map(str, nested.get(key, [key])))
            entries.setdefault(place if ".".join(place) == key else (key,), entry)
            by_offset = chunks.setdefault(key, {})
            if not isinstance(entry, TensorStorageMetadata):
                continue
            for chunk in entry.chunks:
                if at := locations.get((key, chunk.offsets)):
                    box = box_at(chunk.offsets, chunk.sizes)
                    saved = _Chunk(key, box, data_file(at.relative_path), at)
                    if torch.Size(chunk.sizes).numel():
                        by_offset.setdefault(chunk.offsets, saved)

    def source_of(key: str, entry: Any) -> Source | None:
        if not isinstance(entry, TensorStorageMetadata):
            return None
        shape, dtype = torch.Size(entry.size), entry.properties.dtype
        return Chunked(folder, key, shape, dtype, list(chunks[key].values()))

    checkpoint = from_leaves(str(folder), entries, source_of)
    checkpoint.extra_state, checkpoint.versions = {}, None
    return checkpoint


def optimizer_leaves(metadata_files: list[Path]) -> dict[KeyPath, Any]:
    """Return the optimizers' part of a save: a source for each tensor, and other values as such."""
    folder, tensors = metadata_files[0].parent, open_distributed(metadata_files).tensors
    locations: dict[KeyPath, Any] = {}
    for metadata in (_read_metadata(File(path)) for path in metadata_files):
        nested = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
        for index, at in metadata.storage_data.items():
            locations.setdefault(tuple(map(str, nested.get(index.fqn, [index.fqn]))), at)

    def value_at(place: KeyPath) -> Any:
        if (key := ".".join(place)) in tensors:
            return tensors[key]
        file = File(folder / inside(folder / METADATA, locations[place].relative_path))
        with file.open() as stream:
            stream.seek(locations[place].offset)
            data = stream.read(locations[place].length)
        try:
            return torch.load(io.BytesIO(data), "cpu", weights_only=True)
        except Exception as error:
            raise load_error(file.path, f"{key} is truncated, or is not a plain value.") from error

    wanted = of_optimizers(locations)
    return {place: value_at(place) for place in locations if place in wanted}


class _DataFile(File):
    """A file that one rank wrote: an archive for each chunk, or all tensors as safetensors."""

    def safetensors_from(self, start: int) -> dict[str, Source] | None:
        """Return the safetensors at byte `start`, or None if a zip archive begins there."""
        with self.open() as stream:
            stream.seek(start)
            if stream.read(len(ZIP_MAGIC)) == ZIP_MAGIC:
                return None
        # torch gives every tensor the same offset: that of the header, which follows the values
        # that are not tensors. So the header is parsed once.
        if "_tensors" not in vars(self):
            self._tensors = read_safetensors(self, start).tensors
        return self._tensors


class _Chunk:
    """The box of a tensor that one rank saved. It is opened only if some region needs it."""

    def __init__(self, key: str, box: Region, file: _DataFile, place: Any) -> None:
        if place.offset + place.length > file.size:
            raise load_error(file.path, f"it is truncated: {key} lies past its end.")
        if place.transform_descriptors:
            raise load_error(file.path, "it is compressed. Save it without extensions.")
        self.box, self._key, self._file, self._place = box, key, file, place
        self._source: Source | None = None

    @property
    def source(self) -> Source:
        # Not `cached_property`, which before Python 3.12 lets one thread at a time open any chunk.
        if self._source is None:
            source = self._open()
            if source is None or source.shape != shape_of(self.box):
                raise load_error(self._file.path, f"it does not hold what {METADATA} says it does.")
            self._source = source
        return self._source

    @property
    def place(self) -> object:
        return self._file.place, self._place.offset, self._key

    def _open(self) -> Source | None:
        if (tensors := self._file.safetensors_from(self._place.offset)) is not None:
            return tensors.get(self._key)
        archive = Archive(self._file, self._place.offset, self._place.length)
        tensor = archive.load("meta") if archive.is_plain else None
        located = archive.locate(tensor) if isinstance(tensor, torch.Tensor) else None
        return located or MemoryTensor(archive.load("cpu"), self._file.path.name)


def _read_metadata(file: File) -> Any:
    from torch.distributed.checkpoint import Metadata

    with file.open() as stream:
        data = stream.readall()
    try:
        metadata = _MetadataUnpickler(io.BytesIO(data)).load()
    except Exception as error:
        raise load_error(file.path, f"it is truncated, or not plain metadata ({error}).") from error
    if not isinstance(metadata, Metadata):
        raise load_error(file.path, "it is not the metadata of a distributed checkpoint.")
    return metadata


class _MetadataUnpickler(pickle.Unpickler):
    """An unpickler that allows only the classes that a checkpoint's metadata consists of."""

    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name.endswith("Path"):
            return PurePath  # the path that the checkpoint was saved to, perhaps on another system
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or (module, name) in _ALLOWED:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"its pickle refers to {module}.{name}")
