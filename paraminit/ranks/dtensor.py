"""What this rank owns of a DTensor, under FSDP2, tensor parallelism or both."""

import functools
import itertools
import math
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

import torch

from paraminit._compat import torch_dist
from paraminit.optional import is_instance
from paraminit.tape import Region

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor

_REPLICATED_OVER = "_paraminit_replicated_over"


def is_dtensor(tensor: torch.Tensor) -> "TypeGuard[DTensor]":
    return is_instance(tensor, "torch.distributed.tensor", "DTensor")


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that holds this rank's values."""
    return torch_dist.local_tensor(tensor) if is_dtensor(tensor) else tensor


def mesh_device(mesh: "DeviceMesh") -> torch.device:
    if mesh.device_type == "cpu":
        return torch.device("cpu")
    return torch.device(mesh.device_type, torch.accelerator.current_device_index())


def mark_replicated(tensor: torch.Tensor, mesh: "DeviceMesh") -> None:
    """Declare that every rank of `mesh` holds `tensor`, though that is not a DTensor on it."""
    vars(tensor)[_REPLICATED_OVER] = mesh


def replicated_over(tensor: torch.Tensor) -> "DeviceMesh | None":
    return vars(tensor).get(_REPLICATED_OVER)


def ranks_along_axes(mesh: "DeviceMesh") -> list[tuple[int, ...]]:
    """For each axis, the line of the mesh that this rank is on, in the mesh's own order."""
    place = list(mesh.get_coordinate() or ())
    lines = ((*place[:axis], slice(None), *place[axis + 1 :]) for axis in range(len(place)))
    return [tuple(mesh.mesh[line].tolist()) for line in lines]


def reduced(tensor: "DTensor") -> "DTensor":
    """`tensor` with its `Partial` terms combined. A collective if it has any."""
    if not any(placement.is_partial() for placement in tensor.placements):
        return tensor
    from torch.distributed.tensor import Replicate

    placements = [Replicate() if each.is_partial() else each for each in tensor.placements]
    with torch.no_grad():
        return tensor.redistribute(placements=placements)


def owned_boxes(tensor: torch.Tensor) -> list[tuple[Region, Region]]:
    """Each box of the whole tensor that this rank holds, and where it lies in `local(tensor)`.

    Every slice has a start and a stop. A plain tensor owns all of itself. No box is empty.
    """
    if is_dtensor(tensor) and any(placement.is_partial() for placement in tensor.placements):
        raise ValueError(f"A DTensor placed as {tensor.placements} must be reduced first.")
    if not local(tensor).numel():
        return []
    runs = [_owned_runs(tensor, dim) for dim in range(tensor.dim())]
    return [
        (tuple(whole for whole, _ in box), tuple(part for _, part in box))
        for box in itertools.product(*map(_side_by_side, runs))
    ]


class _Split(NamedTuple):
    """Cut the indices into `pieces`, and keep the chunk of `rank` from each."""

    pieces: int
    ranks: int
    rank: int


def _owned_runs(tensor: torch.Tensor, dim: int) -> list[range]:
    if not is_dtensor(tensor):
        return [range(tensor.size(dim))]
    mesh, coordinate = tensor.device_mesh, tensor.device_mesh.get_coordinate() or ()
    splits = [
        _Split(torch_dist.pieces_of(placement), mesh.size(axis), coordinate[axis])
        for axis, placement in enumerate(tensor.placements)
        if getattr(placement, "dim", None) in (dim, dim - tensor.dim())
    ]
    # With uneven sizes, FSDP2 and distribute_tensor mean different things by a strided shard.
    for order in (_as_fsdp2_applies(splits), splits):
        runs = functools.reduce(_share, order, [range(tensor.size(dim))])
        if sum(map(len, runs)) == local(tensor).size(dim):
            return runs
    raise ValueError(
        f"This rank holds {tuple(local(tensor).shape)} of a DTensor of shape "
        f"{tuple(tensor.shape)}, which its placements do not explain. Split it as torch.chunk does."
    )


def _as_fsdp2_applies(splits: list[_Split]) -> list[_Split]:
    """A strided split is a plain one, made after the later splits that account for its pieces."""
    order: list[_Split] = []
    for split in reversed(splits):
        counts = [math.prod(each.ranks for each in order[:end]) for end in range(len(order) + 1)]
        if split.pieces not in counts:
            return splits
        order.insert(counts.index(split.pieces), split._replace(pieces=1))
    return order


def _share(runs: list[range], split: _Split) -> list[range]:
    pieces, ranks, rank = split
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
