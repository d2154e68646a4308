"""Look at calls and objects of other libraries, without importing those libraries."""

import inspect
import sys
from collections.abc import Callable
from typing import Any


def named(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
    """Bind a call's arguments to the parameter names of `stock`, defaults included."""
    call = inspect.signature(stock).bind(*args, **kwargs)
    call.apply_defaults()
    return call


def is_instance(value: object, module: str, name: str) -> bool:
    """Return whether `value` is an instance of the class `name` in `module`, without importing it.

    If the module has not been imported, no instance can exist.
    """
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_transformers_conv1d(module: object) -> bool:
    """Return whether this is GPT-2's linear layer, whose weight is transposed."""
    return is_instance(module, "transformers.pytorch_utils", "Conv1D")
