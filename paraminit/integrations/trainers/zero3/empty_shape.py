"""The shape that a script is told for a parameter that `zero.Init` would have left empty.

The shape is `(0,)`, so that the script branches as it does plainly. A script that asks for a second
dimension would fail under `zero.Init`. Such a script has no plain result to keep to, and gets the
whole shape.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from paraminit._compat import frames


class ShapeChoice:
    """Chooses between a tensor's empty and whole shape, for the questions of one Python module."""

    def __init__(
        self, empty: torch.Size, needs_whole: Callable[[], bool], use_whole: Callable[[], None]
    ) -> None:
        self._empty, self._needs_whole, self._use_whole = empty, needs_whole, use_whole
        self._has_told_a_length = False

    def current(self, whole: torch.Size) -> torch.Size:
        return whole if self._needs_whole() else self._empty

    def length(self, whole: torch.Size, dim: int) -> int:
        """Return `shape[dim]`. Switch to the whole shape if only that shape has this dimension."""
        if not self._needs_whole():
            if -len(self._empty) <= dim < len(self._empty):
                self._has_told_a_length = True
            elif -len(whole) <= dim < len(whole):
                self._switch_to(whole)
        return self.current(whole)[dim]

    def unpacked(self, whole: torch.Size, count: int | None) -> torch.Size:
        """Return the shape to unpack into `count` names, such as 2 for `rows, columns = shape`."""
        if not self._needs_whole() and count == len(whole) != len(self._empty):
            self._switch_to(whole)
        return self.current(whole)

    def _switch_to(self, whole: torch.Size) -> None:
        # `rows, columns = w.size(0), w.size(1)` must not give (0, 64).
        if self._has_told_a_length:
            raise IndexError(
                f"Under ZeRO-3 this parameter of shape {tuple(whole)} is empty, and the script has "
                "already been told that its length is 0. Read its sizes from `ds_shape`."
            )
        self._use_whole()


class EmptyShape(tuple[int, ...]):
    """A shape that follows a `ShapeChoice`. It imitates `torch.Size`, which is a final class."""

    _choice: ShapeChoice
    _whole: torch.Size

    def __new__(cls, choice: ShapeChoice, whole: torch.Size) -> "EmptyShape":
        shape = super().__new__(cls, choice.current(whole))
        shape._choice, shape._whole = choice, whole
        return shape

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance`
        return torch.Size

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int):
            return self._choice.length(self._whole, index)
        return self._size()[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self._choice.unpacked(self._whole, frames.count_being_unpacked()))

    def __len__(self) -> int:
        return len(self._size())

    def __add__(self, other: Any) -> Any:
        return self._size() + other

    def __repr__(self) -> str:
        return repr(self._size())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return torch.Size, (tuple(self._size()),)

    def numel(self) -> int:
        return self._size().numel()

    def _size(self) -> torch.Size:
        return self._choice.current(self._whole)
