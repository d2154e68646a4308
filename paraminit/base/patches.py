"""Replace attributes of classes and modules temporarily, and restore them exactly."""

import threading
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, NamedTuple

_ABSENT = object()


class Patch(NamedTuple):
    """An attribute to replace, and its new value."""

    owner: type | ModuleType
    name: str
    value: Any


# Patches that have ended but are not undone yet, because another patch has replaced the same
# attribute since. Each is paired with the value that it replaced.
_covered: dict[int, tuple[Patch, Any]] = {}


class SharedPatches:
    """A context manager that applies patches on the first entry, and undoes them on the last exit.

    Threads may enter and nest it freely. Two instances may patch one attribute, and end in either
    order.
    """

    def __init__(self, patches: Callable[[], Iterable[Patch]]) -> None:
        self._patches = patches
        self._lock = threading.RLock()
        self._users = 0
        self._undo: list[tuple[Patch, Any]] = []

    @property
    def is_applied(self) -> bool:
        return self._users > 0

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                try:
                    self.extend(self._patches())
                except BaseException:
                    self.__exit__()
                    raise

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                _covered.update({id(entry): entry for entry in self._undo})
                self._undo.clear()
                _undo_those_on_top()

    def extend(self, patches: Iterable[Patch]) -> None:
        """Apply more patches until the last exit. Do nothing if the context is not entered."""
        with self._lock:
            if not self._users:
                return
            for patch in patches:
                self._undo.append((patch, vars(patch.owner).get(patch.name, _ABSENT)))
                _plain(patch.owner).__setattr__(*patch)


def _undo_those_on_top() -> None:
    """Undo each ended patch whose value is still the attribute's. The rest stay in `_covered`."""
    is_done = False
    while not is_done:
        is_done = True
        for key, ((owner, name, value), original) in reversed(_covered.copy().items()):
            # Another thread or a finalizer may be here too. Whoever pops the entry undoes it.
            if vars(owner).get(name) is value and _covered.pop(key, None) is not None:
                is_done = False
                if original is _ABSENT:
                    _plain(owner).__delattr__(owner, name)
                else:
                    _plain(owner).__setattr__(owner, name, original)


def _plain(owner: type | ModuleType) -> Any:
    """Return the base class whose `__setattr__` bypasses metaclasses that forbid or watch it."""
    return type if isinstance(owner, type) else ModuleType
