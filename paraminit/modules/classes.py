"""Find the class that a module was built as, under any subclasses that were swapped in later."""

from torch import nn

# `fully_shard`, `replicate` and parametrizations swap in a subclass of a module's class.
_TORCH_OVERLAYS = ("torch.distributed", "torch.nn.utils.parametrize")


class Overlay(nn.Module):
    """The base of our own mixins that are swapped in over a module's class."""


def is_overlay(cls: type) -> bool:
    """Return whether torch or paraminit made `cls` to swap in over a module's original class."""
    is_mixed_in = issubclass(cls.__bases__[0], Overlay) or cls.__module__.startswith(
        _TORCH_OVERLAYS
    )
    return is_mixed_in and cls.__name__.endswith(cls.__bases__[-1].__name__)


def own_class(module: nn.Module) -> type:
    """Return the original class of `module`, under any overlays."""
    cls: type = type(module)
    while is_overlay(cls):
        cls = cls.__bases__[-1]
    return cls
