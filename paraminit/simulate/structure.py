"""Copy nested Python state, and share or replace the values at its leaves."""

import contextlib
from collections import OrderedDict, deque
from collections.abc import Callable
from functools import lru_cache, partial
from operator import is_
from types import MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

from paraminit import engines

# This depth reaches an encoder-decoder's cache, and stops a walk through, say, a whole trainer.
_DEPTH = 7
_SCALARS = frozenset({type(None), bool, int, float, str})


def copy_structure(
    value: Any, leaf: Callable[[Any], Any], memo: dict[int, Any], depth: int = _DEPTH
) -> Any:
    """Copy containers, their subclasses and plain objects, and keep scalars.

    Other values are passed through `leaf`. `memo` maps an original's id to its copy, so the
    originals must outlive `memo`.
    """
    kind: Any = type(value)
    if kind in _SCALARS:
        return value
    if id(value) in memo:
        return memo[id(value)]
    if kind is dict and not value:
        return memo.setdefault(id(value), {})
    inner = partial(copy_structure, leaf=leaf, memo=memo, depth=depth - 1)
    new: Any
    if depth == 0:
        new = leaf(value)
    elif kind is tuple:
        new = tuple(map(inner, value))
    elif issubclass(kind, tuple):
        memo[id(value)] = new = _with_copied_items(value, inner)
        if new is not value and kind.__dictoffset__:
            _copy_attributes(value, new, inner)
    elif (base := builtin_base(kind)) and _may_be_copied(kind):
        memo[id(value)] = new = base.__new__(kind)
        _copy_items(value, new, base, inner)
        if kind is not dict and kind is not list:
            _copy_attributes(value, new, inner)
    elif kind is MethodType:
        new = MethodType(value.__func__, inner(value.__self__))
    elif kind is partial:
        keywords = {key: inner(item) for key, item in value.keywords.items()}
        new = partial(inner(value.func), *map(inner, value.args), **keywords)
    elif is_plain_object(kind) and getattr(value, "__dict__", None):
        memo[id(value)] = new = kind.__new__(kind)
        vars(new).update({key: inner(item) for key, item in vars(value).items()})
    else:
        new = leaf(value)
    memo[id(value)] = new
    return new


def _with_copied_items(value: Any, inner: Callable[[Any], Any]) -> Any:
    """Copy the items of a subclass of tuple into a new instance, without calling its own code."""
    kind: Any = type(value)
    originals = tuple(tuple.__iter__(value))
    items = tuple(map(inner, originals))
    is_named = hasattr(kind, "_make")
    if not is_named and all(map(is_, items, originals)) and not getattr(value, "__dict__", None):
        return value  # There is nothing to copy, as in a `torch.Size`.
    if hasattr(kind, "n_sequence_fields"):  # A named tuple written in C, as `torch.max` returns.
        return kind(items)
    return tuple.__new__(kind, items)


def _copy_items(value: Any, new: Any, base: Any, inner: Callable[[Any], Any]) -> None:
    """Fill the empty container `new` with copied items. Keys and a set's items are shared."""
    if isinstance(value, dict):
        for key, item in base.items(value):
            base.__setitem__(new, key, item if type(item) in _SCALARS else inner(item))
    elif base is set:
        base.update(new, value)
    else:
        if base is deque:
            base.__init__(new, (), value.maxlen)
        base.extend(new, map(inner, base.__iter__(value)))


def _copy_attributes(value: Any, new: Any, inner: Callable[[Any], Any]) -> None:
    """Give the container `new` copies of the attributes and slots that its class adds."""
    kind: Any = type(value)
    if kind.__dictoffset__:
        # An attribute dict may be its own `__dict__`, and the memo then keeps it so.
        object.__setattr__(new, "__dict__", inner(vars(value)))
    for slot in _slots_of(kind):
        with contextlib.suppress(AttributeError):  # the slot is empty
            slot.__set__(new, inner(slot.__get__(value)))


@lru_cache(maxsize=256)
def _slots_of(kind: Any) -> tuple[MemberDescriptorType, ...]:
    """Return the descriptors of the class's `__slots__`, or of a `defaultdict`'s factory."""
    members = (member for cls in kind.__mro__ for member in vars(cls).values())
    slots = (member for member in members if isinstance(member, MemberDescriptorType))
    return tuple(slot for slot in slots if not slot.__name__.startswith("__"))


@lru_cache(maxsize=256)
def builtin_base(kind: Any) -> Any:
    """Return the standard container class that `kind` is or derives from, or None.

    Its methods read and refill the container, as a subclass may have changed or disabled its own.
    """
    bases = (OrderedDict, dict, list, set, deque)
    return next((base for base in bases if issubclass(kind, base)), None)


@lru_cache(maxsize=256)
def _may_be_copied(kind: Any) -> bool:
    """Return whether instances of `kind` neither own a resource nor belong to an engine."""
    return not hasattr(kind, "__del__") and not engines.is_engine_code(kind)


@lru_cache(maxsize=256)
def is_plain_object(kind: Any) -> bool:
    """Return whether an instance of `kind` is only its `__dict__`, and owns no resource."""
    return kind is SimpleNamespace or (
        kind.__new__ is object.__new__
        and not issubclass(kind, nn.Module | Tensor)
        and not any(vars(base).get("__slots__") for base in kind.__mro__)
        and _may_be_copied(kind)
    )
