"""A model's tensors as sources, from which each rank can read the boxes that it holds."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import torch

from paraminit import engines, tape
from paraminit.base.boxes import Region, shape_of
from paraminit.base.source import Source, read_overlaps
from paraminit.engines.interface import LocalShard, WholeTensor
from paraminit.fill.copies import checkpoint_sources
from paraminit.fill.descriptions import describe
from paraminit.managed.targets import Target
from paraminit.ranks.dtensor import is_dtensor
from paraminit.upcasting import sources
from paraminit.upcasting.stored import Format
from paraminit.weights.checkpoint import MemoryTensor, is_dense

Parts = list[tuple[Region, Source]]
Lent = list[tuple[str, Region, torch.Tensor]]


class LocalTensor(Source):
    """One parameter or buffer, lazy or real, on any device.

    Attributes:
        boxes: The boxes of the tensor that this rank holds.
        is_split: Whether other ranks hold the rest.
        replicas: Each set of ranks that an engine or a mesh keeps the tensor equal on.
        borrowed: Small parts from other ranks, which a stored weight needs in order to be decoded.
    """

    def __init__(
        self,
        name: str,
        whole: WholeTensor,
        is_parameter: bool,
        replicas: Sequence[tuple[int, ...]],
        lazy: Target | None,
    ) -> None:
        self.name, self.shape, self._whole = name, whole.shape, whole
        self.is_parameter, self.replicas, self._lazy = is_parameter, replicas, lazy
        self.identity, self.borrowed = whole.identity, Parts()
        with whole.local_shard(name) as shard:
            self.boxes, self.is_split = [box for box, _ in shard.boxes], bool(shard.groups)
            self.dtype = shard.dtype
            # An engine may provide the shard's memory only during this `with` block. Such a shard
            # is opened again for each read.
            is_lent = engines.owner_of(whole.like).is_released(whole.like)
            self._cached_parts = None if is_lent else self._parts(shard)

    @property
    def tensors(self) -> list["LocalTensor"]:
        """This tensor alone. The same attribute of a `LocalStoredWeight` has scales and codes."""
        return [self]

    def read(self, region: Region, out: torch.Tensor) -> None:
        with self._opened() as parts:
            count = read_overlaps((*parts, *self.borrowed), region, out)
        if count < out.numel():
            raise ValueError(
                f"What its library stores for {self.name} is computed from the whole tensor, which "
                "no rank holds. Leave that parameter unsharded, or gather it and use "
                "save_pretrained."
            )

    def values(self, box: Region) -> torch.Tensor:
        """Read `box` into a new tensor on the CPU."""
        out = torch.empty(shape_of(box), dtype=self.dtype, device="cpu")
        self.read(box, out)
        return out

    @functools.cached_property
    def origin(self) -> object:
        """A description of what decides a lazy tensor's values, which must be equal on all ranks.

        It is None if the tensor is real, or if the ranks have nothing to compare.
        """
        if self._lazy is None:
            return None
        description = describe(self._lazy)
        checkpoint = description.stored.identity and description.stored.identity.digest
        if tape.History(self._lazy.local).is_part:  # each rank has recorded only its own part
            return checkpoint if description.stored.is_cut else None
        draws = [(position.anchor, position.offset) for position in description.positions]
        return description.steps, draws, checkpoint

    @functools.cached_property
    def checkpoint_sources(self) -> list[Source]:
        """The checkpoint tensors that a lazy tensor reads, if all ranks should read the same."""
        return [] if self._lazy is None or self.origin is None else checkpoint_sources(self._lazy)

    @property
    def origin_is_proof(self) -> bool:
        """Whether equal origins prove equal values.

        They do not for a DTensor: its recording ends where the shard was cut, and omits later
        writes.
        """
        return self._lazy is not None and not is_dtensor(self._lazy.tensor)

    @property
    def is_costly_in_parts(self) -> bool:
        """Whether this is a lazy shard, and reading any part computes the whole tensor."""
        return self.is_split and bool(self._lazy and tape.History(self._lazy.local).results())

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Parts]:
        if self._cached_parts is not None:
            yield self._cached_parts
            return
        with self._whole.local_shard(self.name) as shard:
            yield self._parts(shard)

    def _parts(self, shard: LocalShard) -> Parts:
        return [(box, _source(self.name, memory)) for box, memory in shard.boxes]


class LocalStoredWeight(Source):
    """A weight in low-precision storage, with the values that its state_dict shows."""

    def __init__(self, format: Format, scales: LocalTensor, codes: LocalTensor) -> None:
        self.shape, self.dtype, self.tensors = format.shape, scales.dtype, [scales, codes]
        self._format, self._scales, self._codes = format, scales, codes
        # A flat partition may end inside a 16-bit code. The rank with its first byte writes it.
        ndim = len(self.shape)
        self.boxes = [box[:ndim] for box in codes.boxes if not any(p.start for p in box[ndim:])]
        self._second_bytes = [box for box in codes.boxes if any(p.start for p in box[ndim:])]

    def to_lend(self) -> Iterator[tuple[LocalTensor, Region]]:
        """Yield the boxes that other ranks may need: scales, and second bytes of split codes."""
        yield from ((self._codes, box) for box in self._second_bytes)
        if self._scales.is_split and self._format.scaled:
            yield from ((self._scales, box) for box in self._scales.boxes)

    def read(self, region: Region, out: torch.Tensor) -> None:
        format, scales = self._format, None
        if format.scaled:
            all_scales = self._scales.values((slice(0, format.channels.count),))
            scales = MemoryTensor(format.channels.spread(all_scales), self._scales.name)
        sources.Decoded(self._codes, scales, format.storage, self._scales.dtype).read(region, out)


class Borrowing:
    """The exchange of small parts that lets each rank decode its share of the stored weights."""

    def __init__(self, weights: Sequence[LocalStoredWeight]) -> None:
        self._weights = weights

    def to_lend(self) -> Lent:
        """Return the name, box and values of each part that this rank sends to the others."""
        pairs = (pair for weight in self._weights for pair in weight.to_lend())
        return [(tensor.name, box, tensor.values(box)) for tensor, box in pairs]

    def borrow(self, by_rank: list[Lent]) -> None:
        """Keep those of the parts lent by all ranks that this rank lacks."""
        by_name = {tensor.name: tensor for weight in self._weights for tensor in weight.tensors}
        for name, box, values in (part for lent in by_rank for part in lent):
            if (tensor := by_name.get(name)) is not None:
                if box not in tensor.boxes and all(box != other for other, _ in tensor.borrowed):
                    tensor.borrowed.append((box, MemoryTensor(values, name)))


def _source(name: str, memory: torch.Tensor) -> Source:
    if tape.is_pending(memory):
        return tape.source_of(memory)
    return MemoryTensor(check_dense(name, tape.settle(memory, "save()")), name)


def check_dense(name: str, tensor: object) -> torch.Tensor:
    """Return `tensor`, or raise ValueError unless it is a dense tensor that has values."""
    if not isinstance(tensor, torch.Tensor) or not is_dense(tensor):
        raise ValueError(
            f"safetensors holds plain dense tensors only, and {name} is not one "
            f"({type(tensor).__name__}). Convert it, or use torch.save."
        )
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device, and has no values to save.")
    return tensor
