"""What is known of a ZeRO-3 script so far, and which of its tensors are empty under `zero.Init`."""

import collections
import contextlib
import dataclasses
import threading
from collections.abc import Iterable, Iterator

import torch
from torch.utils.weak import WeakIdKeyDictionary

from paraminit import tape
from paraminit._compat import frames
from paraminit.integrations.trainers.zero3.empty_shape import ShapeChoice
from paraminit.integrations.trainers.zero3.lent_memory import Loan


class Trial:
    """What is known so far about how a script treats one adopted model.

    Attributes:
        needs_whole: Whether the script has done something that fails under `zero.Init`.
        has_shown_empty: Whether the script has been told the size of an empty tensor.
        has_exported: Whether whole values have left torch, as for a file or for NumPy.
        loans: The copies whose memory the script has been given, by the parameter's name.
    """

    def __init__(self) -> None:
        self.needs_whole = self.has_shown_empty = self.has_exported = False
        self.loans: dict[str, list[Loan]] = collections.defaultdict(list)
        # For each generator: the state that the script sees, and the state that it would have if
        # the draws in `drawing_aside` had counted.
        self._ahead: dict[torch.Generator, tuple[torch.Tensor, torch.Tensor]] = {}

    def fail(self) -> None:
        """Record that the script fails under `zero.Init`. It now runs as on a whole model."""
        self.needs_whole = True
        self._catch_up()

    @contextlib.contextmanager
    def drawing_aside(self, generators: Iterable[torch.Generator]) -> Iterator[None]:
        """Restore `generators` after the `with` block, since a draw on an empty tensor uses none.

        The next such block continues where this one stopped, so two blocks draw different numbers.
        """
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
        """Advance generators past the draws made aside, unless the script has used them since."""
        chosen = list(self._ahead if generators is None else generators)
        for generator in chosen:
            if generator in self._ahead:
                left, reached = self._ahead.pop(generator)
                if torch.equal(generator.get_state(), left):
                    generator.set_state(reached)


@dataclasses.dataclass
class Empty:
    """The record of a watched tensor. `shape` is the shape that it has under `zero.Init`."""

    shape: tuple[int, ...]
    trial: Trial
    name: str
    """The name of the parameter that this tensor is, or is computed from."""
    choices: dict[str | None, ShapeChoice] = dataclasses.field(default_factory=dict)
    """The choice of shape for each Python module that has asked, by the module's name."""
    addressed: list[torch.Tensor] = dataclasses.field(default_factory=list)
    """The copies whose addresses the script has been given."""

    def choice_for(self, caller: str | None) -> ShapeChoice:
        trial = self.trial
        new = ShapeChoice(torch.Size(self.shape), lambda: trial.needs_whole, trial.fail)
        return self.choices.setdefault(caller, new)

    def lend(self, values: torch.Tensor) -> torch.Tensor:
        """Return `values` in memory that is later checked for writes by the script."""
        self.trial.loans[self.name].append(loan := Loan())
        return loan.lend(values)

    def lend_for_address(self, values: torch.Tensor) -> torch.Tensor:
        """Lend `values` for `data_ptr()`, and keep the copy alive while the tensor is watched.

        An address alone does not keep its memory alive.
        """
        if not (self.addressed and torch.equal(self.addressed[-1], values)):
            self.addressed.append(self.lend(values))
        return self.addressed[-1]


# The `Empty` record of each watched tensor.
watched = WeakIdKeyDictionary()
_this_thread = threading.local()


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Turn watching off for this thread in the `with` block, so that calls see whole shapes."""
    outer, _this_thread.is_unwatched = is_unwatched(), True
    try:
        yield
    finally:
        _this_thread.is_unwatched = outer


def is_unwatched() -> bool:
    return getattr(_this_thread, "is_unwatched", False)


def is_watched(tensor: torch.Tensor, caller: str | None) -> bool:
    """Return whether `tensor` must act as under `zero.Init` for the Python module `caller`."""
    # DeepSpeed looks at a parameter that has no partition yet only in order to make one.
    if frames.is_plumbing_module(caller) or str(caller).startswith("deepspeed.runtime."):
        return False
    if is_unwatched():
        return False
    return tensor in watched and tape.is_pending(tensor) and not watched[tensor].trial.needs_whole


def seems_empty(tensor: torch.Tensor, caller: str | None) -> bool:
    """Return whether the Python module `caller` is told the empty shape of `tensor`.

    safetensors is told the whole shape, since it is given the whole values to write.
    """
    return is_watched(tensor, caller) and caller != "safetensors.torch"
