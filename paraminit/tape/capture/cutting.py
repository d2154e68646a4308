"""A short way to the tape for the calls with which FSDP2 cuts out a shard.

They run without autograd, once for every parameter, and the way through torch's dispatcher and back
into Python would cost more than recording them.
"""

import contextlib
import functools
from typing import Any

import torch

from paraminit._compat import frames, torch_ops
from paraminit.tape.capture.dispatch import dispatch
from paraminit.tape.rules import view_by
from paraminit.tape.rules.operation import CannotDefer, traits
from paraminit.tape.tensor.cell import State, lock
from paraminit.tape.tensor.placeholder import Placeholder

aten = torch.ops.aten


def _add_method(op: torch_ops.Op) -> None:
    name, is_view = traits(op).name, traits(op).is_view
    usual = getattr(torch.Tensor, name)

    @functools.wraps(usual)
    def method(self: Placeholder, *args: Any, **kwargs: Any) -> Any:
        if frames.is_fsdp2_cutting():
            with lock, torch_ops.no_torch_function(), contextlib.suppress(CannotDefer):
                if isinstance(self, Placeholder) and self._cell.state is State.HELD:
                    if is_view:  # as a method, `view` takes its sizes one by one
                        return view_by(op, self, (args,) if name == "view" else args, kwargs)
                    return dispatch(op, (), (self, *args), kwargs, None)
        return usual(self, *args, **kwargs)

    setattr(Placeholder, name, method)


for _op in (aten.narrow, aten.view, aten.new_zeros, aten.copy_):
    _add_method(_op.default)
