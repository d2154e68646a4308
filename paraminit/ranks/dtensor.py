"""Find this rank's shard of a DTensor, under FSDP2, tensor parallelism or both."""

from typing import TYPE_CHECKING, TypeGuard

import torch

from paraminit._compat import torch_dist
from paraminit.base.boxes import Region
from paraminit.introspection import is_instance
from paraminit.weights.splits import Split, held_boxes

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor

_REPLICATED_OVER = "_paraminit_replicated_over"


def is_dtensor(tensor: torch.Tensor) -> "TypeGuard[DTensor]":
    return is_instance(tensor, "torch.distributed.tensor", "DTensor")


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return the local shard of a DTensor, or any other tensor as it is."""
    return torch_dist.local_tensor(tensor) if is_dtensor(tensor) else tensor


def mesh_device(mesh: "DeviceMesh") -> torch.device:
    """Return this rank's device in `mesh`: the CPU, or the current accelerator."""
    if mesh.device_type == "cpu":
        return torch.device("cpu")
    return torch.device(mesh.device_type, torch.accelerator.current_device_index())


def mark_replicated(tensor: torch.Tensor, mesh: "DeviceMesh") -> None:
    """Declare that every rank of `mesh` holds a replica of `tensor`.

    This is for a tensor that is not a DTensor on that mesh.
    """
    vars(tensor)[_REPLICATED_OVER] = mesh


def replicated_over(tensor: torch.Tensor) -> "DeviceMesh | None":
    """Return the mesh that `mark_replicated` declared for `tensor`, or None."""
    return vars(tensor).get(_REPLICATED_OVER)


def ranks_along_axes(mesh: "DeviceMesh") -> list[tuple[int, ...]]:
    """Return the global ranks on each mesh axis through this rank, in the mesh's order."""
    place: list[int | slice] = list(mesh.get_coordinate() or ())
    lines = ((*place[:axis], slice(None), *place[axis + 1 :]) for axis in range(len(place)))
    return [tuple(mesh.mesh[line].tolist()) for line in lines]


def reduced(tensor: "DTensor") -> "DTensor":
    """Return `tensor` with `Partial` placements reduced. If it has any, all ranks must call it."""
    if not any(placement.is_partial() for placement in tensor.placements):
        return tensor
    from torch.distributed.tensor import Replicate

    placements = [Replicate() if p.is_partial() else p for p in tensor.placements]
    with torch.no_grad():
        return tensor.redistribute(placements=placements)


def owned_boxes(tensor: torch.Tensor) -> list[tuple[Region, Region]]:
    """Return each box of the whole tensor that this rank holds, with its place in `local(tensor)`.

    Every slice has a start and a stop. A plain tensor owns all of itself. No box is empty.
    """
    if is_dtensor(tensor) and any(placement.is_partial() for placement in tensor.placements):
        raise ValueError(f"A DTensor placed as {tensor.placements} must be reduced first.")
    if not local(tensor).numel():
        return []
    return held_boxes(tensor.shape, local(tensor).shape, _splits_of(tensor))


def _splits_of(tensor: torch.Tensor) -> list[Split]:
    """Return one `Split` for each mesh axis that shards `tensor`."""
    if not is_dtensor(tensor):
        return []
    mesh, coordinate = tensor.device_mesh, tensor.device_mesh.get_coordinate() or ()
    return [
        Split(dim, torch_dist.pieces_of(placement), mesh.size(axis), coordinate[axis])
        for axis, placement in enumerate(tensor.placements)
        if (dim := getattr(placement, "dim", None)) is not None
    ]
