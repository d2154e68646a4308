"""What this rank owns of a DTensor, under FSDP2, tensor parallelism or both."""

import itertools
import sys
from typing import TYPE_CHECKING, TypeGuard

import torch

from paraminit.engines import _private
from paraminit.tape import Region

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor


def is_dtensor(tensor: torch.Tensor) -> "TypeGuard[DTensor]":
    module = sys.modules.get("torch.distributed.tensor")  # importing it takes a second
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that holds this rank's values."""
    return _private.local_tensor(tensor) if is_dtensor(tensor) else tensor


def mesh_device(mesh: "DeviceMesh") -> torch.device:
    if mesh.device_type == "cpu":
        return torch.device("cpu")
    return torch.device(mesh.device_type, torch.accelerator.current_device_index())


def owned_boxes(tensor: torch.Tensor) -> list[tuple[Region, Region]]:
    """Each box of the whole tensor that this rank holds, and where it lies in `local(tensor)`.

    Every slice has a start and a stop. A plain tensor owns all of itself. No box is empty.
    """
    runs = [[range(size)] for size in tensor.shape]
    if is_dtensor(tensor):
        mesh = tensor.device_mesh
        if (coordinate := mesh.get_coordinate()) is None:
            return []
        for axis, placement in enumerate(tensor.placements):
            if placement.is_partial():
                raise ValueError(
                    f"A tensor placed as {placement} has no values until it is reduced."
                )
            if not placement.is_replicate():
                dim, pieces = _private.split_of(placement)
                runs[dim] = _share(runs[dim], pieces, mesh.size(axis), coordinate[axis])
        shape = tuple(sum(map(len, kept)) for kept in runs)
        if shape != local(tensor).shape and (all(shape) or local(tensor).numel()):
            raise ValueError(
                f"A tensor of shape {tuple(tensor.shape)} placed as {tensor.placements} should "
                f"leave this rank {shape}, not {tuple(local(tensor).shape)}. Split it as "
                "torch.chunk does."
            )
    return [
        (tuple(whole for whole, _ in box), tuple(part for _, part in box))
        for box in itertools.product(*map(_side_by_side, runs))
    ]


def _share(runs: list[range], pieces: int, ranks: int, rank: int) -> list[range]:
    """Cut the indices in `runs` into `pieces`, and keep this rank's chunk of each."""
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
