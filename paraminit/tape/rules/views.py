"""Rules for operators that make or change a view, and touch no values."""

from typing import Any

import torch

from paraminit._compat import torch_ops, torch_tensor
from paraminit.base.views import View, cached
from paraminit.tape.rules.operation import CannotDefer, Operation
from paraminit.tape.tensor.cell import Cell
from paraminit.tape.tensor.placeholder import Placeholder, make_placeholder

aten = torch.ops.aten
_UNCHANGED = {aten.detach.default, aten.alias.default, aten.lift_fresh.default}


def record_view(call: Operation) -> Any:
    """Return the views that the call makes, or change the base's view if the call is in place."""
    base = call.args[0]
    if not isinstance(base, Placeholder) or len(call.tensors) > 1:
        raise CannotDefer
    out = view_by(call.op, base, call.args[1:], call.kwargs)
    if not call.traits.written:
        return out
    torch_tensor.set_data(base, out)  # t_, squeeze_ and the like
    base._view = out._view
    return base


def view_by(
    op: torch_ops.Op, base: Placeholder, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Return the placeholder, or the list of placeholders, that the view operator `op` makes."""
    cell = base._cell
    if op in _UNCHANGED:
        views: View | list[View] = base._view
    else:
        args = tuple(tuple(arg) if isinstance(arg, list) else arg for arg in args)
        views = _views(op, base._view, cell.node.numel, cell.dtype, *args, **kwargs)
    # A view is an inference tensor exactly if its base is one.
    if base.is_inference() != torch.is_inference_mode_enabled():
        with torch.inference_mode(base.is_inference()):
            return _wrap(cell, views)
    return _wrap(cell, views)


@cached
def _views(
    op: torch_ops.Op, view: View, numel: int, dtype: torch.dtype, /, *args: Any, **kwargs: Any
) -> View | list[View]:
    """Run `op` on a meta tensor, and return the views that it makes."""
    try:
        twin = torch.empty(numel, dtype=dtype, device="meta").as_strided(*view)
        result = op(twin, *args, **kwargs)
    except Exception:
        raise CannotDefer from None
    if isinstance(result, list | tuple):
        return [_view_of(meta, numel, dtype) for meta in result]
    return _view_of(result, numel, dtype)


def _view_of(meta: torch.Tensor, numel: int, dtype: torch.dtype) -> View:
    view = View.of(meta)
    reinterprets = meta.dtype != dtype or meta.is_conj() or meta.is_neg()
    if reinterprets or (view.numel and view.end > numel):
        raise CannotDefer
    return view


def _wrap(cell: Cell, views: View | list[View]) -> Any:
    if isinstance(views, list):
        return [make_placeholder(cell, view) for view in views]
    return make_placeholder(cell, views)
