"""Build patches that wrap DeepSpeed's methods in paraminit's functions."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from paraminit._compat import zero_start
from paraminit._compat.targets import PatchPoint
from paraminit.base.patches import Patch, SharedPatches

Stock = Callable[..., Any]


def wrapped(wrappers: Mapping[PatchPoint, Stock], applies: Callable[[], object]) -> SharedPatches:
    """Return a context manager that patches each method in `wrappers`.

    While `applies()` is true, a call goes to the wrapper, with the stock method as first argument.
    """

    def around(stock: Stock, wrapper: Stock) -> Stock:
        @functools.wraps(stock)
        def method(*args: Any, **kwargs: Any) -> Any:
            return wrapper(stock, *args, **kwargs) if applies() else stock(*args, **kwargs)

        return method

    def patches() -> Iterator[Patch]:
        for target, wrapper in wrappers.items():
            owner, name, stock = zero_start.find(target)
            yield Patch(owner, name, around(stock, wrapper))

    return SharedPatches(patches)
