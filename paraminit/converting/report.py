"""The report that a conversion gives its user."""

from collections.abc import Iterable

from paraminit.managed.laziness import some_of

_NAMES_SHOWN = 12


def listed(names: Iterable[str]) -> str:
    """Return the first few names as text, with their total if some are left out."""
    names = list(names)
    total = f" ({len(names)} in all)" if len(names) > _NAMES_SHOWN else ""
    return some_of(names, _NAMES_SHOWN) + total


class ConversionReport:
    """One line for each group of tensors or files that did not simply pass through."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def add(self, what: str, names: Iterable[str]) -> None:
        """Add the line "`what`: `names`", unless there are no names."""
        if names := list(names):
            self.lines.append(f"{what}: {listed(names)}")

    def __str__(self) -> str:
        return "\n".join(self.lines)
