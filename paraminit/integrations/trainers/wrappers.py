"""The table of wrappers that `enable()` installs, and the code that turns them into patches.

Each library's file adds its wrappers with `@around` when that file is imported. `paraminit doctor`
prints a wrapper's docstring in full, so keep that docstring to one line, and put further
explanation into comments.
"""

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
# The stock code still works without a patch for these targets, so `enable()` goes on if one of them
# has moved.
OPTIONAL: set[PatchPoint] = set()
# Other modules import these functions by name, perhaps before `enable()`. Replacing the attribute
# would miss those copies, so the function objects are changed in place.
IMPORTED_BY_NAME: set[PatchPoint] = set()


class EnableState:
    """The process-wide state of `enable()`."""

    is_enabled = False
    # Whether a model has been lazy since `enable()`, or the log has said why not.
    has_acted = False
    # How `paraminit run` was started, for trainers that start the other ranks themselves.
    command: tuple[str, ...] = ()


class Moved(Exception):
    """A target is missing, or lacks a parameter that its wrapper relies on."""


def around(
    *targets: PatchPoint, optional: bool = False, imported_by_name: bool = False
) -> Callable[[Wrapper], Wrapper]:
    """Register the decorated function as the wrapper of `targets`.

    The wrapper takes the stock function, and then the arguments of the call. Inside an
    `InitContext` block it is skipped, unless the target has `in_blocks`. A second wrapper for a
    target goes around the first. See `OPTIONAL` and `IMPORTED_BY_NAME` for the two options.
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
    """Return the patch that installs the wrapper of `target`, or raise `Moved`.

    The target's module must have been imported.
    """
    *path, name = target.name.split(".")
    try:
        owner: Any = functools.reduce(getattr, path, sys.modules[target.module])
        attribute = vars(owner)[name]
        stock = (
            attribute.__func__ if isinstance(attribute, classmethod | staticmethod) else attribute
        )
        parameters = inspect.signature(stock).parameters
    except (AttributeError, KeyError, TypeError):
        raise Moved(f"there is no function {target}") from None
    if missing := [wanted for wanted in target.parameters if wanted not in parameters]:
        raise Moved(f"{target} takes no {missing[0]!r}")
    patched = _patched(target, stock)
    return Patch(owner, name, patched if attribute is stock else type(attribute)(patched))


@contextlib.contextmanager
def changed_in_place(target: PatchPoint) -> Iterator[None]:
    """Swap the code of the target's function object, so that every alias runs the wrapper."""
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
    constants = tuple(patched if constant is ... else constant for constant in forward.co_consts)
    function.__code__ = forward.replace(co_consts=constants, co_name=name)
    vars(function)["__wrapped__"] = stock  # for `inspect.signature`
    try:
        yield
    finally:
        function.__code__, function.__dict__ = code, attributes


# A template: `changed_in_place` copies this code, with the wrapper in place of the `...` constant.
def _forward(*args: Any, **kwargs: Any) -> Any:
    patched: Any = ...
    return patched(*args, **kwargs)


def _patched(target: PatchPoint, stock: Stock) -> Stock:
    """Return the replacement for `stock`, which calls the wrapper while paraminit is enabled."""

    @functools.wraps(stock)
    def patched(*args: Any, **kwargs: Any) -> Any:
        # Another tool may have wrapped this function, and so keep it alive past `disable()`.
        if not EnableState.is_enabled or (tape.is_recording() and not target.in_blocks):
            return stock(*args, **kwargs)
        return TABLE[target](stock, *args, **kwargs)

    return patched
