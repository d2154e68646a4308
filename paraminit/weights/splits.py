"""Compute which elements of a whole tensor a rank holds, from a DTensor's placements.

Each dimension is handled alone. It starts as one run of indices, and each split keeps this rank's
share of the runs. The rank's boxes are the product of the runs of all dimensions.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from paraminit.base.boxes import Region


class Split(NamedTuple):
    """One placement: cut `dim` into `pieces`, cut each piece in `ranks`, and keep chunk `rank`.

    `pieces` is 1 for a plain shard, and larger for a strided shard.
    """

    dim: int
    pieces: int
    ranks: int
    rank: int


def held_boxes(
    shape: Sequence[int], local_shape: Sequence[int], splits: Sequence[Split]
) -> list[tuple[Region, Region]]:
    """Return each box of the whole tensor that the rank holds, with its box in the local tensor."""
    runs = []
    for dim, (size, local_size) in enumerate(zip(shape, local_shape, strict=True)):
        of_dim = [split for split in splits if split.dim in (dim, dim - len(shape))]
        if (dim_runs := _held_runs(size, local_size, of_dim)) is None:
            raise ValueError(
                f"This rank holds {tuple(local_shape)} of a DTensor of shape {tuple(shape)}, which "
                "its placements do not explain. Split it as torch.chunk does."
            )
        runs.append(dim_runs)
    return [
        (tuple(whole for whole, _ in box), tuple(part for _, part in box))
        for box in itertools.product(*map(_side_by_side, runs))
    ]


def _held_runs(size: int, local_size: int, splits: list[Split]) -> list[range] | None:
    """Return the rank's runs of indices in a dimension, or None if `local_size` fits no order."""
    # With uneven sizes, FSDP2 and distribute_tensor mean different things by a strided shard.
    for order in (_as_fsdp2_applies(splits), splits):
        runs = functools.reduce(_share, order, [range(size)])
        if sum(map(len, runs)) == local_size:
            return runs
    return None


def _as_fsdp2_applies(splits: list[Split]) -> list[Split]:
    """Reorder the splits as FSDP2 applies them, or return them unchanged if that is impossible.

    For FSDP2, a strided split with n `pieces` is a plain split of a tensor that later placements,
    such as tensor parallelism, have already cut over n ranks.
    """
    order: list[Split] = []
    for split in reversed(splits):
        counts = [math.prod(other.ranks for other in order[:end]) for end in range(len(order) + 1)]
        if split.pieces not in counts:
            return splits
        order.insert(counts.index(split.pieces), split._replace(pieces=1))
    return order


def _share(runs: list[range], split: Split) -> list[range]:
    """Return the runs of indices that remain of `runs` after `split`."""
    _, pieces, ranks, rank = split
    indices = range(sum(map(len, runs)))
    chunks = [_chunk(_chunk(indices, pieces, piece), ranks, rank) for piece in range(pieces)]
    return [
        range(whole.start, whole.stop)[max(chunk.start - at.start, 0) : chunk.stop - at.start]
        for chunk in chunks
        for whole, at in _side_by_side(runs)
        if max(chunk.start, at.start) < min(chunk.stop, at.stop)
    ]


def _chunk(indices: range, count: int, number: int) -> range:
    """Return chunk `number` of `count`, as `torch.chunk` cuts them."""
    size = -(-len(indices) // count)
    return indices[size * number : size * (number + 1)]


def _side_by_side(runs: list[range]) -> list[tuple[slice, slice]]:
    """Pair each run that is not empty with its position in the concatenation of the runs."""
    ends = itertools.accumulate(map(len, runs))
    return [
        (slice(run.start, run.stop), slice(end - len(run), end))
        for run, end in zip(runs, ends, strict=True)
        if run
    ]
