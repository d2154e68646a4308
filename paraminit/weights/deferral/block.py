"""Which block, if any, the files that a thread opens belong to."""

import contextlib
import threading
from collections.abc import Iterator

from paraminit import tape

_this_thread = threading.local()


def current_block() -> tape.Tape | None:
    return getattr(_this_thread, "block", None)


@contextlib.contextmanager
def reading_into(block: tape.Tape | None) -> Iterator[None]:
    outer, _this_thread.block = current_block(), block
    try:
        yield
    finally:
        _this_thread.block = outer
