"""PEFT under `enable()`."""

import functools
from typing import Any

from paraminit._compat import targets
from paraminit.integrations.trainers import loaders
from paraminit.integrations.trainers.wrappers import Stock, around, named


@around(targets.INJECT_ADAPTER)
def _inject_adapter(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Records the adapters, and what they take from the base weights."""
    model = named(stock, *args, **kwargs).arguments["model"]
    return loaders.change(model, functools.partial(stock, *args, **kwargs))
