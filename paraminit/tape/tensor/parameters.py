"""Make a parameter of any class from a placeholder, and keep it lazy where possible."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from paraminit._compat import bnb, frames, torch_tensor, torch_trace
from paraminit.base.patches import Patch, SharedPatches
from paraminit.tape.tensor.placeholder import (
    Placeholder,
    as_class,
    placeholder_class,
    settle,
)

_stock_new_parameter = nn.Parameter.__new__
# Parameter subclasses that add no behaviour, and so may be the data of another parameter.
PLAIN_PARAMETERS: set[type] = set()


def _make_subclass(
    cls: type[torch.Tensor], data: torch.Tensor, require_grad: bool = False, **options: Any
) -> Any:
    """Replace `Tensor._make_subclass`. Fill a placeholder only if `cls` needs real memory."""
    cls = getattr(cls, "real_class", cls)
    if isinstance(data, Placeholder):
        is_plain = issubclass(cls, nn.Parameter) and not torch_tensor.has_own_hooks(cls)
        if bnb.is_4_bit_class(cls) and data._cell.stays_lazy:
            return as_class(data, _lazy_4_bit_class(cls), require_grad)
        if is_plain and data._cell.stays_lazy:
            return as_class(data, placeholder_class(cls), require_grad)
        settle(data, f"conversion to {cls.__name__}")
    return torch_tensor.make_subclass(cls, data, require_grad, **options)


@functools.cache
def _lazy_4_bit_class(cls: Any) -> type[Placeholder]:
    """Return the placeholder class for bitsandbytes' 4-bit parameter class `cls`.

    `cls` has its own `__torch_function__`, but only so that its chunks keep their class. It can
    therefore stay lazy, unless other code than torch.distributed chunks or splits it.
    """

    def to(self: Placeholder, *args: Any, **kwargs: Any) -> Any:
        with parameter_subclasses:
            return cls.to(self, *args, **kwargs)

    def torch_function(_: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_cut = func in (torch.chunk, torch.split) and isinstance(args[0], lazy)
        if is_cut and (chunks := frames.chunks_that_fsdp_reads()):
            return chunks
        if is_cut and not frames.called_by_torch_distributed():  # torch keeps only the values
            return func(settle(args[0], func.__name__), *args[1:], **kwargs or {})
        return Placeholder.__torch_function__(func, types, args, kwargs)

    # PEFT, Accelerate and TRL know the class by its name.
    members = {"to": to, "__torch_function__": classmethod(torch_function)}
    lazy = type(cls.__name__, (placeholder_class(cls),), members)
    return lazy


def _new_parameter(cls: type[nn.Parameter], data: Any = None, requires_grad: bool = True) -> Any:
    if isinstance(data, Placeholder) or type(data) in PLAIN_PARAMETERS:
        return _make_subclass(cls, data, requires_grad)
    return _stock_new_parameter(cls, data, requires_grad)


def _subclass_patches() -> Iterator[Patch]:
    torch_trace.import_dynamo()
    yield Patch(nn.Parameter, "__new__", staticmethod(_new_parameter))
    yield Patch(torch.Tensor, torch_tensor.MAKE_SUBCLASS, staticmethod(_make_subclass))


# In this context manager, parameter subclasses made from placeholders keep their class.
parameter_subclasses = SharedPatches(_subclass_patches)
