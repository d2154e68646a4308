"""Give a module another forward by changing its class in place.

The module stays the same object, so everything that refers to it or lives on it stays valid:
parameters, hooks, modes, optimizers, its other names, and the state of FSDP and DeepSpeed.
"""

import functools
from typing import Any

from torch import nn

from paraminit.modules.classes import is_overlay, own_class

_ORIGINAL = "_paraminit_original_class"


def original_class(module: nn.Module) -> type:
    """Return the class that `module` had before any overlay or `set_forward`."""
    cls = own_class(module)
    return vars(cls).get(_ORIGINAL, cls)


def set_forward(module: nn.Module, front: type) -> None:
    """Put the class `front` before `module`'s original class, replacing any earlier front."""
    module.__class__ = _rebase(type(module), derive(original_class(module), front))


def _rebase(cls: type, base: type) -> type:
    """Return `cls` rebuilt with `base` under its overlays.

    An overlay is a subclass that torch or paraminit swaps in at run time, as `fully_shard` does.
    Overlays must stay on top, since their libraries find the class below by its position.
    """
    if not is_overlay(cls):
        return base
    *mixins, below = cls.__bases__
    new = _rebase(below, base)
    name = cls.__name__.removesuffix(below.__name__) + new.__name__
    return type(name, (*mixins, new), dict(vars(cls)))


@functools.cache
def derive(original: type, front: type) -> type:
    """Return the class that has `front` before `original` in its method resolution order."""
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
    """Create an instance for pickle, which cannot find a derived class by its name."""
    return object.__new__(derive(original, front))
