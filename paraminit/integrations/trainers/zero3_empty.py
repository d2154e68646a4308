"""Find out whether a script would have run on the empty parameters of `zero.Init`.

There, `weight.data.normal_()` succeeds, draws no random numbers and changes nothing, whereas
`weight.data.copy_(matrix)` raises. The first script must train as it does plainly, so its write is
dropped when the partition is made. The second has no plain result, and gets all its writes.

To tell them apart, each torch call on such a parameter, or on a tensor computed from it, is first
tried on tensors of the shapes that `zero.Init` would have given. A script that asks for such a
shape gets it, and so branches as it does plainly, until it is known to need whole tensors.

Only a lazy tensor can be watched in this way. So code that asks for a parameter's memory, such as
`numpy()`, gets that of a copy, and the parameter stays lazy.
"""

import contextlib
import dataclasses
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from paraminit import tape
from paraminit._compat import frames, hf, torch_device, torch_ops
from paraminit.integrations.trainers.wrappers import State
from paraminit.integrations.trainers.zero3_shape import EmptyShape, ShapeChoice
from paraminit.ranks import devices
from paraminit.tape.lifecycle import is_held
from paraminit.tape.placeholder import WATCHERS, is_query, read, tensors_in

_VIEW_PROPERTIES = ("data", "T", "mT", "real")
_SIZES = ("shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "nbytes", "__len__")
_STORAGES = ("untyped_storage", "storage")
_MEMORY = ("numpy", "__array__", "__dlpack__", "data_ptr")
_FACTORIES = ("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor")


class Trial:
    """What is known of how a script treats one model.

    Attributes:
        needs_whole: Whether the script has done something that fails under `zero.Init`.
        has_shown_empty: Whether the script has been told the size of an empty tensor.
    """

    def __init__(self) -> None:
        self.needs_whole = self.has_shown_empty = False
        # For each generator: its state, and where the draws on empty tensors would have left it.
        self._ahead: dict[torch.Generator, tuple[torch.Tensor, torch.Tensor]] = {}

    def watch(self, parameter: torch.Tensor) -> None:
        _empty[parameter] = _Empty((0,), self)
        if not WATCHERS:  # no earlier, since it slows down every placeholder
            WATCHERS.append(_try_on_empty_tensors)
            for name in _SIZES:
                setattr(tape.Placeholder, name, _Size(name))
            for name in (*_STORAGES, *_MEMORY):
                setattr(tape.Placeholder, name, _Memory(name))

    def fail(self) -> None:
        """From here on, the script runs as it would on a whole model."""
        self.needs_whole = True
        self._catch_up()

    @contextlib.contextmanager
    def drawing_aside(self, generators: Iterable[torch.Generator]) -> Iterator[None]:
        """The script's generators stay as they are, and yet two such blocks draw other numbers."""
        before = {generator: generator.get_state() for generator in generators}
        self._catch_up(before)
        try:
            yield
        finally:
            for generator, state in before.items():
                if not torch.equal(reached := generator.get_state(), state):
                    self._ahead[generator] = state, reached
                    generator.set_state(state)

    def _catch_up(self, generators: Iterable[torch.Generator] | None = None) -> None:
        for generator in list(self._ahead if generators is None else generators):
            if generator in self._ahead:
                left, reached = self._ahead.pop(generator)
                if torch.equal(generator.get_state(), left):
                    generator.set_state(reached)


@dataclasses.dataclass
class _Empty:
    """What is known of a tensor that has another shape under `zero.Init`."""

    shape: tuple[int, ...]
    trial: Trial
    choices: dict[str | None, ShapeChoice] = dataclasses.field(default_factory=dict)
    """By the Python module that asks."""
    lent: torch.Tensor | None = None
    """The copy whose address the script has been given."""

    def choice_for(self, caller: str | None) -> ShapeChoice:
        trial = self.trial
        new = ShapeChoice(torch.Size(self.shape), lambda: trial.needs_whole, trial.fail)
        return self.choices.setdefault(caller, new)

    def lend(self, values: torch.Tensor) -> torch.Tensor:
        """`values`, in memory that keeps its address for as long as the tensor is watched."""
        self.lent = values if self.lent is None else self.lent.copy_(values)
        return self.lent


_empty = WeakIdKeyDictionary()
_this_thread = threading.local()


def unwatch(parameter: torch.Tensor) -> None:
    _empty.pop(parameter, None)


class _Size:
    """An attribute of placeholders that tells a size. torch and paraminit get the true one."""

    def __init__(self, name: str) -> None:
        self._name, self._true = name, inspect.getattr_static(tape.Placeholder, name)

    def __get__(self, tensor: torch.Tensor | None, owner: type) -> Any:
        true = self._true.__get__(tensor, owner)
        if tensor is None or not _seems_empty(tensor, caller := frames.calling_module(1)):
            return true
        empty, whole = _empty[tensor], tensor.shape
        empty.trial.has_shown_empty = True
        shape = EmptyShape(empty.choice_for(caller), whole)
        if self._name == "shape":
            return shape
        if self._name == "size":
            return lambda dim=None: shape if dim is None else shape[dim]
        if self._name == "__len__":
            return lambda: shape[0]
        with torch_ops.plain_torch():
            return getattr(torch.empty(empty.shape, dtype=tensor.dtype, device="meta"), self._name)


class _Memory:
    """A method of placeholders that would fill one. It leaves a watched parameter lazy."""

    def __init__(self, name: str) -> None:
        self._name, self._true = name, inspect.getattr_static(tape.Placeholder, name)

    def __get__(self, tensor: tape.Placeholder | None, owner: type) -> Any:
        true, caller = self._true.__get__(tensor, owner), frames.calling_module(1)
        if tensor is None or not (_is_watched(tensor, caller) and is_held(tensor)):
            return true
        if self._name == "data_ptr" and hf.only_compares_addresses(caller):
            return true
        if self._name in _STORAGES:  # libraries ask in order to find ties, and plainly find none
            return getattr(torch.empty(0, dtype=tensor.dtype, device=tensor.device), self._name)

        def of_a_copy(*args: Any, **kwargs: Any) -> Any:
            copy = read(tensor)
            if self._name == "data_ptr":  # an address does not keep its memory alive
                copy = _empty[tensor].lend(copy)
            return getattr(copy, self._name)(*args, **kwargs)

        return of_a_copy


def _is_watched(tensor: torch.Tensor, caller: str | None) -> bool:
    # DeepSpeed looks at a parameter that has no partition yet only in order to make one.
    if frames.is_plumbing_module(caller) or str(caller).startswith("deepspeed.runtime."):
        return False
    if not State.is_enabled or getattr(_this_thread, "is_trying", False):
        return False
    return tensor in _empty and tape.is_pending(tensor) and not _empty[tensor].trial.needs_whole


def _seems_empty(tensor: torch.Tensor, caller: str | None) -> bool:
    """safetensors is told the whole shape, since it is given the whole values to write."""
    return _is_watched(tensor, caller) and caller != "safetensors.torch"


def _try_on_empty_tensors(func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Returns NotImplemented for a call that is of no interest."""
    if func is torch.numel and args and _seems_empty(args[0], frames.calling_module(2)):
        return torch.Size(_empty[args[0]].shape).numel()
    if not _empty or getattr(_this_thread, "is_trying", False) or _only_asks(func):
        return NotImplemented
    tensors = tensors_in((*args, *kwargs.values()))
    trials = [_empty[each].trial for each in tensors if each in _empty]
    if not (trials := [trial for trial in trials if not trial.needs_whole]):
        return NotImplemented

    if frames.is_initializing_a_matrix():  # its check of the shape is no torch call
        for trial in trials:
            trial.fail()
        return NotImplemented

    if getattr(func, "__name__", "") in _FACTORIES and len(tensors) == 1:
        # They use only its dtype and device. A real result draws from that device's generator.
        like = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
        return func(like, *args[1:], **kwargs)

    def call() -> Any:
        return tape.Placeholder.__torch_function__(func, types, args, kwargs)

    _this_thread.is_trying = True
    try:
        return _compare(func, args, kwargs, call, trials)
    finally:
        _this_thread.is_trying = False


def _only_asks(func: Any) -> bool:
    if getattr(func, "__name__", "") == "__get__":
        return getattr(func.__self__, "__name__", "") not in _VIEW_PROPERTIES
    is_collective = (getattr(func, "__module__", None) or "").startswith("torch.distributed")
    return is_collective or is_query(func)  # a second collective would not be met by all ranks


def _compare(
    func: Any, args: Any, kwargs: dict[str, Any], call: Callable[[], Any], trials: list[Trial]
) -> Any:
    tensors = tensors_in((*args, *kwargs.values()))
    generators = _generators(tensors, kwargs)
    try:
        with torch_ops.plain_torch():
            stand_ins = {id(tensor): _stand_in(tensor) for tensor in tensors}
            plain = _call_on(stand_ins, func, args, kwargs)
    except (RuntimeError, IndexError, ValueError):
        result = call()  # if it raises on whole tensors too, a script may be catching that
        for trial in trials:
            trial.fail()
        return result
    # The script may have passed an empty tensor or its shape, which no whole tensor fits.
    may_not_fit = trials[0].has_shown_empty or not all(tensor.numel() for tensor in tensors)
    if may_not_fit and not _fits_whole_shapes(func, args, kwargs):
        if given := [each for each in tensors if stand_ins[id(each)] is plain]:
            return given[0]
        device = kwargs.get("device") or tensors[0].device
        return torch_ops.tree_map_only(torch.Tensor, lambda each: each.to(device), plain)
    with trials[0].drawing_aside(generators):
        result = call()
    for ours, theirs in zip(tensors_in([result]), tensors_in([plain]), strict=False):
        if ours.shape != theirs.shape:
            _empty[ours] = _Empty(tuple(theirs.shape), trials[0])
    return result


def _fits_whole_shapes(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Tried on the meta device, since a call that fails on a placeholder fills it first."""
    with torch_ops.plain_torch(), torch.no_grad():
        tensors = tensors_in((*args, *kwargs.values()))
        twins = {id(t): torch.empty(t.shape, dtype=t.dtype, device="meta") for t in tensors}
        try:
            _call_on(twins, func, args, kwargs)
        except (RuntimeError, IndexError, ValueError, TypeError) as error:
            return isinstance(error, NotImplementedError) or "meta" in str(error).lower()
    return True


def _call_on(others: dict[int, torch.Tensor], func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    options = {name: _replaced(value, others) for name, value in kwargs.items()}
    return func(*_replaced(args, others), **options)


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """It has the shape that `tensor` has plainly, and at most one element's memory."""
    shape = _empty[tensor].shape if tensor in _empty else tensor.shape
    value = torch.ones((), dtype=tensor.dtype, device="cpu").expand(shape)
    value = value.clone() if value.numel() <= 1 else value.detach()
    if not tensor.requires_grad:
        return value
    return value.requires_grad_() if tensor.is_leaf else value.requires_grad_().clone()


def _replaced(value: Any, stand_ins: dict[int, torch.Tensor]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_replaced(each, stand_ins) for each in value)
    return stand_ins.get(id(value), value)


def _generators(tensors: list[torch.Tensor], kwargs: dict[str, Any]) -> list[torch.Generator]:
    found = [torch.default_generator, *filter(None, [kwargs.get("generator")])]
    if (kind := devices.accelerator()) and not all(tensor.is_cpu for tensor in tensors):
        found += torch_device.generators(kind)
    return found
