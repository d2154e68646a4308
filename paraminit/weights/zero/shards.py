"""The key of a shard that one rank saved, and sources that are cut or assembled from shards."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from paraminit._compat import torch_ops
from paraminit.base.boxes import Region, box_at, boxes_of_range
from paraminit.base.source import Source
from paraminit.base.views import View
from paraminit.weights.affine import Regions
from paraminit.weights.checkpoint import load_error
from paraminit.weights.chunks import Chunked, OpenChunk
from paraminit.weights.codes import read_box
from paraminit.weights.identity import read_sample

_FIRST_VALUES = 1024


class ShardKey(NamedTuple):
    """Identifies the tensor that the engine calls `name`, on one rank of a pipeline's `stage`.

    `rank` is the expert-parallel rank for AutoEP's experts, and otherwise the tensor-parallel rank.
    """

    name: str
    stage: int
    rank: int


class Window(Source):
    """A source for a strided `view` of another source, whose elements count as flattened."""

    def __init__(self, source: Source, view: View) -> None:
        self.shape, self.dtype = torch.Size(view.shape), source.dtype
        self._source, self._view = source, view

    @property
    def place(self) -> object:
        place = self._source.place
        return place and (place, self._view)

    def read(self, region: Region, out: torch.Tensor) -> None:
        view, shape = self._view.box(region), self._source.shape
        if not view.numel:
            return
        if (box := _as_box(view, shape)) is not None:
            self._source.read(box, out)
            return
        with torch_ops.plain_torch():
            values = _read_range(self._source, view.offset, view.end)
            out.copy_(values.as_strided(view.shape, view.strides))


def _as_box(view: View, shape: torch.Size) -> Region | None:
    """Return the box of a tensor of `shape` that has exactly the view's elements and layout, if
    any.
    """
    if len(view.shape) != len(shape):
        return None
    strides = View.contiguous(shape).strides
    corner = [view.offset // stride % size for size, stride in zip(shape, strides, strict=True)]
    sides = zip(corner, view.shape, shape, view.strides, strides, strict=True)
    is_box = all(
        at + n <= size and (n == 1 or view_step == step) for at, n, size, view_step, step in sides
    )
    return box_at(corner, view.shape) if is_box else None


def from_regions(folder: Path, name: str, shards: Sequence[tuple[Regions, Source]]) -> Source:
    """Return the whole tensor, given each shard with the regions that it holds.

    If several ranks held a box, the first rank's values are used, as in DeepSpeed's own gather.
    """
    regions, first = shards[0]
    if any(shard.dtype != first.dtype for _, shard in shards):
        raise load_error(
            folder, f"the shards of {name} differ in dtype, so they are of several saves."
        )
    if regions.parts == Regions.everything(regions.shape).parts and first.shape == regions.shape:
        return first
    pieces = [
        OpenChunk(part.box, Window(shard, part.view))
        for shard_regions, shard in shards
        for part in shard_regions.without_repeats().parts
    ]
    return Chunked(folder, name, torch.Size(regions.shape), first.dtype, pieces)


def first_values(source: Source) -> torch.Tensor:
    """Read up to `_FIRST_VALUES` elements from the start of the flattened source."""
    with torch_ops.plain_torch():
        return _read_range(source, 0, min(source.shape.numel(), _FIRST_VALUES))


def _read_range(source: Source, start: int, stop: int) -> torch.Tensor:
    boxes = boxes_of_range(source.shape, start, stop)
    parts = [read_box(source, box, source.dtype).flatten() for box in boxes]
    return torch.cat(parts) if parts else torch.zeros(0, device="cpu")


def is_rounded_copy(copy: Source, original: Source | None) -> bool:
    """Return whether a sample of `copy` equals that of `original`, in the dtype of `copy`."""
    if original is None:
        return False
    return copy.shape == original.shape and (
        read_sample(copy.shape, copy.dtype, copy.read)
        == read_sample(copy.shape, copy.dtype, original.read)
    )
