"""Per-module notes that loading needs, kept until the module is materialized.

The notes say which values each enclosing constructor left in the module's tensors, and which
tensors have since been loaded from a checkpoint. loading/order.py compares the constructor's values
with the current values, to find edits that a later load would overwrite.
"""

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
# `note_built` looks only this deep, or thousands of nested wrappers would take quadratic time.
_MAX_DEPTH = 32
Values = dict[str, tape.Recording | None]


class Loaded(NamedTuple):
    """The checkpoint that a tensor was loaded from.

    `key` is the last part of the tensor's name in the state dict, and `label` names the checkpoint.
    `stored` are the sources of the saved values, and ranks compare their `identity`.
    """

    key: str
    label: str
    identity: Identity | None
    stored: tuple[Source, ...]


class Notes:
    """The notes on one module.

    They refer to tensors by their keys in the module, since sharding replaces the objects.
    """

    def __init__(self) -> None:
        # The time on the tape's clock at which the module's constructor returned.
        self.built_at: int | None = None
        # The recordings of the module's own tensors, by time. There is an entry for each enclosing
        # constructor that left them changed.
        self.values: dict[int, Values] = {}
        self.loaded: dict[str, Loaded] = {}
        # These two go into the report, if a checkpoint was loaded into this module as a whole.
        self.unused: tuple[str, ...] = ()
        self.remarks: tuple[str, ...] = ()

    def values_at(self, time: float) -> Values:
        """Return the recordings as of `time`, by key. None means that a tensor was not lazy."""
        return next((values for at, values in reversed(self.values.items()) if at <= time), {})

    def __deepcopy__(self, memo: dict[int, Any]) -> "Notes":
        """Count a copied module as built now, so that its values are traced to the original."""
        twin = copy.copy(self)
        twin.built_at = provenance.now()
        twin.values = {twin.built_at: self.values_at(twin.built_at)}
        return twin

    def __copy__(self) -> "Notes":
        twin = Notes()
        vars(twin).update(vars(self), loaded=dict(self.loaded))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a pickled module has its values


def notes_of(module: nn.Module) -> Notes:
    """Return the module's notes, or empty notes if it has none."""
    return vars(module).get(_NOTES) or Notes()


def _put_notes(module: nn.Module, notes: Notes) -> Notes:
    vars(module)[_NOTES] = notes
    return notes


def change_notes(module: nn.Module, undo: contextlib.ExitStack) -> Notes:
    """Replace the module's notes with a copy to change, and return it. `undo` rolls that back."""
    if _NOTES in vars(module):
        undo.callback(_put_notes, module, notes_of(module))
    else:
        undo.callback(drop_notes, module)
    return _put_notes(module, copy.copy(notes_of(module)))


def drop_notes(module: nn.Module) -> None:
    vars(module).pop(_NOTES, None)


def note_built(module: nn.Module) -> None:
    """Record the values that a constructor has left in `module` and its descendants."""
    now = provenance.now()
    _put_notes(module, notes_of(module)).built_at = now
    for inner in _below(module):
        # `parameter_items` bypasses ZeRO-3's parameter dict, which gathers on each lookup.
        tensors: list[Any] = [*parameter_items(inner), *buffers_of(inner).items()]
        if values := {k: tape.source_of(t) if tape.is_pending(t) else None for k, t in tensors}:
            notes = _put_notes(inner, notes_of(inner))
            if _refs(values) != _refs(notes.values_at(now)):
                notes.values[now] = values


def _below(module: nn.Module) -> Iterator[nn.Module]:
    """Yield `module` and its descendants once each, breadth first, down to `_MAX_DEPTH`."""
    level, seen = {id(module): module}, set[int]()
    for _ in range(_MAX_DEPTH):
        if not level:
            return
        yield from level.values()
        seen.update(level)
        children = (child for parent in level.values() for child in children_of(parent).values())
        level = {id(c): c for c in children if c is not None and id(c) not in seen}


def _refs(values: Values) -> dict[str, object]:
    """Return the recordings' references into the tape, by which they can be compared."""
    return {key: value and value.ref for key, value in values.items()}
