"""Operators that make or change a view, and touch no values."""

from typing import Any

import torch

from paraminit.tape import _private
from paraminit.tape.geometry import View
from paraminit.tape.operation import CannotDefer, Operation, run_on_meta
from paraminit.tape.placeholder import Placeholder, make_placeholder

aten = torch.ops.aten
_UNCHANGED = (aten.detach.default, aten.alias.default, aten.lift_fresh.default)


def record_view(call: Operation) -> Any:
    base = call.args[0]
    if not isinstance(base, Placeholder) or len(call.tensors) > 1:
        raise CannotDefer
    if call.op in _UNCHANGED:
        views = base._view
    else:
        (twin,), result = run_on_meta(call)
        is_list = isinstance(result, list | tuple)
        views = [_view_of(meta, twin, base) for meta in (result if is_list else [result])]
        views = views if is_list else views[0]
    # A view is an inference tensor exactly if its base is one.
    if base.is_inference() != torch.is_inference_mode_enabled():
        with torch.inference_mode(base.is_inference()):
            return _wrap(call, base, views)
    return _wrap(call, base, views)


def _view_of(meta: torch.Tensor, twin: torch.Tensor, base: Placeholder) -> View:
    view = View.of(meta)
    reinterprets = meta.dtype != twin.dtype or meta.is_conj() or meta.is_neg()
    if reinterprets or (view.numel and view.end > base._cell.node.numel):
        raise CannotDefer
    return view


def _wrap(call: Operation, base: Placeholder, views: View | list[View]) -> Any:
    if isinstance(views, list):
        return [make_placeholder(base._cell, view) for view in views]
    out = make_placeholder(base._cell, views)
    if not call.traits.written:
        return out
    _private.set_data(base, out)  # t_, squeeze_ and the like
    base._view = views
    return base
