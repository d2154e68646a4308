"""Keep Python's garbage collector from rescanning a large model while it is being built."""

import contextlib
import gc
import threading
from collections.abc import Iterator

_NEVER = 1 << 30
_owner = threading.Lock()


@contextlib.contextmanager
def no_full_collections() -> Iterator[None]:
    """Put off full garbage collections, which would take a fifth of a large start-up.

    The young generations are still collected. A nested or concurrent use does nothing.
    """
    if not _owner.acquire(blocking=False):
        yield
        return
    thresholds = gc.get_threshold()
    try:
        gc.set_threshold(*thresholds[:2], _NEVER)
        yield
    finally:
        young, middle, full = gc.get_threshold()  # the caller may have set new thresholds
        gc.set_threshold(young, middle, thresholds[2] if full == _NEVER else full)
        _owner.release()
