"""Find the meshes that FSDP2 shards over, next to those of tensor and expert parallelism.

The ranks that split a layer share a batch, and FSDP2 shards each rank's part further over the
data-parallel mesh. Experts are split over ranks that take different batches, so fewer ranks are
left to shard each expert.
"""

import dataclasses
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import nn

from paraminit._compat.torch_dist import root_mesh
from paraminit.engines.interface import Setup
from paraminit.ranks import peers
from paraminit.ranks.dtensor import is_dtensor

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Splits = dict["DeviceMesh", dict[str, Any]]
"""The parameters that are on each mesh, by name."""

_EXPERT_DIMENSION = re.compile(r"(^|_)ep($|_)|expert", re.IGNORECASE)
_PASS_A_MESH = "Pass the ranks that take different batches, as in mesh=mesh['dp']."


def splits_of(named: Iterable[tuple[str, nn.Parameter]]) -> Splits:
    """Group the parameters that are already DTensors by their mesh."""
    splits: Splits = {}
    for name, parameter in named:
        if is_dtensor(parameter):
            splits.setdefault(parameter.device_mesh, {})[name] = parameter
    return splits


def lay_out(model: nn.Module, setup: Setup) -> Setup:
    """Return `setup` with its meshes: those of an already split model, or else new meshes."""
    if splits := splits_of(model.named_parameters()):
        mesh = setup.mesh or _data_parallel_mesh(splits, setup)
        _check_degrees(splits, mesh, setup)
        return dataclasses.replace(setup, mesh=mesh)
    if setup.tensor_parallel == setup.expert_parallel == 1:
        return dataclasses.replace(setup, mesh=setup.mesh or setup.new_mesh())
    dense = setup.new_mesh(tp=setup.tensor_parallel)
    experts = setup.new_mesh(ep=setup.expert_parallel)["ep"] if setup.expert_parallel > 1 else None
    data = dense[(dense.mesh_dim_names or ())[:-1]]
    return dataclasses.replace(setup, mesh=data, tensor_mesh=dense["tp"], expert_mesh=experts)


def expert_meshes(splits: Splits, data: "DeviceMesh") -> dict[nn.Parameter, "DeviceMesh"]:
    """Return FSDP2's mesh for each parameter that is already split over ranks of `data`.

    Such a parameter is a "stack": one tensor with a matrix for each expert. Its FSDP2 mesh has the
    ranks that hold the same experts.
    """
    by_parameter: dict[nn.Parameter, DeviceMesh] = {}
    for mesh, parameters in splits.items():
        if (batches := len(ranks_of(mesh) & ranks_of(data))) > 1:
            if not (_is_named_for_experts(mesh) or _holds_stacks_only(parameters)):
                raise ValueError(
                    f"{next(iter(parameters))} is split over ranks that are in mesh= too, though "
                    f"it is no stack of experts. {_PASS_A_MESH}"
                )
            rest = _beside(mesh, ranks_of(data))
            if rest is None or rest.size() * batches != data.size():
                raise ValueError(
                    f"{next(iter(parameters))} is split over {mesh}, and the other dimensions of "
                    "its mesh do not hold the ranks that have the same part. Slice it from a mesh "
                    "such as init_device_mesh(device, (n, ep), mesh_dim_names=('shard', 'ep'))."
                )
            by_parameter |= dict.fromkeys(parameters.values(), rest)
    return by_parameter


def _data_parallel_mesh(splits: Splits, setup: Setup) -> "DeviceMesh":
    """Infer the data-parallel mesh of a model that the user has split, and that all ranks share."""
    for mesh, parameters in splits.items():
        if _is_named_for_experts(mesh):
            continue
        name = next(iter(parameters))
        if _holds_stacks_only(parameters):
            raise ValueError(
                f"{name} may be a stack of experts, and the ranks that split it may or may not "
                f"share a batch. {_PASS_A_MESH} Or name that dimension of its mesh 'ep'."
            )
        rest = _beside(mesh, set(range(dist.get_world_size())))
        if rest is None or rest.size() * mesh.size() != dist.get_world_size():
            raise ValueError(f"{name} is split over {mesh}, which says too little. {_PASS_A_MESH}")
        return rest
    return setup.new_mesh()


def _is_named_for_experts(mesh: "DeviceMesh") -> bool:
    return any(map(_EXPERT_DIMENSION.search, mesh.mesh_dim_names or ()))


def _holds_stacks_only(parameters: dict[str, Any]) -> bool:
    """Return whether every parameter could be a stack of experts' matrices."""
    return all(parameter.dim() > 2 for parameter in parameters.values())


def _check_degrees(splits: Splits, data: "DeviceMesh", setup: Setup) -> None:
    """Raise if the recipe's degrees contradict the way that the model is already split."""
    sizes = {mesh.size() for mesh in splits}
    for key, actual in (
        ("tensor_parallel", sizes),
        ("expert_parallel", sizes),
        ("replicas", {data.size(0) if data.ndim > 1 else 1}),
    ):
        if getattr(setup, key) not in {1, *actual}:
            with setup.blaming(f"sharding.{key}"):
                raise ValueError(
                    f"The model is already split over {' and '.join(map(str, splits))}, which "
                    "decides the layout. Leave this key out."
                )


def _beside(mesh: "DeviceMesh", within: set[int]) -> "DeviceMesh | None":
    """Return the mesh of the other dimensions of the root mesh that `mesh` was sliced from.

    For `root["tp"]` that may be `root["dp"]`. Only dimensions whose ranks are all in `within`
    count. Return None if there are more than two. If there is none, return a mesh of this rank
    alone, provided that the root covers the whole job.
    """
    root, mesh_ranks = root_mesh(mesh), ranks_of(mesh)
    dimensions = {name: ranks_of(root[name]) for name in root.mesh_dim_names or ()}
    others = [name for name, ranks in dimensions.items() if len(ranks & mesh_ranks) == 1]
    others = [name for name in others if dimensions[name] <= within]
    others = [name for name in others if name not in (mesh.mesh_dim_names or ())]
    if len(others) > 2:
        others = [name for name in others if len(dimensions[name]) > 1] or others[-1:]
    if others:
        return root[tuple(others)] if len(others) <= 2 else None
    return _alone_in(root) if root.size() == dist.get_world_size() else None


def _alone_in(root: "DeviceMesh") -> "DeviceMesh":
    """Return a mesh of this rank alone that FSDP2 can join with `root`. All ranks must call it."""
    groups = [dist.new_subgroups(1)[0], peers.world()]
    ranks, names = root.mesh.reshape(1, -1), ("alone", "all")
    return type(root).from_group(groups, root.device_type, ranks, mesh_dim_names=names)["alone"]


def ranks_of(mesh: "DeviceMesh") -> set[int]:
    return set(mesh.mesh.flatten().tolist())
