"""DTensor, FSDP and distributed checkpoints."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

FLAT_PARAMETER = "_flat_param"
# The classes in a distributed checkpoint's `.metadata` that have no public name.
DCP_GLOBALS = {
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("torch.distributed.checkpoint.metadata", "_MEM_FORMAT_ENCODING"),
    ("torch.serialization", "_get_layout"),
}


def local_tensor(dtensor: torch.Tensor) -> torch.Tensor:
    """The object itself. `to_local()` gives a view of it."""
    return dtensor._local_tensor  # type: ignore[attr-defined]


def pieces_of(placement: Any) -> int:
    """How many pieces of a dimension a strided shard splits, each on its own."""
    return int(getattr(placement, "split_factor", 1))


def finished_work() -> object:
    """What a collective operator returns when there is nothing to wait for."""
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result([])
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]


def is_sharded_by_fsdp2(module: nn.Module) -> bool:
    return vars(module).get("_is_fsdp_managed_module", False)


def fsdp2_param_dtype(module: Any) -> torch.dtype | None:
    return module._get_fsdp_state()._mp_policy.param_dtype


def is_flattened(tensor: torch.Tensor) -> bool:
    """Whether this parameter shows a slice of FSDP1's flat shard, and so not its own shape."""
    return isinstance(tensor, nn.Parameter) and getattr(tensor, "_fsdp_flattened", False)


class FlatPart(NamedTuple):
    """One parameter in FSDP1's flat one. This rank has its `values()`, from element `start` on."""

    places: list[tuple[nn.Module, str]]
    shape: torch.Size
    like: torch.Tensor
    start: int
    values: Callable[[], torch.Tensor]
    groups: list[Any]


def flat_parameter_parts(wrapper: Any) -> Iterator[FlatPart]:
    """What one FSDP1 wrapper, without those inside it, has flattened."""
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
        yield FlatPart(places, shape, like, start, functools.partial(values, part), groups)
