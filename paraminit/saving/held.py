"""A model's tensors as sources, of which each rank can read the boxes that it holds."""

import contextlib
import math
from collections.abc import Iterator

import torch

from paraminit import engines, tape
from paraminit.engines.interface import LocalShard, WholeTensor
from paraminit.ranks.checksum import Placed, checksum
from paraminit.tape import Region, Source
from paraminit.upcasting import sources
from paraminit.upcasting.stored import Format
from paraminit.weights.boxes import overlap, relative, shape_of
from paraminit.weights.checkpoint import MemoryTensor, is_dense

Parts = list[tuple[Region, Source]]


class Held:
    """One parameter or buffer, lazy or real, on any device.

    Attributes:
        boxes: What this rank holds of it.
        is_split: Whether other ranks hold the rest.
        replica: Among the ranks that write these very boxes, this one's number and their count.
            None if another rank writes them alone.
        borrowed: Small parts from other ranks, which a stored weight needs in order to be decoded.
    """

    def __init__(self, name: str, whole: WholeTensor, dtype: torch.dtype | None = None) -> None:
        self.name, self.shape, self._whole = name, whole.shape, whole
        self.replica: tuple[int, int] | None = (0, 1)
        self.borrowed: Parts = []
        with whole.local_shard(name) as shard:
            self.boxes, self.is_split = [box for box, _ in shard.boxes], bool(shard.groups)
            self.dtype = cast_dtype(shard.dtype, dtype)
            self._lazy = [memory for _, memory in shard.boxes if tape.is_pending(memory)]
            # An engine may lend such memory for the length of this block only.
            is_lent = engines.owner_of(whole.like).is_released(whole.like)
            self._own = None if is_lent else self._parts(shard)

    def read(self, region: Region, out: torch.Tensor) -> None:
        missing = out.numel()
        with self._opened() as parts:
            for box, source in (*parts, *self.borrowed):
                if (shared := overlap(region, box)) is not None:
                    source.read(relative(shared, box), out[relative(shared, region)])
                    missing -= math.prod(shape_of(shared))
        if missing > 0:
            raise ValueError(
                f"What its library stores for {self.name} is computed from the whole tensor, which "
                "no rank holds. Leave that parameter unsharded, or gather it and use "
                "save_pretrained."
            )

    def values(self, box: Region) -> torch.Tensor:
        out = torch.empty(shape_of(box), dtype=self.dtype, device="cpu")
        self.read(box, out)
        return out

    def recipe(self) -> object:
        """For a lazy tensor, what decides its values. Every rank must have the same."""
        if not self._lazy:
            return None
        history = tape.History(self._lazy[0])
        return history.digest(), [(place.anchor, place.offset) for place in history.positions]

    def checksums(self) -> list[int]:
        """Of this rank's values, to tell replicas that differ."""
        if self._lazy:
            return []
        with self._whole.local_shard(self.name) as shard:
            return [checksum(Placed.whole(memory)) for _, memory in shard.boxes]

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Parts]:
        if self._own is not None:
            yield self._own
            return
        with self._whole.local_shard(self.name) as shard:
            yield self._parts(shard)

    def _parts(self, shard: LocalShard) -> Parts:
        return [(box, _source(self.name, memory)) for box, memory in shard.boxes]


class HeldStored:
    """A weight in low-precision storage, with the values that its state_dict shows."""

    def __init__(
        self, format: Format, scales: Held, codes: Held, dtype: torch.dtype | None
    ) -> None:
        self.shape, self.dtype = format.shape, cast_dtype(scales.dtype, dtype)
        self._format, self._scales, self._codes = format, scales, codes
        # A flat partition may end inside a 16-bit code. The rank with its first byte writes it.
        ndim = len(self.shape)
        self.boxes = [box[:ndim] for box in codes.boxes if not any(p.start for p in box[ndim:])]
        self._second_bytes = [box for box in codes.boxes if any(p.start for p in box[ndim:])]

    @property
    def replica(self) -> tuple[int, int] | None:
        return self._codes.replica

    def to_lend(self) -> Iterator[tuple[Held, Region]]:
        """What other ranks may need of this one's: scales, and the ends of codes."""
        yield from ((self._codes, box) for box in self._second_bytes)
        if self._scales.is_split and self._format.scaled:
            yield from ((self._scales, box) for box in self._scales.boxes)

    def read(self, region: Region, out: torch.Tensor) -> None:
        format, scales = self._format, None
        if format.scaled:
            every = self._scales.values((slice(0, format.channels.count),))
            scales = MemoryTensor(format.channels.spread(every), self._scales.name)
        sources.Decoded(self._codes, scales, format.storage, self._scales.dtype).read(region, out)


def cast_dtype(own: torch.dtype, wanted: torch.dtype | None) -> torch.dtype:
    """8-bit floats are codes that go with a scale, so they stay as they are."""
    return wanted if wanted and own.is_floating_point and own.itemsize > 1 else own


def _source(name: str, memory: torch.Tensor) -> Source:
    if tape.is_pending(memory):
        return tape.recording(memory)
    return MemoryTensor(check_dense(name, tape.settle(memory, "save()")), name)


def check_dense(name: str, tensor: object) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor) or not is_dense(tensor):
        raise ValueError(
            f"safetensors holds plain dense tensors only, and {name} is not one "
            f"({type(tensor).__name__}). Convert it, or use torch.save."
        )
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device, and has no values to save.")
    return tensor
