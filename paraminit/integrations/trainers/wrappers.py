"""The table of wrappers that `enable()` installs. Each library's file adds its own."""

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from paraminit import tape
from paraminit._compat.targets import PatchPoint
from paraminit.base.patches import Patch, SharedPatches
from paraminit.introspection import named as named

Stock = Callable[..., Any]
Wrapper = TypeVar("Wrapper", bound=Callable[..., Any])

TABLE: dict[PatchPoint, Callable[..., Any]] = {}
# Without the patch for one of these the stock code runs, so `enable()` goes on if it has moved.
OPTIONAL: set[PatchPoint] = set()
# Functions that others import by name, perhaps before `enable()`. They are changed in place.
IMPORTED_BY_NAME: set[PatchPoint] = set()


class EnableState:
    is_enabled = False
    # Whether a model has been lazy since `enable()`, or the log has said why not.
    has_acted = False
    # How `paraminit run` was started, for trainers that start the other ranks themselves.
    command: tuple[str, ...] = ()


class Moved(Exception):
    """A target is not where, or not what, its wrapper expects."""


def around(
    *targets: PatchPoint, optional: bool = False, imported_by_name: bool = False
) -> Callable[[Wrapper], Wrapper]:
    """Register a function that takes the stock function, and then the arguments of its call.

    A second wrapper for a target goes around the first.
    """

    def register(wrapper: Wrapper) -> Wrapper:
        for target in targets:
            TABLE[target] = _around_both(wrapper, TABLE[target]) if target in TABLE else wrapper
        OPTIONAL.update(targets if optional else ())
        IMPORTED_BY_NAME.update(targets if imported_by_name else ())
        return wrapper

    return register


def _around_both(outer: Callable[..., Any], inner: Callable[..., Any]) -> Callable[..., Any]:
    def both(stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        return outer(functools.wraps(stock)(functools.partial(inner, stock)), *args, **kwargs)

    both.__doc__ = f"{inner.__doc__} {outer.__doc__}"
    return both


def patch_for(target: PatchPoint) -> Patch:
    """The target's module must have been imported."""
    *path, name = target.name.split(".")
    try:
        owner: Any = functools.reduce(getattr, path, sys.modules[target.module])
        found = vars(owner)[name]
        stock = found.__func__ if isinstance(found, classmethod | staticmethod) else found
        parameters = inspect.signature(stock).parameters
    except (AttributeError, KeyError, TypeError):
        raise Moved(f"there is no function {target}") from None
    if missing := [each for each in target.parameters if each not in parameters]:
        raise Moved(f"{target} takes no {missing[0]!r}")
    patched = _patched(target, stock)
    return Patch(owner, name, patched if found is stock else type(found)(patched))


@contextlib.contextmanager
def changed_in_place(target: PatchPoint) -> Iterator[None]:
    """Give the target's function object other code, which every name for it then runs."""
    owner, name, _ = patch_for(target)
    function = vars(owner)[name]
    if not isinstance(function, types.FunctionType) or function.__closure__:
        with SharedPatches(lambda: [patch_for(target)]):  # another tool has wrapped it
            yield
        return
    code, attributes = function.__code__, dict(vars(function))
    stock = types.FunctionType(code, function.__globals__, name, function.__defaults__)
    stock.__kwdefaults__ = function.__kwdefaults__
    # Code that runs with another module's globals can reach the wrapper only as a constant.
    patched, forward = _patched(target, stock), _forward.__code__
    constants = tuple(patched if each is ... else each for each in forward.co_consts)
    function.__code__ = forward.replace(co_consts=constants, co_name=name)
    vars(function)["__wrapped__"] = stock  # for `inspect.signature`
    try:
        yield
    finally:
        function.__code__, function.__dict__ = code, attributes


def _forward(*args: Any, **kwargs: Any) -> Any:
    patched: Any = ...
    return patched(*args, **kwargs)


def _patched(target: PatchPoint, stock: Stock) -> Stock:
    @functools.wraps(stock)
    def patched(*args: Any, **kwargs: Any) -> Any:
        # Another tool may have wrapped this one, and so keep it alive past `disable()`.
        if not EnableState.is_enabled or (tape.is_recording() and not target.in_blocks):
            return stock(*args, **kwargs)
        return TABLE[target](stock, *args, **kwargs)

    return patched
