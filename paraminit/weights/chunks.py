"""A source for a tensor that several ranks saved in chunks, each of which is a box."""

from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import NamedTuple, Protocol

import torch

from paraminit.base.boxes import Region, overlap, shape_of
from paraminit.base.source import Source, read_overlaps
from paraminit.weights.checkpoint import load_error
from paraminit.weights.identity import CheckpointTensor


class Chunk(Protocol):
    """One saved box of a tensor. Getting `source` may open a file. Getting `place` does not."""

    @property
    def box(self) -> Region: ...

    @property
    def source(self) -> Source: ...

    @property
    def place(self) -> object: ...


class OpenChunk(NamedTuple):
    """A chunk whose source is open already."""

    box: Region
    source: Source

    @property
    def place(self) -> object:
        return self.source.place


class Chunked(CheckpointTensor):
    """A whole tensor that is read from its chunks. Their sizes must add up to its size."""

    def __init__(
        self, path: Path, key: str, shape: torch.Size, dtype: torch.dtype, chunks: Sequence[Chunk]
    ) -> None:
        self.shape, self.dtype, self.label, self._chunks = shape, dtype, path.name, chunks
        if sum(prod(shape_of(chunk.box)) for chunk in chunks) != shape.numel():
            cause = "A rank's file is missing, or is from another save."
            if path.is_file():
                cause = "It is one rank's file. Name the folder that has those of all ranks."
            raise load_error(
                path, f"the saved chunks of {key} do not add up to the whole tensor. {cause}"
            )

    @property
    def place(self) -> object:
        places = [(chunk.box, chunk.place) for chunk in self._chunks]
        return places if all(place for _, place in places) else None

    def read(self, region: Region, out: torch.Tensor) -> None:
        # Asking for a chunk's source may open its file.
        needed = (chunk for chunk in self._chunks if overlap(region, chunk.box) is not None)
        read_overlaps(((chunk.box, chunk.source) for chunk in needed), region, out)
