"""Give a module another forward by changing its class in place.

The module stays the same object, so all that refers to it or lives on it stays valid: parameters,
hooks, modes, optimizers, other names for it, and what FSDP and DeepSpeed know of it.
"""

import functools
from typing import Any

from torch import nn

from paraminit.modules.classes import is_overlay, own_class

_ORIGINAL = "_paraminit_original_class"


def original_class(module: nn.Module) -> type:
    """`own_class`, or the class that `set_forward` derived that from."""
    cls = own_class(module)
    return vars(cls).get(_ORIGINAL, cls)


def set_forward(module: nn.Module, front: type) -> None:
    """Put the class `front` before `module`'s original one, in place of any put there earlier."""
    module.__class__ = _rebase(type(module), derive(original_class(module), front))


def _rebase(cls: type, base: type) -> type:
    """Overlays must stay on top: their makers find the class under them by its position."""
    if not is_overlay(cls):
        return base
    *mixins, below = cls.__bases__
    new = _rebase(below, base)
    name = cls.__name__.removesuffix(below.__name__) + new.__name__
    return type(name, (*mixins, new), dict(vars(cls)))


@functools.cache
def derive(original: type, front: type) -> type:
    """The class that an `original` becomes, with `front` before it."""
    if issubclass(original, front):
        return original
    if original in front.__bases__ or original.__module__ == front.__module__:
        return front

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new, (original, front), self.__getstate__()

    # transformers recognises norms by the end of the class's name.
    prefix = front.__name__.removesuffix(front.__bases__[0].__name__)
    members = {_ORIGINAL: original, "__reduce_ex__": reduce, "__module__": __name__}
    return type(prefix + original.__name__, (front, original), members)


def _new(original: type, front: type) -> nn.Module:
    """For pickle, which cannot find a derived class by its name."""
    return object.__new__(derive(original, front))
