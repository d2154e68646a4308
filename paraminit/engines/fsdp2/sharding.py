"""`shard`: apply FSDP2 to each block of a model, and then to its root.

All checks come before the first `fully_shard` call, so that an error does not leave the model half
sharded.
"""

import contextlib
import functools
import inspect
import warnings
from typing import TYPE_CHECKING, Any, TypeVar

import torch.distributed as dist
from torch import nn

from paraminit import tape
from paraminit._compat.torch_dist import with_dimension_names
from paraminit._compat.torch_module import parameters_of
from paraminit.base.collector import no_full_collections
from paraminit.engines.fsdp2 import irregular, meshes
from paraminit.engines.fsdp2.placement import least_padded
from paraminit.engines.fsdp2.ties import retie
from paraminit.engines.units import Names, plan_units
from paraminit.modules.repeats import has_forward
from paraminit.modules.selector import Selector, find_blocks
from paraminit.ranks import devices, launcher

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

M = TypeVar("M", bound=nn.Module)


@no_full_collections()
def shard(
    model: M,
    *,
    blocks: "Selector | None" = None,
    mesh: "DeviceMesh | None" = None,
    **fully_shard_options: Any,
) -> M:
    """Apply `fully_shard` to each block and then to the root, in place. Returns `model`.

    Without a `shard_placement_fn`, a parameter is cut on its first dimension, or on another where
    the first would need much padding. A 0-d one stays whole, and its gradient is averaged.

    Args:
        model: A lazy or a real model. Create its optimizer afterwards.
        blocks: The units that are gathered together; by default, the model's repeated ones.
        mesh: A 1-D mesh for FSDP or a 2-D one for HSDP; by default, all ranks. The process
            group is started if there is none. Experts that are split over some of these ranks
            are sharded over the rest.
        **fully_shard_options: Passed to every `fully_shard` call.
    """
    _check_options(fully_shard_options)
    ignored = set(fully_shard_options.pop("ignored_params", None) or ())
    _check_model(model)
    with contextlib.ExitStack() as undo:
        retie(model.named_modules(), undo)  # `materialize` warns of the ties that stay lost
        names = {p: name for name, p in model.named_parameters() if p not in ignored}
        _check_parameters(names, fully_shard_options)
        scalars = {parameter for parameter in names if parameter.dim() == 0}
        names = {p: name for p, name in names.items() if p not in scalars}
        block_modules = [block.module for block in find_blocks(model, blocks)]
        _check_mesh(mesh, fully_shard_options)
        splits = meshes.splits_of((name, p) for p, name in names.items())
        mesh = mesh or _default_mesh(model, splits)
        is_spmd = fully_shard_options.get("dp_mesh_dims")
        experts = {} if is_spmd else meshes.expert_meshes(splits, mesh)
        units = plan_units(model, block_modules, names, experts)
        _check_placements(names, mesh, experts, fully_shard_options)
        undo.pop_all()

    attributes = {name: extra for p, name in names.items() if (extra := tape.attributes(p))}
    unit_meshes = {
        m: experts[p] for m, _ in units for p in parameters_of(m).values() if p in experts
    }
    replaced = irregular.make_contiguous(model, names)
    units = [(unit, {replaced.get(p, p) for p in left_to_root}) for unit, left_to_root in units]
    with contextlib.ExitStack() as stack:
        for split_mesh in splits:
            stack.enter_context(with_dimension_names(split_mesh))
        del names, replaced, splits, experts  # real parameters should be freed block by block
        for scalar in scalars:
            irregular.replicate(scalar, mesh)
        while units:
            unit, left_to_root = units.pop(0)
            options = fully_shard_options | {"ignored_params": ignored | scalars | left_to_root}
            _shard_unit(unit, unit_meshes.get(unit, mesh), mesh.size(), options)
    if attributes:
        for name, parameter in model.named_parameters():
            vars(parameter).update(attributes.get(name, {}) | vars(parameter))
    return model


def check(model: nn.Module, blocks: "Selector | None", mesh: "DeviceMesh | None") -> None:
    """Raise any error about the model or the mesh that `shard` would raise, but change nothing."""
    _check_model(model)
    names = {p: name for name, p in model.named_parameters()}
    _check_parameters(names, {})
    names = {p: name for p, name in names.items() if p.dim()}
    _check_mesh(mesh, {})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # `shard` will give them
        plan_units(model, [block.module for block in find_blocks(model, blocks)], names)


def _shard_unit(unit: Any, mesh: "DeviceMesh", batches: int, options: dict[str, Any]) -> None:
    """Apply `fully_shard` to one unit. `batches` is the number of data-parallel ranks."""
    from torch.distributed.fsdp import fully_shard

    if _leaves_placement_open(options):
        options["shard_placement_fn"] = functools.partial(least_padded, mesh.shape[-1])
    fully_shard(unit, mesh=mesh, **options)
    # An expert's gradients come from the batches of all data-parallel ranks, but FSDP2 divides only
    # by the size of the expert's smaller mesh. A hook makes up the difference, since
    # `set_gradient_divide_factor` would divide twice on a mesh of one rank in float16.
    if (share := mesh.size() / batches) != 1:
        unit.set_all_reduce_hook(lambda gradients: gradients.mul_(share))
        for method in ("set_all_reduce_hook", "set_gradient_divide_factor"):
            vars(unit)[method] = functools.partial(_refuse_rescaling, type(unit).__name__, method)


def _refuse_rescaling(unit: str, method: str, *args: Any, **kwargs: Any) -> None:
    raise RuntimeError(
        f"{unit} holds split experts, whose gradients a hook scales to the mean over all batches. "
        f"{method}() would leave them at a wrong scale. Skip this module, or scale the loss."
    )


def _leaves_placement_open(options: dict[str, Any]) -> bool:
    """Return whether `options` leave paraminit free to choose the dimension to shard on.

    An integer `reshard_after_forward` does not, since FSDP2 supports it on dimension 0 only.
    """
    is_chosen = options.get("shard_placement_fn") or options.get("dp_mesh_dims")
    return not is_chosen and type(options.get("reshard_after_forward")) is not int


def _check_options(options: dict[str, Any]) -> None:
    from torch.distributed.fsdp import fully_shard

    known = [*inspect.signature(fully_shard).parameters][2:]
    if unknown := sorted(set(options) - set(known)):
        raise TypeError(f"shard() has no option {unknown[0]!r}. It takes blocks, mesh and {known}.")


def _check_model(model: nn.Module) -> None:
    from torch.distributed.fsdp import FSDPModule

    is_container = isinstance(model, nn.ModuleList | nn.ModuleDict)
    if not isinstance(model, nn.Module) or (is_container and not has_forward(model)):
        raise TypeError(f"shard() needs a module with a forward(), not {type(model).__name__}.")
    for name, module in model.named_modules():
        if isinstance(module, FSDPModule):
            raise ValueError(f"{name or type(model).__name__} is already sharded. Shard it once.")


def _check_parameters(names: Names, options: dict[str, Any]) -> None:
    for parameter, name in names.items():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"{name} has no shape yet. Run one forward pass inside the block.")
        if parameter.dim() == 0 and options.get("dp_mesh_dims"):
            raise ValueError(
                f"{name} is 0-d, which FSDP2 cannot shard under dp_mesh_dims=. Give it the shape "
                "(1,), or pass the data-parallel part of the mesh as mesh= instead."
            )
    irregular.check_strided(names)


def _check_mesh(mesh: "DeviceMesh | None", options: dict[str, Any]) -> None:
    from torch.distributed.device_mesh import DeviceMesh

    if mesh is None:
        return
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh={mesh!r} is not a DeviceMesh. Make one with init_device_mesh().")
    if mesh.get_coordinate() is None:
        raise ValueError(f"Rank {dist.get_rank()} is not in {mesh}. Pass the mesh that holds it.")
    if mesh.ndim > 2 and not options.get("dp_mesh_dims"):
        raise ValueError(
            f"The mesh has {mesh.ndim} dimensions. Pass its data-parallel part: one dimension "
            "for FSDP or two for HSDP, as in mesh['replicate', 'shard']."
        )
    if mesh.ndim == 2 and mesh.mesh_dim_names is None:
        raise ValueError("A 2-D mesh needs mesh_dim_names, such as ('replicate', 'shard').")


def _check_placements(
    names: Names,
    mesh: "DeviceMesh",
    experts: dict[nn.Parameter, "DeviceMesh"],
    options: dict[str, Any],
) -> None:
    """Raise if `shard_placement_fn` picks a dimension that cannot be split evenly.

    FSDP2 itself would notice that only with some of the blocks already sharded.
    """
    from torch.distributed.tensor import Shard

    choose = options.get("shard_placement_fn")
    if choose is None or options.get("dp_mesh_dims"):
        return
    for parameter, name in names.items():
        placement, ranks = choose(parameter), experts.get(parameter, mesh).shape[-1]
        if isinstance(placement, Shard) and placement.dim not in (0, -parameter.dim()):
            dim = placement.dim
            if not -parameter.dim() <= dim < parameter.dim() or parameter.size(dim) % ranks:
                raise ValueError(
                    f"{name} of shape {tuple(parameter.shape)} cannot be split evenly over "
                    f"{ranks} ranks on dimension {dim}. Return Shard(0) for it from "
                    "shard_placement_fn: only that one may be uneven."
                )


def _default_mesh(model: nn.Module, splits: meshes.Splits) -> "DeviceMesh":
    """Return a 1-D mesh of all ranks, starting the process group if needed."""
    from torch.distributed.device_mesh import init_device_mesh

    if split := next((name for parameters in splits.values() for name in parameters), None):
        raise ValueError(
            f"{split} is already distributed. Pass the data-parallel part of its mesh, as in "
            "mesh=mesh['dp']."
        )
    device = devices.job_device(model=model)
    launcher.ensure_process_group(device)
    return init_device_mesh(device.type, (dist.get_world_size(),))
