"""Take a snapshot of modules, so that a failed call can roll them back."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn


def snapshot(modules: Iterable[nn.Module]) -> Callable[[], None]:
    """Return a function that restores each module's class, attributes, children and hooks.

    The modules' tensors are not copied.
    """
    classes = [(module, type(module)) for module in modules]
    tables = [
        (table, dict(table))
        for module, _ in classes
        for table in (vars(module), *vars(module).values())
        if isinstance(table, dict)
    ]

    def restore() -> None:
        for module, cls in classes:
            if type(module) is not cls:
                module.__class__ = cls
        for table, contents in tables:
            restore_table(table, contents)

    return restore


def restore_table(table: dict[Any, Any], contents: dict[Any, Any]) -> None:
    """Restore a dict's `contents` in place and in order. An unchanged dict is not written to."""
    if list(table) != list(contents) or any(table[key] is not contents[key] for key in contents):
        table.clear()
        table.update(contents)
