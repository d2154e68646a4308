"""The arguments of a call that a wrapper has intercepted."""

import inspect
from collections.abc import Callable
from typing import Any


def named(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
    """A call's arguments, by name however they were passed."""
    call = inspect.signature(stock).bind(*args, **kwargs)
    call.apply_defaults()
    return call
