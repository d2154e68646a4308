"""Look at calls and objects of other libraries, without importing those libraries."""

import inspect
import sys
from collections.abc import Callable
from typing import Any


def named(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
    """A call's arguments, by name however they were passed."""
    call = inspect.signature(stock).bind(*args, **kwargs)
    call.apply_defaults()
    return call


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` without the import: no instance can exist before its class."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
