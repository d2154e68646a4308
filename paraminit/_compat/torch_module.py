"""Direct access to the private tables in which an `nn.Module` keeps its members and hooks.

The public iterators skip members that are None or registered twice, and subclasses override them.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import _foreach_supported_types as optimizer_types
from torch.utils._foreach_utils import _foreach_supported_types as utility_types

# The attributes in which FSDP1, checkpoint_wrapper and torch.compile keep the wrapped module.
WRAPPED_CHILDREN = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")
STOCK_ATTRIBUTES = frozenset(vars(nn.Module()))
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
PARAMETER_TABLE, CHILD_TABLE = "_parameters", "_modules"
TENSOR_TABLES = (PARAMETER_TABLE, "_buffers")
EXTRA_STATE_KEY = "_extra_state"
# The tables that a call of a module depends on, besides its own attributes and its parameters.
FORWARD_TABLES = (
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks"),
    *("_forward_hooks_with_kwargs", "_modules", "_buffers"),
)
STATE_DICT_HOOK_TABLES = ("_state_dict_pre_hooks", "_state_dict_hooks")
LOAD_HOOK_TABLES = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
# The methods by which a class changes how it is loaded.
LOAD_METHODS = ("_load_from_state_dict", "set_extra_state")
COMPILED_CALL = "_compiled_call_impl"
REPLICATE = "_replicate_for_data_parallel"


def children_of(module: nn.Module) -> dict[str, Any]:
    return vars(module).get("_modules", {})


def parameters_of(module: nn.Module) -> dict[str, Any]:
    return vars(module).get("_parameters", {})


def parameter_items(module: nn.Module) -> list[tuple[str, Any]]:
    """Return the module's own parameters by name, without gathering any.

    This bypasses ZeRO-3's subclass of dict, which gathers a parameter that is looked up in it.
    """
    # TorchScript's table is not a dict
    table: Any = parameters_of(module)
    return list(dict.items(table) if isinstance(table, dict) else table.items())


def buffers_of(module: nn.Module) -> dict[str, torch.Tensor | None]:
    return vars(module).get("_buffers", {})


def versions_in(state: object) -> dict[str, Any]:
    """Return the metadata that `state_dict()` recorded on `state`, by each module's name."""
    noted = getattr(state, "_metadata", None)
    return noted if isinstance(noted, dict) else {}


def with_versions(state: dict[str, Any], versions: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `state` with `versions` as its metadata."""
    state = OrderedDict(state)
    vars(state)["_metadata"] = versions
    return state


def version_of(module: nn.Module) -> dict[str, Any]:
    """Return the metadata that `state_dict()` would record for `module`."""
    return {"version": module._version}


class Loader(nn.Module):
    """A module whose `load_state_dict` loads just the given modules, under their dotted names."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        super().__init__()
        self._modules.update(modules)

    def _load_from_state_dict(self, *_: Any, **__: Any) -> None:
        pass  # the stock method would report every key as unexpected


def set_children(module: nn.Module, children: dict[str, Any]) -> None:
    vars(module)["_modules"] = children


def set_buffers(module: nn.Module, buffers: dict[str, Any]) -> None:
    vars(module)["_buffers"] = buffers


def set_parameters(module: nn.Module, parameters: dict[str, Any]) -> None:
    vars(module)["_parameters"] = parameters


def replace_parameters(
    module: nn.Module, old: list[str], new: dict[str, nn.Parameter | None]
) -> None:
    """Replace the parameters named in `old` by `new`, keeping their place in the state dict."""
    entries = list(module._parameters.items())
    module._parameters.clear()
    for name, parameter in entries:
        if name == old[0]:
            module._parameters.update(new)
        elif name not in old:
            module._parameters[name] = parameter


def parameter_without_gather(module: nn.Module, name: str) -> Any:
    """Return a parameter, without the gather that ZeRO-3 starts when it is read as an attribute."""
    return module._parameters.get(name)


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def has_forward_pre_hook(module: nn.Module, hook: object) -> bool:
    return any(registered is hook for registered in module._forward_pre_hooks.values())


def remove_forward_pre_hook(module: nn.Module, hook: object) -> None:
    """Remove `hook` by identity, since a handle would not follow the module through deepcopy."""
    hooks = module._forward_pre_hooks
    for key in [key for key, registered in hooks.items() if registered is hook]:
        del hooks[key]
        module._forward_pre_hooks_with_kwargs.pop(key, None)


def allow_foreach(cls: type[nn.Parameter]) -> None:
    """Let optimizers use their foreach kernels for parameters of the class `cls`.

    Optimizers choose those kernels by exact type. DTensor registers itself in the same way.
    """
    optimizer_types.append(cls)
    if nn.Parameter in utility_types:
        utility_types.append(cls)


def checkpoint_function(module: nn.Module) -> Callable[..., Any] | None:
    """Return the function through which a `checkpoint_wrapper` runs its forward, or None.

    The wrapper may be `module` itself, or lie inside other wrappers.
    """
    children = children_of(module)
    if (function := vars(module).get("checkpoint_fn")) and WRAPPED_CHILDREN[1] in children:
        is_reentrant = getattr(function, "keywords", {}).get("use_reentrant")
        # Reentrant and non-reentrant activation checkpointing keep the same tensors, but the
        # reentrant kind takes no keyword arguments.
        return functools.partial(function, use_reentrant=False) if is_reentrant else function
    inner = (children[key] for key in WRAPPED_CHILDREN if key in children)
    return next(map(checkpoint_function, inner), None)


def with_parameters(state: dict[str, Any], parameters: dict[str, Any]) -> dict[str, Any]:
    """Return a module's pickled state, with some of its parameters replaced."""
    return state | {"_parameters": {**state["_parameters"], **parameters}}
