"""Copy nested Python state, and share or replace the values at its leaves."""

import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import lru_cache, partial
from types import MethodType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

from paraminit import engines

# This depth reaches an encoder-decoder's cache, and stops a walk through, say, a whole trainer.
_DEPTH = 7
_SCALARS = frozenset({type(None), bool, int, float, str})


def copy_structure(
    value: Any, leaf: Callable[[Any], Any], memo: dict[int, Any], depth: int = _DEPTH
) -> Any:
    """Copy containers and plain objects, keep scalars, and pass other values through `leaf`.

    `memo` maps an original's id to its copy, so the originals must outlive `memo`.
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
    elif isinstance(value, tuple) and hasattr(value, "_make"):
        new = value._make(map(inner, value))
    elif kind in (list, deque):
        memo[id(value)] = new = copy.copy(value)
        new.clear()
        new.extend(map(inner, value))
    elif kind in (dict, OrderedDict, defaultdict):
        memo[id(value)] = new = value.copy()
        new.update({key: inner(item) for key, item in value.items() if type(item) not in _SCALARS})
    elif kind is set:
        new = value.copy()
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


@lru_cache(maxsize=256)
def is_plain_object(kind: Any) -> bool:
    """Return whether an instance of `kind` is only its `__dict__`, and owns no resource."""
    return kind is SimpleNamespace or (
        kind.__new__ is object.__new__
        and not issubclass(kind, nn.Module | Tensor)
        and not hasattr(kind, "__del__")
        and not any(vars(base).get("__slots__") for base in kind.__mro__)
        and not engines.is_engine_code(kind)
    )
