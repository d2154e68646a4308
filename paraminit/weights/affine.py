"""Translate DeepSpeed's affine maps into the boxes of the whole tensor that a shard holds.

DeepSpeed describes a split as an affine map: for each rank a list of pieces, and for each piece a
shape with an offset and strides in the whole tensor and in the shard. The rest of paraminit reads
and writes boxes. So each piece is cut until every part of it is a box of the whole tensor, and that
box is paired with the strided view of the flattened shard that has the same elements.

ZeRO flattens a shard and cuts it again. `Regions.in_range` follows that second cut.
"""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import torch

from paraminit.base.boxes import Region, box_at, whole
from paraminit.base.views import Piece, View, coalesce, intersect


class ShardBox(NamedTuple):
    """A box of the whole tensor, and the view of the flattened shard that has the box's shape."""

    box: Region
    view: View
    scale: float = 1.0
    """The shard holds the whole tensor's values times this number."""
    is_repeat: bool = False
    """Whether an earlier rank of the same map holds these elements too."""


class Regions(NamedTuple):
    """The parts of a whole tensor of `shape` that one shard holds."""

    shape: tuple[int, ...]
    parts: list[ShardBox]

    @staticmethod
    def everything(shape: Sequence[int]) -> "Regions":
        """Return the regions of a shard that is the whole tensor."""
        parts = [ShardBox(whole(shape), View.contiguous(shape))] if prod(shape) else []
        return Regions(tuple(shape), parts)

    @staticmethod
    def of_map(
        stored: Mapping[str, Any], rank: int, shape: Sequence[int] | None = None
    ) -> "Regions":
        """Return the regions of `rank` in the map `stored`, from `ParamAffineMap.to_dict()`.

        `rank` counts among the map's own ranks. A map may describe a reshaped tensor, such as (3,
        heads, columns) for a fused projection. Pass the tensor's own `shape` to get boxes in that
        shape.
        """
        shape = tuple(stored["logical_shape"] if shape is None else shape)
        if prod(shape) != prod(stored["logical_shape"]):
            raise ValueError(f"A map of the shape {stored['logical_shape']} does not fit {shape}.")
        parts = []
        for piece in _entry(stored, rank)["pieces"]:
            in_whole, in_shard = (
                View(tuple(piece["shape"]), tuple(strides), offset)
                for offset, strides in (piece["source"], piece["dest"])
            )
            scale, is_repeat = piece.get("scale", 1.0), rank > min(piece["locations"], default=rank)
            boxes = _boxes(shape, in_whole, in_shard)
            parts += [ShardBox(box, view, scale, is_repeat) for box, view in boxes]
        return Regions(shape, parts)

    def without_repeats(self) -> "Regions":
        """Drop the parts that an earlier rank holds too, so that each element has one rank."""
        return self._replace(parts=[part for part in self.parts if not part.is_repeat])

    def in_range(self, start: int, stop: int) -> "Regions":
        """Return the regions that the flattened shard holds from element `start` to `stop`.

        The new views count from `start`, so they apply to a ZeRO partition or fragment itself.
        """
        if stop <= start:
            return self._replace(parts=[])
        return self._seen_through(View((stop - start,), (1,), start), View.flat(stop - start))

    def on(self, shard: torch.Tensor) -> list[tuple[Region, torch.Tensor]]:
        """Pair each box with its view of `shard`, which may have any shape and strides.

        Scales are not applied.
        """
        regions = self
        if not shard.is_contiguous():
            strided = View(tuple(shard.shape), shard.stride())
            regions = self._seen_through(View.contiguous(shard.shape), strided)
        return [(part.box, part.view.on(shard)) for part in regions.parts]

    def _seen_through(self, window: View, memory: View) -> "Regions":
        """Return the parts inside `window`, a view of the flattened shard.

        `memory` has the window's shape, and says where each of its elements lies in some storage.
        The returned parts are views of that storage.
        """
        parts, tensor = [], View.contiguous(self.shape)
        for part in self.parts:
            for hit in intersect(Piece(part.view, tensor.box(part.box)), window)[0]:
                boxes = _boxes(self.shape, hit.piece.target, hit.through(memory))
                parts += [part._replace(box=box, view=view) for box, view in boxes]
        return self._replace(parts=parts)


def shard_shape(stored: Mapping[str, Any], rank: int) -> tuple[int, ...]:
    return tuple(_entry(stored, rank)["shard_shape"])


def _entry(affine_map: Mapping[str, Any], rank: int) -> Mapping[str, Any]:
    """Return the map's entry for `rank`. In a map from JSON, the ranks are strings."""
    return {int(key): entry for key, entry in affine_map["ranks"].items()}[rank]


def _boxes(shape: tuple[int, ...], in_whole: View, in_shard: View) -> Iterator[tuple[Region, View]]:
    """Cut a piece of a map into boxes of the whole tensor, each with its view of the shard."""
    if not in_whole.numel:
        return
    if in_whole.offset < 0 or in_whole.end > prod(shape):
        raise ValueError(f"A piece of a map lies outside its tensor of the shape {shape}.")
    for hit in intersect(Piece(*coalesce(in_whole, in_shard)), View.contiguous(shape))[0]:
        piece, steps = hit.piece, hit.steps[: len(shape)]
        sizes, strides = [1] * len(shape), [1] * len(shape)
        # In a box, each dimension of the piece walks one dimension of the tensor, in steps of one.
        for dim, size in reversed(list(enumerate(piece.source.shape))):
            walked = [(axis, step[dim]) for axis, step in enumerate(steps) if step[dim]]
            if size == 1:
                continue
            if len(walked) != 1 or walked[0][1] != 1 or sizes[walked[0][0]] > 1:
                for index in range(size):
                    yield from _boxes(shape, *piece.narrow(dim, index, index + 1))
                break
            sizes[walked[0][0]], strides[walked[0][0]] = size, piece.target.strides[dim]
        else:
            view = View(tuple(sizes), tuple(strides), piece.target.offset)
            yield box_at(hit.corner[: len(shape)], sizes), view
