"""Attributes of classes and modules that are replaced for a block, and then put back exactly."""

import threading
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, NamedTuple

_ABSENT = object()


class Patch(NamedTuple):
    owner: type | ModuleType
    name: str
    value: Any


# Patches that have ended while another one lay on top, each with the value that it replaced.
_covered: dict[int, tuple[Patch, Any]] = {}


class SharedPatches:
    """A context manager that threads may enter and nest freely: the last one out restores.

    Two of them may patch one attribute, and end in either order.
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
                _covered.update({id(each): each for each in self._undo})
                self._undo.clear()
                _undo_those_on_top()

    def extend(self, patches: Iterable[Patch]) -> None:
        """Add patches for as long as the block lasts. Outside it, do nothing."""
        with self._lock:
            for patch in patches if self._users else ():
                self._undo.append((patch, vars(patch.owner).get(patch.name, _ABSENT)))
                _plain(patch.owner).__setattr__(*patch)


def _undo_those_on_top() -> None:
    """A patch that someone has replaced since waits until they have put it back."""
    is_done = False
    while not is_done:
        is_done = True
        for key, ((owner, name, value), original) in reversed(_covered.copy().items()):
            # Another thread, or a finalizer, may be here too. The one that pops it undoes it.
            if vars(owner).get(name) is value and _covered.pop(key, None) is not None:
                is_done = False
                if original is _ABSENT:
                    _plain(owner).__delattr__(owner, name)
                else:
                    _plain(owner).__setattr__(owner, name, original)


def _plain(owner: type | ModuleType) -> Any:
    """The base class that assigns past metaclasses which forbid or watch assignment."""
    return type if isinstance(owner, type) else ModuleType
