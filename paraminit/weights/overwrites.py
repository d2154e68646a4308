"""Learn that this process is about to write to an existing file, before it does.

Python announces every `open`, `truncate` and `utime` to audit hooks. `utime` counts as a write,
since pins detect a write by the modification time. torch and older releases of safetensors open
their files in native code, so their writers are wrapped while anyone is watching.
"""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from paraminit._compat import file_writers
from paraminit.base.patches import Patch, SharedPatches

Listener = Callable[[Any], None]


def watch_overwrites(listener: Listener) -> Callable[[], None]:
    """Call `listener(path)` before each write to a file. Return a function that ends the watch."""
    patches = _patches_for(listener)
    patches.__enter__()
    return patches.__exit__


@functools.cache
def _patches_for(listener: Listener) -> SharedPatches:
    writing = os.O_WRONLY | os.O_RDWR | os.O_TRUNC

    # Python cannot remove an audit hook. It calls the hook for many other events, and also after it
    # has cleared this module's globals at exit, so the hook is quick and uses no global.
    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event in {"open", "os.truncate", "os.utime"} and patches.is_applied:
            if event != "open" or arguments[2] & writing:
                listener(arguments[0])

    def wrap_native_writers() -> Iterator[Patch]:
        for owner, name in file_writers.native_writers():
            yield Patch(owner, name, _announcing(getattr(owner, name), listener))

    patches = SharedPatches(wrap_native_writers)
    sys.addaudithook(on_event)
    return patches


def _announcing(stock: Callable[..., Any], listener: Listener) -> Callable[..., Any]:
    """Wrap a native writer so that it first calls `listener` with each argument that is a path."""

    @functools.wraps(stock)
    def write(*args: Any, **kwargs: Any) -> Any:
        for path in (*args, *kwargs.values()):
            if isinstance(path, str | os.PathLike):
                listener(path)
        return stock(*args, **kwargs)

    return write
