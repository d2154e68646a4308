"""The table of wrappers that `enable()` installs. Each library's file adds its own."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from paraminit import tape
from paraminit._compat.targets import Target

Stock = Callable[..., Any]
Wrapper = TypeVar("Wrapper", bound=Callable[..., Any])

TABLE: dict[Target, Callable[..., Any]] = {}


class State:
    is_enabled = False
    # Whether a model has been lazy since `enable()`, or the log has said why not.
    has_acted = False
    # How `paraminit run` was started, for trainers that start the other ranks themselves.
    command: tuple[str, ...] = ()


class Moved(Exception):
    """A target is not where, or not what, its wrapper expects."""


def around(*targets: Target) -> Callable[[Wrapper], Wrapper]:
    """Register a function that takes the stock function, and then the arguments of its call."""

    def register(wrapper: Wrapper) -> Wrapper:
        TABLE.update(dict.fromkeys(targets, wrapper))
        return wrapper

    return register


def named(stock: Stock, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
    """A call's arguments, by name however they were passed."""
    call = inspect.signature(stock).bind(*args, **kwargs)
    call.apply_defaults()
    return call


def patch_for(target: Target) -> tape.Patch:
    """The target's module must have been imported."""
    *path, name = target.name.split(".")
    try:
        owner: Any = functools.reduce(getattr, path, sys.modules[target.module])
        found = vars(owner)[name]
        stock = found.__func__ if isinstance(found, classmethod) else found
        parameters = inspect.signature(stock).parameters
    except (AttributeError, KeyError, TypeError):
        raise Moved(f"there is no function {target}") from None
    if missing := [each for each in target.parameters if each not in parameters]:
        raise Moved(f"{target} takes no {missing[0]!r}")

    @functools.wraps(stock)
    def patched(*args: Any, **kwargs: Any) -> Any:
        # Another tool may have wrapped this one, and so keep it alive past `disable()`.
        if not State.is_enabled or (tape.is_recording() and not target.in_blocks):
            return stock(*args, **kwargs)
        return TABLE[target](stock, *args, **kwargs)

    return tape.Patch(owner, name, patched if found is stock else classmethod(patched))
