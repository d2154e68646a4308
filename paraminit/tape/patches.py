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


class SharedPatches:
    """A context manager that threads may enter and nest freely: the last one out restores."""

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
            while self._undo and not self._users:
                (owner, name, value), original = self._undo.pop()
                if vars(owner).get(name) is not value:
                    continue  # someone has replaced ours since, and theirs should stay
                if original is _ABSENT:
                    _plain(owner).__delattr__(owner, name)
                else:
                    _plain(owner).__setattr__(owner, name, original)

    def extend(self, patches: Iterable[Patch]) -> None:
        """Add patches for as long as the block lasts. Outside it, do nothing."""
        with self._lock:
            for patch in patches if self._users else ():
                self._undo.append((patch, vars(patch.owner).get(patch.name, _ABSENT)))
                _plain(patch.owner).__setattr__(*patch)


def _plain(owner: type | ModuleType) -> Any:
    """The base class that assigns past metaclasses which forbid or watch assignment."""
    return type if isinstance(owner, type) else ModuleType
