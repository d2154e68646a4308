"""Keep something in force for as long as any shard is lazy."""

import contextlib
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import ClassVar


class Lease:
    """Held by each lazy shard. The blocks in `while_lazy` stay entered until none is left."""

    while_lazy: ClassVar[list[AbstractContextManager[None]]] = []
    _current: ClassVar[Callable[[], "Lease | None"]] = staticmethod(lambda: None)

    @staticmethod
    def take() -> "Lease":
        if (lease := Lease._current()) is None:
            lease, stack = Lease(), contextlib.ExitStack()
            for block in Lease.while_lazy:
                stack.enter_context(block)
            weakref.finalize(lease, stack.close)
            Lease._current = weakref.ref(lease)
        return lease
