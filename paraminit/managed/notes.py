"""What loading has to remember about a lazy module, until the module is materialized."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from paraminit import tape
from paraminit._compat.torch_module import buffers_of, children_of, parameter_items
from paraminit.base.source import Source
from paraminit.tape import provenance
from paraminit.weights.identity import Identity

_NOTES = "_paraminit_notes"
# Wrapping a model thousands of times over must not take quadratic time.
_MAX_DEPTH = 32
Values = dict[str, tape.Recording | None]


class Loaded(NamedTuple):
    """Where a tensor got its values. `key` is the last part of its name in the state_dict."""

    key: str
    label: str
    identity: Identity | None
    stored: tuple[Source, ...]


class Notes:
    """Tensors are known by their keys in the module, since sharding replaces the objects."""

    def __init__(self) -> None:
        # When its constructor returned, by the tape's clock.
        self.built_at: int | None = None
        # Its own tensors' values, each time that a constructor around it left them changed.
        self.values: dict[int, Values] = {}
        self.loaded: dict[str, Loaded] = {}
        # For the report, if a checkpoint was loaded into this module as a whole.
        self.unused: tuple[str, ...] = ()
        self.remarks: tuple[str, ...] = ()

    def values_at(self, time: float) -> Values:
        """None stands for a tensor that was not lazy."""
        return next((values for at, values in reversed(self.values.items()) if at <= time), {})

    def __deepcopy__(self, memo: dict[int, Any]) -> "Notes":
        """A copy of a module counts as built now, so that it is seen to come from the original."""
        twin = copy.copy(self)
        twin.built_at = provenance.now()
        twin.values = {twin.built_at: self.values_at(twin.built_at)}
        return twin

    def __copy__(self) -> "Notes":
        vars(twin := Notes()).update(vars(self), loaded=dict(self.loaded))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a pickled module has its values


def notes_of(module: nn.Module) -> Notes:
    """Empty ones, if it has none."""
    return vars(module).get(_NOTES) or Notes()


def _put_notes(module: nn.Module, notes: Notes) -> Notes:
    vars(module)[_NOTES] = notes
    return notes


def change_notes(module: nn.Module, undo: contextlib.ExitStack) -> Notes:
    """Notes that may be changed. `undo` puts back what the module had."""
    if _NOTES in vars(module):
        undo.callback(_put_notes, module, notes_of(module))
    else:
        undo.callback(drop_notes, module)
    return _put_notes(module, copy.copy(notes_of(module)))


def drop_notes(module: nn.Module) -> None:
    vars(module).pop(_NOTES, None)


def note_built(module: nn.Module) -> None:
    """Remember the values that a constructor has left in `module` and in all below it."""
    now = _put_notes(module, notes_of(module)).built_at = provenance.now()
    for inner in _below(module):
        # As a plain dict: ZeRO-3's gathers the parameter that is looked up in it.
        tensors: list[Any] = [*parameter_items(inner), *buffers_of(inner).items()]
        if values := {k: tape.recording(t) if tape.is_pending(t) else None for k, t in tensors}:
            notes = _put_notes(inner, notes_of(inner))
            if _refs(values) != _refs(notes.values_at(now)):
                notes.values[now] = values


def _below(module: nn.Module) -> Iterator[nn.Module]:
    level, seen = {id(module): module}, set[int]()
    for _ in range(_MAX_DEPTH):
        if not level:
            return
        yield from level.values()
        seen.update(level)
        children = (child for each in level.values() for child in children_of(each).values())
        level = {id(c): c for c in children if c is not None and id(c) not in seen}


def _refs(values: Values) -> dict[str, object]:
    return {key: value and value.ref for key, value in values.items()}
