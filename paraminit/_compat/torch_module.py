"""Where a module keeps its members and its hooks.

The public iterators skip what is None or held twice, and subclasses override them.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import _foreach_supported_types as optimizer_types
from torch.utils._foreach_utils import _foreach_supported_types as utility_types

# The names under which FSDP1, checkpoint_wrapper and torch.compile hold what they wrap.
WRAPPED_CHILDREN = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")
STOCK_ATTRIBUTES = frozenset(vars(nn.Module()))
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
PARAMETER_TABLE, CHILD_TABLE = "_parameters", "_modules"
TENSOR_TABLES = (PARAMETER_TABLE, "_buffers")
EXTRA_STATE_KEY = "_extra_state"
# What a call of a module goes by, beside its own attributes and its parameters.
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
    """Past ZeRO-3's subclass of dict, which gathers a parameter that is looked up in it."""
    table: Any = parameters_of(module)  # TorchScript's is no dict
    return list(dict.items(table) if isinstance(table, dict) else table.items())


def buffers_of(module: nn.Module) -> dict[str, torch.Tensor | None]:
    return vars(module).get("_buffers", {})


def versions_in(state: object) -> dict[str, Any]:
    """What `state_dict()` noted on its result about each module, by the module's name."""
    noted = getattr(state, "_metadata", None)
    return noted if isinstance(noted, dict) else {}


def with_versions(state: dict[str, Any], versions: dict[str, Any]) -> dict[str, Any]:
    """A state dict whose `versions_in` are these."""
    state = OrderedDict(state)
    vars(state)["_metadata"] = versions
    return state


def version_of(module: nn.Module) -> dict[str, Any]:
    """What `state_dict()` would note about `module`."""
    return {"version": module._version}


class Loader(nn.Module):
    """Its `load_state_dict` loads just the given modules, each under its full dotted name."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        super().__init__()
        self._modules.update(modules)

    def _load_from_state_dict(self, *_: Any, **__: Any) -> None:
        pass  # or it would take every key for an unexpected one


def set_children(module: nn.Module, children: dict[str, Any]) -> None:
    vars(module)["_modules"] = children


def set_buffers(module: nn.Module, buffers: dict[str, Any]) -> None:
    vars(module)["_buffers"] = buffers


def set_parameters(module: nn.Module, parameters: dict[str, Any]) -> None:
    vars(module)["_parameters"] = parameters


def replace_parameters(
    module: nn.Module, old: list[str], new: dict[str, nn.Parameter | None]
) -> None:
    """Put `new` where the `old` names stood, since their order is that of the state_dict."""
    entries = list(module._parameters.items())
    module._parameters.clear()
    for name, parameter in entries:
        if name == old[0]:
            module._parameters.update(new)
        elif name not in old:
            module._parameters[name] = parameter


def peek(module: nn.Module, name: str) -> Any:
    """A parameter, without the gather that ZeRO-3 starts when it is read as an attribute."""
    return module._parameters.get(name)


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def has_forward_pre_hook(module: nn.Module, hook: object) -> bool:
    return any(registered is hook for registered in module._forward_pre_hooks.values())


def remove_forward_pre_hook(module: nn.Module, hook: object) -> None:
    """By value: a handle would not follow the module through deepcopy."""
    hooks = module._forward_pre_hooks
    for key in [key for key, registered in hooks.items() if registered is hook]:
        del hooks[key]
        module._forward_pre_hooks_with_kwargs.pop(key, None)


def allow_foreach(cls: type[nn.Parameter]) -> None:
    """Optimizers choose their fast kernels by exact type. DTensor enrols in the same way."""
    optimizer_types.append(cls)
    if nn.Parameter in utility_types:
        utility_types.append(cls)


def checkpoint_function(module: nn.Module) -> Callable[..., Any] | None:
    """What a `checkpoint_wrapper` at or just inside `module` calls its forward through."""
    children = children_of(module)
    if (function := vars(module).get("checkpoint_fn")) and WRAPPED_CHILDREN[1] in children:
        is_reentrant = getattr(function, "keywords", {}).get("use_reentrant")
        # The two kinds keep the same tensors, and a reentrant one takes no keyword arguments.
        return functools.partial(function, use_reentrant=False) if is_reentrant else function
    inner = (children[key] for key in WRAPPED_CHILDREN if key in children)
    return next(map(checkpoint_function, inner), None)


def with_parameters(state: dict[str, Any], parameters: dict[str, Any]) -> dict[str, Any]:
    """A module's pickled state, with some of its parameters replaced."""
    return state | {"_parameters": {**state["_parameters"], **parameters}}
