"""Run a callback when a module is imported, so that `enable()` need not import any library.

A script may set variables such as `HF_HOME` before its imports, and most scripts use few of the
libraries.
"""

import importlib.machinery
import sys
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any


class AfterImport:
    """A finder for `sys.meta_path` that calls `react(name)` after a module in `names` has run."""

    def __init__(self, names: Collection[str], react: Callable[[str], None]) -> None:
        self._names, self._react = names, react

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> Any:
        if name not in self._names:
            return None
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(
            filter(None, (finder.find_spec(name, path, target) for finder in finders)), None
        )
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, lambda: self._react(name))
        return spec


class _Loader:
    """An import loader that runs the stock loader, and then calls `then`."""

    def __init__(self, stock: Any, then: Callable[[], None]) -> None:
        self._stock, self._then = stock, then

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._stock
        self._stock.exec_module(module)
        self._then()


def exists(name: str) -> bool:
    """Return whether an imported package has this submodule, without importing anything."""
    top, *parts = name.split(".")
    folders = sys.modules[top].__path__
    for part in parts:
        # Pass only the last part of the name. With a full name, the finder would look the parent up
        # as an imported module.
        if (spec := importlib.machinery.PathFinder.find_spec(part, folders)) is None:
            return False
        folders = spec.submodule_search_locations or []
    return True
