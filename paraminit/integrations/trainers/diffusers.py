"""The wrapper that makes diffusers' loading calls return lazy models."""

import functools
from typing import Any

from torch import nn

from paraminit._compat import targets
from paraminit.integrations.trainers import loaders
from paraminit.integrations.trainers.wrappers import Stock, around


@around(targets.DIFFUSERS_FROM_PRETRAINED, targets.DIFFUSERS_FROM_CONFIG)
def _load(stock: Stock, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """Gives a lazy model."""
    call = functools.partial(stock, cls, *args, **kwargs)
    # Other classes, such as schedulers, have `from_config` too.
    return loaders.load(call, kwargs) if issubclass(cls, nn.Module) else call()
