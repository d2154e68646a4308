"""The parameter class of models that are built in an `InitContext` block."""

from typing import Any

import torch
from torch import nn

from paraminit import tape
from paraminit._compat import torch_module


class ManagedParameter(nn.Parameter):
    """An `nn.Parameter` that an `InitContext` made. It adds no state and no hooks."""

    def __new__(cls, data: Any = None, requires_grad: bool = True) -> "ManagedParameter":
        if tape.is_pending(data):
            with tape.parameter_subclasses:
                return nn.Parameter.__new__(cls, data, requires_grad)
        if isinstance(data, ManagedParameter | tape.Placeholder):
            data = tape.settle(data, "a new parameter").data
        return super().__new__(cls, data, requires_grad)

    def detach(self) -> torch.Tensor:
        # `nn.Parameter(p)` takes only subclasses whose `detach` keeps their type.
        if not torch.compiler.is_compiling() and tape.parameter_class_being_made():
            return type(self)(self, requires_grad=False)
        return super().detach()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return repr(nn.Parameter(self.data, self.requires_grad))


def manage(parameter: torch.Tensor) -> None:
    """Make a stock parameter a `ManagedParameter`. Other subclasses keep their class."""
    if tape.real_class(parameter) in (nn.Parameter, torch.Tensor):
        tape.set_real_class(parameter, ManagedParameter)


torch_module.allow_foreach(ManagedParameter)
tape.PLAIN_PARAMETERS.add(ManagedParameter)
