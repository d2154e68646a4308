"""Whether a model still lacks values, and the error for running one that does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from paraminit import tape
from paraminit._compat import torch_module, torch_trace
from paraminit._compat.frames import calling_module, is_marking_for_ddp
from paraminit.errors import NotMaterializedError
from paraminit.modules.holdings import Holding, TensorKind, registered, walk
from paraminit.ranks.dtensor import local
from paraminit.tape.tensor.placeholder import tensors_in

# Each may give values to a lazy module that is about to run, and gets the tensors of the call.
AT_FIRST_USE: list[Callable[[nn.Module, list[torch.Tensor]], None]] = []
_STOCK_WRAPPERS = {
    "torch.nn.parallel.distributed": (
        "DistributedDataParallel",
        "Call paraminit.materialize(model, group=torch.distributed.group.WORLD) first.",
    ),
    "torch.distributed.fsdp._init_utils": (
        "FullyShardedDataParallel",
        "Use paraminit.shard_fsdp1(model) in its place.",
    ),
}


def is_lazy(module_or_tensor: nn.Module | torch.Tensor) -> bool:
    """Whether a tensor, or any parameter or buffer of a module, has no values yet."""
    if isinstance(module_or_tensor, torch.Tensor):
        return tape.is_pending(local(module_or_tensor))
    if not isinstance(module_or_tensor, nn.Module):
        raise TypeError(f"is_lazy() takes a module or a tensor, not {type(module_or_tensor)}.")
    return any(is_lazy(held.tensor) for held in registered(walk(module_or_tensor)))


def check_model(call: str, model: object) -> None:
    """For the calls that give a model its values."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"{call}() takes an nn.Module, not {type(model).__name__}.")
    if tape.is_recording():
        raise RuntimeError(f"{call}() cannot run inside InitContext. Call it after the block.")


def guard(module: nn.Module) -> None:
    unguard(module)
    module.register_forward_pre_hook(refuse_to_run, prepend=True, with_kwargs=True)


def is_guarded(module: nn.Module) -> bool:
    return torch_module.has_forward_pre_hook(module, refuse_to_run)


def unguard(module: nn.Module) -> None:
    torch_module.remove_forward_pre_hook(module, refuse_to_run)


def refuse_stock_wrappers(module: nn.Module) -> None:
    """For `parameters()`: DDP and FSDP1 would hold on to memory that the values never reach."""
    caller = calling_module(2)
    if caller in _STOCK_WRAPPERS and not is_marking_for_ddp():
        wrapper, fix = _STOCK_WRAPPERS[caller]
        if names := [held.name for held in registered(walk(module)) if is_lazy(held.tensor)]:
            raise NotMaterializedError(
                f"{wrapper} cannot wrap {type(module).__name__} while {len(names)} tensors have no "
                f"values yet ({some_of(names)}). {fix}"
            )


def some_of(names: list[str], shown: int = 3) -> str:
    return ", ".join(names[:shown]) + (", ..." if len(names) > shown else "")


@torch_trace.untraced
def refuse_to_run(module: nn.Module, args: Any, kwargs: dict[str, Any] | None = None) -> None:
    if tape.is_recording():
        return
    for fill in AT_FIRST_USE:
        fill(module, tensors_in([*args, *(kwargs or {}).values()]))
    if _is_frozen_table(module):
        return
    lazy: dict[int, Holding] = {}
    for held in registered(walk(module)):
        if is_lazy(held.tensor):
            lazy.setdefault(id(held.tensor), held)
    parameters = [held.name for held in lazy.values() if held.kind is TensorKind.PARAMETER]
    if names := parameters or [held.name for held in lazy.values()]:
        raise NotMaterializedError(
            f"{type(module).__name__}.forward ran while {len(names)} "
            f"{'parameters' if parameters else 'buffers'} have no values yet ({some_of(names)}). "
            "Call paraminit.materialize(model) after sharding it."
        )


def _is_frozen_table(module: nn.Module) -> bool:
    """Looking up its rows only reads values, which is how PEFT initialises a prompt."""
    weight = module.weight if type(module) is nn.Embedding else None
    return isinstance(weight, tape.Placeholder) and not weight.requires_grad
