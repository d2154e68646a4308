"""Private parts of DTensor, FSDP, DDP and distributed checkpoints."""

import contextlib
import dataclasses
import functools
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from paraminit.introspection import is_instance

FLAT_PARAMETER = "_flat_param"
# The function of `torch.nn.init` that `trunc_normal_` hands a DTensor to.
TRUNCATED_NORMAL = "_no_grad_trunc_normal_"
# The classes in a distributed checkpoint's `.metadata` that have no public name.
DCP_GLOBALS = {
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("torch.distributed.checkpoint.metadata", "_MEM_FORMAT_ENCODING"),
    ("torch.serialization", "_get_layout"),
}
# The function of `dcp_loader()` in which `torch.distributed.checkpoint.load` fills its tensors.
DCP_LOAD = "_load_state_dict"
# DTensor's name in pickles, which changed when it became public in torch 2.5.
PICKLED_DTENSOR = ("torch.distributed.tensor.DTensor", "torch.distributed._tensor.api.DTensor")
# The class of the tensors in FSDP1's sharded state dict, unless FSDP1 was given a mesh.
PICKLED_SHARDED_TENSOR = "torch.distributed._shard.sharded_tensor.api.ShardedTensor"


class PickledDTensor(NamedTuple):
    """One rank's pickled DTensor: its shard, the whole shape, and the rank's place in the mesh."""

    local: Any
    shape: tuple[int, ...]
    splits: tuple[tuple[int, int] | None, ...]
    """For each mesh axis: the dimension that it splits and its `pieces_of`, or None for
    replicas."""
    coordinate: tuple[int, ...]


def read_pickled_dtensor(value: Any, attributes: Callable[[Any], dict[str, Any]]) -> PickledDTensor:
    """Read a DTensor from the stand-in that safe unpickling has made for it.

    A stand-in has its class's `name` and its pickled `parts`. `attributes` returns its state.
    """
    spec = attributes(attributes(value)["_spec"])
    splits = []
    for placement in spec["placements"]:
        state, kind = attributes(placement), placement.name.rpartition(".")[2]
        if kind not in ("Shard", "_StridedShard", "Replicate"):
            raise ValueError(f"it is placed as {kind}")
        splits.append(None if kind == "Replicate" else (state["dim"], state.get("split_factor", 1)))
    shape, coordinate = spec["tensor_meta"].parts[0], attributes(spec["mesh"])["_coordinate_on_dim"]
    local = attributes(value)["_local_tensor"]
    return PickledDTensor(local, tuple(shape), tuple(splits), tuple(coordinate))


def read_pickled_sharded_tensor(
    value: Any, attributes: Callable[[Any], dict[str, Any]]
) -> tuple[tuple[int, ...], list[tuple[Any, Any]]]:
    """Return a ShardedTensor's whole shape, and the offsets and tensor of each local shard."""
    shards, metadata, *_ = value.parts[-1]
    corners = (attributes(attributes(shard)["metadata"])["shard_offsets"] for shard in shards)
    tensors = (attributes(shard)["tensor"] for shard in shards)
    return tuple(attributes(metadata)["size"]), list(zip(corners, tensors, strict=True))


def dcp_loader() -> Any:
    """Return the module of `torch.distributed.checkpoint.load`, or None if it is not imported."""
    return sys.modules.get("torch.distributed.checkpoint.state_dict_loader")


def local_tensor(dtensor: torch.Tensor) -> torch.Tensor:
    """Return the DTensor's local tensor object itself, whereas `to_local()` returns a view."""
    return dtensor._local_tensor  # type: ignore[attr-defined]


def pieces_of(placement: Any) -> int:
    """Return the `split_factor` of a strided shard, or 1 for any other placement.

    A strided shard divides a dimension into that many pieces, and shards each piece separately.
    """
    return int(getattr(placement, "split_factor", 1))


def finished_work() -> object:
    """Return a completed `Work`, for a collective operator that has nothing to wait for."""
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result([])
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]


def is_sharded_by_fsdp2(module: nn.Module) -> bool:
    return vars(module).get("_is_fsdp_managed_module", False)


def forget_fsdp2_state(module: nn.Module) -> None:
    """Remove `module` from FSDP2's list, which would keep it from being sharded again."""
    from torch.distributed._composable_state import _module_state_mapping

    _module_state_mapping.pop(module, None)


def root_mesh(mesh: Any) -> Any:
    """Return the mesh that `mesh` was sliced from, or else `mesh` itself."""
    return mesh._get_root_mesh()


@contextlib.contextmanager
def with_dimension_names(mesh: Any) -> Iterator[None]:
    """Give an unnamed `mesh` dimension names inside the `with` block.

    FSDP2 joins its mesh with a parameter's mesh by their names, although DTensor needs none.
    """
    names = mesh._mesh_dim_names
    hash(mesh)  # the mesh caches its hash, which must not depend on the temporary names
    mesh._mesh_dim_names = names or tuple(f"split_{axis}" for axis in range(mesh.ndim))
    try:
        yield
    finally:
        mesh._mesh_dim_names = names


def fsdp2_param_dtype(module: Any) -> torch.dtype | None:
    return module._get_fsdp_state()._mp_policy.param_dtype


def fsdp2_reduces_in_place_on_one_rank() -> bool:
    """Return whether FSDP2 on a single rank copies each gradient, with no staging buffer.

    torch 2.16 does that.
    """
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives

    return hasattr(_fsdp_collectives, "_reduce_single_rank")


def tie_in_fsdp2(
    wrapper: Any, kept: torch.Tensor, dropped: torch.Tensor, undo: contextlib.ExitStack
) -> bool:
    """Tie two sharded parameters: FSDP2 then uses `kept` wherever it used `dropped`.

    Return True, or False if no FSDP2 parameter group has both. `undo` collects the rollback.
    """
    state = wrapper._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)  # torch 2.11 has one group at most
    if groups is None:
        groups = [state._fsdp_param_group]
    for group in filter(None, groups):
        by_id = {id(p.sharded_param): p for p in group.fsdp_params}
        if id(kept) in by_id and id(dropped) in by_id:
            first, second = by_id[id(kept)], by_id[id(dropped)]
            info, dropped_info = first._module_info, second._module_info
            undo.callback(setattr, first, "_module_info", info)
            undo.callback(setattr, group, "fsdp_params", group.fsdp_params)
            first._module_info = dataclasses.replace(
                info,
                shared_modules=[
                    *info.shared_modules,
                    dropped_info.module,
                    *dropped_info.shared_modules,
                ],
                shared_param_names=[
                    *info.shared_param_names,
                    dropped_info.param_name,
                    *dropped_info.shared_param_names,
                ],
            )
            group.fsdp_params = [p for p in group.fsdp_params if p is not second]
            # After `load_state_dict`, the hook of `second` would pad the shard again, without
            # `first` knowing.
            vars(second)["reset_sharded_param"] = lambda: None
            undo.callback(vars(second).pop, "reset_sharded_param")
            return True
    return False


def ddp_of(module: nn.Module) -> Any:
    """Return `module` if it is DDP, or the DDP that the composable `replicate` made, or None."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return module
    if is_instance(module, "torch.distributed._composable.replicate", "DDP"):
        from torch.distributed._composable import replicate

        return getattr(replicate.state(module), "_ddp", None)  # made by the first forward pass
    return None


def parameters_of_ddp(ddp: Any) -> list[nn.Parameter]:
    """Return the parameters that `ddp` was not told to ignore."""
    return ddp._module_parameters


def fsdp1_groups(wrapper: Any) -> list[Any]:
    """Return an FSDP1 wrapper's process group, and under HSDP also its group of replicas."""
    groups = wrapper.process_group, getattr(wrapper, "_inter_node_pg", None)
    return [group for group in groups if group is not None]


def is_flattened(tensor: torch.Tensor) -> bool:
    """Return whether this parameter is a slice of FSDP1's flat shard, without its own shape."""
    return isinstance(tensor, nn.Parameter) and getattr(tensor, "_fsdp_flattened", False)


def holders_of_flat_gradients(wrapper: Any) -> list[tuple[nn.Parameter, tuple[Any, ...]]]:
    """Return the parameters whose `.grad` an FSDP1 wrapper sets, each with its sharding groups.

    Those are the original parameters under `use_orig_params`, and otherwise the flat parameter.
    """
    if (handle := wrapper._handle) is None:
        return []
    groups = (handle.process_group,) if handle.uses_sharded_strategy else ()
    flat = handle.flat_param
    return [(p, groups) for p in ([flat] if flat._params is None else flat._params)]


class FlatPart(NamedTuple):
    """One original parameter inside FSDP1's flat parameter.

    This rank holds `values()`, which begin at element `start` of the flattened original. `places`
    are the modules and names that the parameter is registered under. `like` is the original
    parameter under `use_orig_params`, and otherwise the flat parameter.
    """

    places: list[tuple[nn.Module, str]]
    shape: torch.Size
    like: torch.Tensor
    start: int
    values: Callable[[], torch.Tensor]
    groups: list[Any]
    offset: int | None
    """Where `values()` begin in `like`, if that is the flat parameter and not the original."""


def flat_parameter_parts(wrapper: Any) -> Iterator[FlatPart]:
    """Yield the parameters that one FSDP1 wrapper has flattened, without its inner wrappers'."""
    if (handle := wrapper._handle) is None:
        return
    flat = handle.flat_param
    groups = [handle.process_group] if handle.uses_sharded_strategy else []

    def values(part: Any) -> torch.Tensor:
        shard = getattr(flat, "_local_shard", flat).detach()  # `flat` itself may be gathered
        return shard.narrow(0, part.offset_in_shard or 0, part.numel_in_shard or 0)

    for index, info in enumerate(flat._param_infos):
        places = [(info.module, info.param_name)]
        places += [
            (tie.module, tie.param_name)
            for tie in flat._shared_param_infos
            if tie.prim_module is info.module and tie.prim_param_name == info.param_name
        ]
        like = flat if flat._params is None else flat._params[index]
        part = flat._shard_param_infos[index]
        start, shape = part.intra_param_start_idx or 0, flat._shapes[index]
        offset = (part.offset_in_shard or 0) if like is flat else None
        yield FlatPart(places, shape, like, start, functools.partial(values, part), groups, offset)


def point_parameters_at_flat_one(wrapper: Any) -> None:
    """Make the original parameters views of the flat parameter again, as a forward pass would.

    That is needed after code has given either of them other memory. Accelerate upcasts the flat
    parameter alone. The original parameters then keep the old dtype and values, which FSDP1 would
    write over whatever was loaded into the flat parameter.
    """
    if (handle := wrapper._handle) is None or not handle._use_orig_params:
        return
    flat = handle.flat_param
    if handle._writeback_orig_params() or any(p.dtype != flat.dtype for p in flat._params):
        handle._use_sharded_views()


def free_gathered_flat_parameter(wrapper: Any) -> None:
    """Reshard the wrapper's flat parameter if it is still gathered.

    A forward pass with no backward leaves the root gathered, and the next forward pass would reuse
    those values.
    """
    if (handle := wrapper._handle) is None or not handle.uses_sharded_strategy:
        return
    if hasattr(handle.flat_param, "_full_param_padded") and not handle.needs_unshard():
        handle.reshard(free_unsharded_flat_param=True)
        handle._prefetched = False


_PIPELINE = re.compile(r"(^|_)pp($|_)|pipe|stage", re.IGNORECASE)


def pipeline_axis(of_root: Sequence[str] | None, of_tensor: Sequence[str] | None) -> str | None:
    """Return the name of the root mesh's axis that runs across pipeline stages, or None.

    The arguments are the axis names of the root mesh and of a tensor's own mesh, which never has
    that axis. The axis is recognised by its name.
    """
    others = (name for name in of_root or () if name not in (of_tensor or ()))
    return next(filter(_PIPELINE.search, others), None)
