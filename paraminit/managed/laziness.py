"""Tell whether a model is lazy, and raise a clear error if a lazy model is run or wrapped."""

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

# Callbacks that may fill a lazy module just before it runs. Each gets the module and the tensors
# among the call's arguments.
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
    """Return whether a tensor, or any parameter or buffer of a module, has no values yet."""
    if isinstance(module_or_tensor, torch.Tensor):
        return tape.is_pending(local(module_or_tensor))
    if not isinstance(module_or_tensor, nn.Module):
        raise TypeError(f"is_lazy() takes a module or a tensor, not {type(module_or_tensor)}.")
    return any(is_lazy(holding.tensor) for holding in registered(walk(module_or_tensor)))


def check_model(call: str, model: object) -> None:
    """Raise if the function named `call` cannot fill `model` now."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"{call}() takes an nn.Module, not {type(model).__name__}.")
    if tape.is_recording():
        raise RuntimeError(f"{call}() cannot run inside InitContext. Call it after the block.")


def guard(module: nn.Module) -> None:
    """Add the forward pre-hook that stops `module` from running while it is lazy."""
    unguard(module)
    module.register_forward_pre_hook(refuse_to_run, prepend=True, with_kwargs=True)


def is_guarded(module: nn.Module) -> bool:
    return torch_module.has_forward_pre_hook(module, refuse_to_run)


def unguard(module: nn.Module) -> None:
    torch_module.remove_forward_pre_hook(module, refuse_to_run)


def refuse_stock_wrappers(module: nn.Module) -> None:
    """Raise if DDP or FSDP1 is listing the parameters of a lazy module.

    Those wrappers would keep memory that the values never reach. Call this directly from the
    patched `parameters()` or `named_parameters()`, since it looks at their caller's frame.
    """
    caller = calling_module(2)
    if caller in _STOCK_WRAPPERS and not is_marking_for_ddp():
        wrapper, fix = _STOCK_WRAPPERS[caller]
        if names := [
            holding.name for holding in registered(walk(module)) if is_lazy(holding.tensor)
        ]:
            raise NotMaterializedError(
                f"{wrapper} cannot wrap {type(module).__name__} while {len(names)} tensors have no "
                f"values yet ({some_of(names)}). {fix}"
            )


def some_of(names: list[str], shown: int = 3) -> str:
    """Join the first few `names` for a message."""
    return ", ".join(names[:shown]) + (", ..." if len(names) > shown else "")


@torch_trace.untraced
def refuse_to_run(module: nn.Module, args: Any, kwargs: dict[str, Any] | None = None) -> None:
    """Raise if `module` is still lazy after `AT_FIRST_USE` has run. This is the guard's hook."""
    if tape.is_recording():
        return
    for fill in AT_FIRST_USE:
        fill(module, tensors_in([*args, *(kwargs or {}).values()]))
    if _is_frozen_table(module):
        return
    lazy: dict[int, Holding] = {}
    for holding in registered(walk(module)):
        if is_lazy(holding.tensor):
            lazy.setdefault(id(holding.tensor), holding)
    parameters = [holding.name for holding in lazy.values() if holding.kind is TensorKind.PARAMETER]
    if names := parameters or [holding.name for holding in lazy.values()]:
        raise NotMaterializedError(
            f"{type(module).__name__}.forward ran while {len(names)} "
            f"{'parameters' if parameters else 'buffers'} have no values yet ({some_of(names)}). "
            "Call paraminit.materialize(model) after sharding it."
        )


def _is_frozen_table(module: nn.Module) -> bool:
    """Return whether `module` is a lazy, frozen `nn.Embedding`, which is allowed to run.

    Looking up its rows only reads values. PEFT does that to initialize a prompt.
    """
    weight = module.weight if type(module) is nn.Embedding else None
    return isinstance(weight, tape.Placeholder) and not weight.requires_grad
