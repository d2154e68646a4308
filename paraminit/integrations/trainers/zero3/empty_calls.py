"""Find out whether a script would have run on the empty parameters of `zero.Init`.

Under `zero.Init`, `weight.data.normal_()` succeeds, draws no random numbers and changes nothing,
whereas `weight.data.copy_(matrix)` raises. A script of the first kind must train as it does
plainly, so its write is dropped when the partition is made. A script of the second kind has no
plain result, and all its writes take effect.

To tell the two apart, each torch call on such a parameter, or on a tensor computed from it, is
first tried on stand-ins with the shapes that `zero.Init` would have given. A script that asks for a
shape gets the empty one, and so branches as it does plainly, until it is known to need whole
tensors.

A script may export values, as with `torch.save` or `numpy()`. It gets whole values here, and empty
tensors plainly. If it then writes whole values back into a parameter, the script may be of either
kind. Such a write raises, unless it changes nothing.
"""

import re
from collections.abc import Callable
from typing import Any

import torch

from paraminit import tape
from paraminit._compat import frames, torch_device, torch_ops
from paraminit.integrations.trainers.zero3 import queries
from paraminit.integrations.trainers.zero3.script_state import (
    Empty,
    Trial,
    is_unwatched,
    seems_empty,
    unwatched,
    watched,
)
from paraminit.ranks import devices
from paraminit.tape.lifecycle import is_in_lazy_model
from paraminit.tape.tensor.placeholder import TORCH_FUNCTION_HOOKS, is_query, read, tensors_in

_VIEW_PROPERTIES = ("data", "T", "mT", "real")
_FAILS = object()
_FACTORIES = ("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor")


def watch(parameter: torch.Tensor, trial: Trial, name: str) -> None:
    """Start trying the script's calls on `parameter` on an empty tensor first."""
    watched[parameter] = Empty((0,), trial, name)
    # Install the watcher only now, since it slows down every placeholder.
    if not TORCH_FUNCTION_HOOKS:
        TORCH_FUNCTION_HOOKS.append(_try_on_empty_tensors)
        queries.install()


def unwatch(parameter: torch.Tensor) -> None:
    watched.pop(parameter, None)


def _try_on_empty_tensors(func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Handle a torch call on watched tensors. Return NotImplemented for any other call."""
    if func is torch.numel and args and seems_empty(args[0], frames.calling_module(2)):
        return torch.Size(watched[args[0]].shape).numel()
    if not watched or is_unwatched() or _skips_trial(func):
        return NotImplemented
    tensors = tensors_in((*args, *kwargs.values()))
    trials = [watched[tensor].trial for tensor in tensors if tensor in watched]
    if not (trials := [trial for trial in trials if not trial.needs_whole]):
        return NotImplemented

    # Such an initializer checks the shape in Python, so trying its torch calls would not fail.
    if frames.is_initializing_a_matrix():
        for trial in trials:
            trial.fail()
        return NotImplemented

    if getattr(func, "__name__", "") in _FACTORIES and len(tensors) == 1:
        # These factories use only the tensor's dtype and device. The result is a real tensor, so
        # random values in it come from that device's generator.
        like = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
        return func(like, *args[1:], **kwargs)

    def call() -> Any:
        return tape.Placeholder.__torch_function__(func, types, args, kwargs)

    with unwatched():
        return _run_after_trial(func, args, kwargs, call, trials)


def _skips_trial(func: Any) -> bool:
    """Return whether `func` only reads metadata, or is a collective."""
    if getattr(func, "__name__", "") == "__get__":
        return getattr(func.__self__, "__name__", "") not in _VIEW_PROPERTIES
    is_collective = (getattr(func, "__module__", None) or "").startswith("torch.distributed")
    # A collective cannot be tried first, because not all ranks would make the extra call.
    return is_collective or is_query(func)


def _run_after_trial(
    func: Any, args: Any, kwargs: dict[str, Any], call: Callable[[], Any], trials: list[Trial]
) -> Any:
    """Try `func` on stand-ins with their plain shapes, and then return the script's result.

    `call` runs `func` on the lazy tensors, and `trials` are those of the watched tensors' models.
    If the try fails, the script needs whole tensors. If it succeeds, `call` leaves the generators
    unchanged, and a result whose shape differs from the plain one is watched too.
    """
    tensors = tensors_in((*args, *kwargs.values()))
    generators = _generators(tensors, kwargs)
    with torch_ops.plain_torch():
        stand_ins = {id(tensor): _stand_in(tensor) for tensor in tensors}
    if (plain := _try(stand_ins, func, args, kwargs)) is _FAILS:
        if any(trial.has_exported for trial in trials) and _works_if_all_are_empty(
            func, args, kwargs
        ):
            return _with_values_that_may_be_exported(func, tensors, call)
        # If the call raises on whole tensors too, the script may catch that. So the trials fail
        # only after the call has succeeded.
        result = call()
        for trial in trials:
            trial.fail()
        return result
    # The script may have passed an empty tensor or its shape, which no whole tensor fits.
    may_not_fit = trials[0].has_shown_empty or not all(tensor.numel() for tensor in tensors)
    if may_not_fit and not _fits_whole_shapes(func, args, kwargs):
        if returned := [t for t in tensors if stand_ins[id(t)] is plain]:
            return returned[0]
        device = kwargs.get("device") or tensors[0].device
        return torch_ops.tree_map_only(torch.Tensor, lambda t: t.to(device), plain)
    with trials[0].drawing_aside(generators):
        result = call()
    name = next(watched[t].name for t in tensors if t in watched)
    for lazy_output, plain_output in zip(tensors_in([result]), tensors_in([plain]), strict=False):
        if lazy_output.shape != plain_output.shape:
            watched[lazy_output] = Empty(tuple(plain_output.shape), trials[0], name)
    return result


def _try(stand_ins: dict[int, torch.Tensor], func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the result of `func` on the stand-ins, or `_FAILS` if it raises."""
    try:
        with torch_ops.plain_torch():
            return _call_on(stand_ins, func, args, kwargs)
    except (RuntimeError, IndexError, ValueError):
        return _FAILS


def _works_if_all_are_empty(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether the call succeeds with all its tensors empty, also the unwatched ones."""
    with torch_ops.plain_torch():
        tensors = tensors_in((*args, *kwargs.values()))
        empty = {}
        for tensor in tensors:
            shape = (0,) if tensor.dim() else ()
            empty[id(tensor)] = torch.empty(shape, dtype=tensor.dtype, device="cpu")
    return _try(empty, func, args, kwargs) is not _FAILS


def _with_values_that_may_be_exported(
    func: Any, tensors: list[Any], call: Callable[[], Any]
) -> Any:
    """Run a call whose whole arguments may be exported values, which are empty plainly.

    Such a call does not show that the script would have failed under `zero.Init`. So a write to a
    parameter raises, unless it is a `copy_` that changes nothing.
    """
    name, target = getattr(func, "__name__", ""), tensors[0]
    is_write = name == "__setitem__" or name.startswith("__i") or re.fullmatch(r"[a-z]\w*_", name)
    if not (is_write and is_in_lazy_model(target)):
        return call()
    if name == "copy_" and torch.equal(read(target), tensors[1].to("cpu", target.dtype)):
        return target
    raise RuntimeError(
        f"{frames.user_site()} writes to a ZeRO-3 parameter of shape {tuple(target.shape)} outside "
        "GatheredParameters, after the script has saved or exported the model's values. Without "
        "paraminit such a write either fails or is lost. Remove it, or make it under "
        "deepspeed.zero.GatheredParameters(parameter, modifier_rank=0)."
    )


def _fits_whole_shapes(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether the call accepts the whole shapes of its tensors.

    The call is tried on the meta device, since a call that fails on a placeholder fills it first.
    """
    with torch_ops.plain_torch(), torch.no_grad():
        tensors = tensors_in((*args, *kwargs.values()))
        twins = {id(t): torch.empty(t.shape, dtype=t.dtype, device="meta") for t in tensors}
        try:
            _call_on(twins, func, args, kwargs)
        except (RuntimeError, IndexError, ValueError, TypeError) as error:
            return isinstance(error, NotImplementedError) or "meta" in str(error).lower()
    return True


def _call_on(
    stand_ins: dict[int, torch.Tensor], func: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    """Call `func` with each tensor replaced by its stand-in, which is looked up by `id`."""
    options = {name: _with_stand_ins(value, stand_ins) for name, value in kwargs.items()}
    return func(*_with_stand_ins(args, stand_ins), **options)


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor with the plain shape of `tensor`, and at most one element's memory."""
    shape = watched[tensor].shape if tensor in watched else tensor.shape
    value = torch.ones((), dtype=tensor.dtype, device="cpu").expand(shape)
    value = value.clone() if value.numel() <= 1 else value.detach()
    if not tensor.requires_grad:
        return value
    return value.requires_grad_() if tensor.is_leaf else value.requires_grad_().clone()


def _with_stand_ins(value: Any, stand_ins: dict[int, torch.Tensor]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_with_stand_ins(item, stand_ins) for item in value)
    return stand_ins.get(id(value), value)


def _generators(tensors: list[torch.Tensor], kwargs: dict[str, Any]) -> list[torch.Generator]:
    """Return the generators that a call with these arguments may draw from."""
    generators = [torch.default_generator, *filter(None, [kwargs.get("generator")])]
    if (kind := devices.accelerator()) and not all(tensor.is_cpu for tensor in tensors):
        generators += torch_device.generators(kind)
    return generators
