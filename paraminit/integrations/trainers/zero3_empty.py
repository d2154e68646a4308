"""Find out whether a script would have run on the empty parameters of `zero.Init`.

There, `weight.data.normal_()` succeeds, draws no random numbers and changes nothing, whereas
`weight.data.copy_(matrix)` raises. The first script must train as it does plainly, so its write is
dropped when the partition is made. The second has no plain result, and gets all its writes.

To tell them apart, each torch call on such a parameter, or on a tensor computed from it, is first
tried on tensors of the shapes that `zero.Init` would have given.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from paraminit import tape
from paraminit._compat import frames, torch_device, torch_ops
from paraminit.ranks import devices
from paraminit.tape.placeholder import WATCHERS, is_query, tensors_in

_VIEW_PROPERTIES = ("data", "T", "mT", "real")


class Trial:
    """What is known of how a script treats one model.

    Attributes:
        needs_whole: Whether the script has done something that fails under `zero.Init`.
    """

    def __init__(self) -> None:
        self.needs_whole = False
        # For each generator: its state, and where the draws on empty tensors would have left it.
        self._ahead: dict[torch.Generator, tuple[torch.Tensor, torch.Tensor]] = {}

    def watch(self, parameter: torch.Tensor) -> None:
        _empty[parameter] = _Empty((0,), self)
        WATCHERS[:] = [_try_on_empty_tensors]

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


class _Empty(NamedTuple):
    shape: tuple[int, ...]
    trial: Trial


_empty = WeakIdKeyDictionary()
_this_thread = threading.local()


def unwatch(parameter: torch.Tensor) -> None:
    _empty.pop(parameter, None)


def _try_on_empty_tensors(func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Returns NotImplemented for a call that is of no interest."""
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
            options = {name: _replaced(value, stand_ins) for name, value in kwargs.items()}
            plain = func(*_replaced(args, stand_ins), **options)
    except (RuntimeError, IndexError, ValueError):
        result = call()  # if it raises on whole tensors too, a script may be catching that
        for trial in trials:
            trial.fail()
        return result
    try:
        with trials[0].drawing_aside(generators):
            result = call()
    except RuntimeError:
        if all(tensor.numel() for tensor in tensors):
            raise
        # A whole parameter has met one that is partitioned already. Plainly both are empty.
        return next((each for each in tensors if stand_ins[id(each)] is plain), plain)
    for ours, theirs in zip(tensors_in([result]), tensors_in([plain]), strict=False):
        if ours.shape != theirs.shape:
            _empty[ours] = _Empty(tuple(theirs.shape), trials[0])
    return result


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
