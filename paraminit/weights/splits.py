"""Which elements of a whole tensor a rank holds, given how a DTensor's placements split it."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from paraminit.base.boxes import Region


class Split(NamedTuple):
    """Cut dimension `dim` into `pieces`, and keep the chunk of `rank` from each."""

    dim: int
    pieces: int
    ranks: int
    rank: int


def held_boxes(
    shape: Sequence[int], local_shape: Sequence[int], splits: Sequence[Split]
) -> list[tuple[Region, Region]]:
    """Each box of the whole tensor that the rank holds, and where it lies in its local tensor."""
    runs = []
    for dim, (size, held) in enumerate(zip(shape, local_shape, strict=True)):
        of_dim = [split for split in splits if split.dim in (dim, dim - len(shape))]
        if (found := _held_runs(size, held, of_dim)) is None:
            raise ValueError(
                f"This rank holds {tuple(local_shape)} of a DTensor of shape {tuple(shape)}, which "
                "its placements do not explain. Split it as torch.chunk does."
            )
        runs.append(found)
    return [
        (tuple(whole for whole, _ in box), tuple(part for _, part in box))
        for box in itertools.product(*map(_side_by_side, runs))
    ]


def _held_runs(size: int, held: int, splits: list[Split]) -> list[range] | None:
    # With uneven sizes, FSDP2 and distribute_tensor mean different things by a strided shard.
    for order in (_as_fsdp2_applies(splits), splits):
        runs = functools.reduce(_share, order, [range(size)])
        if sum(map(len, runs)) == held:
            return runs
    return None


def _as_fsdp2_applies(splits: list[Split]) -> list[Split]:
    """A strided split is a plain one, made after the later splits that account for its pieces."""
    order: list[Split] = []
    for split in reversed(splits):
        counts = [math.prod(each.ranks for each in order[:end]) for end in range(len(order) + 1)]
        if split.pieces not in counts:
            return splits
        order.insert(counts.index(split.pieces), split._replace(pieces=1))
    return order


def _share(runs: list[range], split: Split) -> list[range]:
    _, pieces, ranks, rank = split
    indices = range(sum(map(len, runs)))
    kept = [_chunk(_chunk(indices, pieces, piece), ranks, rank) for piece in range(pieces)]
    return [
        range(whole.start, whole.stop)[max(chunk.start - at.start, 0) : chunk.stop - at.start]
        for chunk in kept
        for whole, at in _side_by_side(runs)
        if max(chunk.start, at.start) < min(chunk.stop, at.stop)
    ]


def _chunk(indices: range, count: int, number: int) -> range:
    size = -(-len(indices) // count)
    return indices[size * number : size * (number + 1)]


def _side_by_side(runs: list[range]) -> list[tuple[slice, slice]]:
    """Each run, and its place when they are joined."""
    ends = itertools.accumulate(map(len, runs))
    return [
        (slice(run.start, run.stop), slice(end - len(run), end))
        for run, end in zip(runs, ends, strict=True)
        if run
    ]
