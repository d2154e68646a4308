"""Fast accessors for a placeholder's shape, dtype and device."""

from typing import Any

import torch

from paraminit._compat import torch_ops
from paraminit.base.views import View
from paraminit.tape.tensor.cell import Cell


class Metadata(torch.Tensor):
    """A base class of `Placeholder`, whose accessors skip the cost of `__torch_function__`.

    Sharding calls them very often. They take no lock, so another thread may just have turned the
    tensor into an ordinary tensor. `_cell` and `_view` are then missing, and torch is asked
    instead.
    """

    _cell: Cell
    _view: View

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        try:
            return torch.Size(self._view.shape)
        except AttributeError:
            return _ask_torch(self, "shape")

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        try:
            return self._cell.dtype
        except AttributeError:
            return _ask_torch(self, "dtype")

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        try:
            return self._cell.device
        except AttributeError:
            return _ask_torch(self, "device")

    def dim(self) -> int:
        try:
            return len(self._view.shape)
        except AttributeError:
            return _ask_torch(self, "ndim")

    ndim = property(dim)  # type: ignore[assignment]

    def numel(self) -> int:
        return self.shape.numel()

    def is_contiguous(self, **options: Any) -> bool:  # type: ignore[override]
        view = None if options else getattr(self, "_view", None)
        return bool(view and view.is_contiguous) or torch.Tensor.is_contiguous(self, **options)

    def size(self, dim: Any = None) -> Any:
        shape = self.shape
        if dim is None:
            return shape
        is_plain = type(dim) is int and 0 <= dim < len(shape)
        return shape[dim] if is_plain else torch.Tensor.size(self, dim)


def _ask_torch(tensor: torch.Tensor, name: str) -> Any:
    with torch_ops.no_torch_function():
        return getattr(torch.Tensor, name).__get__(tensor)
