"""Patches, active while recording, to the parts of torch that would notice placeholders.

`to_dlpack` and compiled functions access memory without calling an operator. torch's transformer
layers avoid their fused kernels when they see a tensor subclass.
"""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any, cast

import torch
from torch import nn

from paraminit._compat import frames, torch_ops, torch_trace
from paraminit.base.patches import Patch
from paraminit.tape.current import current_block
from paraminit.tape.tensor.placeholder import Placeholder, settle

_stock_to_dlpack = torch.to_dlpack
_stock_has_torch_function = torch.overrides.has_torch_function
# The names of modules that need no patch. Searching every module again would take milliseconds.
_without_to_dlpack: set[str] = set()


def patches(is_recording: Callable[[], bool]) -> Iterator[Patch]:
    """Yield the patches of `to_dlpack`, `has_torch_function` and the entry to compiled code."""
    # `to_dlpack` is a builtin that ignores subclasses. It is usually imported by name, so it is
    # patched in every module that has it.
    for name in sys.modules.copy().keys() - _without_to_dlpack:
        module = sys.modules.get(name)
        if _names_in(module).get("to_dlpack") is _stock_to_dlpack:
            yield Patch(cast(ModuleType, module), "to_dlpack", _to_dlpack)
        elif name != "__main__":  # a notebook may import it in a later cell
            _without_to_dlpack.add(name)

    torch_ops.script_as(_has_torch_function, "aten::has_torch_function")
    yield Patch(torch.overrides, "has_torch_function", _has_torch_function)

    owner, name, stock = torch_trace.asked_before_compiled_call()

    def before_compiled_call() -> Any:
        if (
            is_recording()
            and not current_block.in_compiled_call
            and (call := frames.compiled_call())
        ):
            _pause_recording(*call)
        return stock()

    yield Patch(owner, name, before_compiled_call)


def _names_in(module: object) -> dict[str, Any]:
    """Return a module's `__dict__`, without triggering the import of a lazily loaded module."""
    is_module = issubclass(type(module), ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}


def _to_dlpack(tensor: torch.Tensor, **options: Any) -> Any:
    return _stock_to_dlpack(settle(tensor, "to_dlpack()"), **options)


def _has_torch_function(arguments: Iterable[Any]) -> bool:
    return _stock_has_torch_function([a for a in arguments if not isinstance(a, Placeholder)])


def _pause_recording(inputs: Any, afterwards: list[Callable[[], Any]]) -> None:
    """Settle a compiled function's inputs, and pause the recording until it returns.

    Compiled code needs real memory, for its inputs and for the tensors that it makes. `afterwards`
    is the list of callbacks that dynamo runs after the function.
    """
    for tensor in _reachable_tensors(inputs):
        settle(tensor, "a compiled function")
    afterwards.append(lambda: setattr(current_block, "in_compiled_call", False))
    current_block.in_compiled_call = True


def run_on_real_tensors(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a higher-order operator, such as `torch.cond`, after settling the tensors it may use."""
    for tensor in _reachable_tensors((args, kwargs)):
        settle(tensor, op.name())
    return op(*args, **kwargs)


def _reachable_tensors(root: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors reachable through containers, modules, closures and named globals."""
    stack, seen = [root], {}
    while stack:
        if id(value := stack.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            stack += value
        elif isinstance(value, dict):
            stack += value.values()
        elif isinstance(value, nn.Module):
            stack += [vars(value), type(value).forward]
        elif inspect.ismethod(value):
            stack += [value.__self__, value.__func__]
        elif inspect.isfunction(value):
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # not assigned yet
                    stack.append(cell.cell_contents)
            if not frames.is_plumbing_module(value.__globals__.get("__name__")):
                stack += map(value.__globals__.get, value.__code__.co_names)
