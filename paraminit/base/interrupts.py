"""Delay signals, such as Ctrl-C, until a point where raising leaves nothing half done.

Python runs a handler between any two bytecodes, even between switching off a part of torch and the
`try` that would switch it back on. So `deferred` wraps the handlers, and a signal that arrives in
paraminit's own code waits for the next call of `check`.
"""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from paraminit._compat import frames

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
# If a signal has waited this long, something must be stuck. Repeating the signal then runs its
# handler at once, except inside `blocked`.
_PATIENCE_SECONDS = 5

# The handler and arrival time of each waiting signal. Handlers run on the main thread alone, so all
# the state here is that thread's.
_waiting: dict[int, tuple[Any, float]] = {}
# How deeply `deferred`, `blocked` and `handlers_postponed` are nested.
_depth = _blocked_depth = _postponements = 0


class _Handler:
    """Wraps a signal's handler, and either runs it at once or leaves it for `check`."""

    def __init__(self, original: Any) -> None:
        self.original = original

    def __call__(self, number: int, frame: Any) -> None:
        now = time.monotonic()
        _, since = _waiting.setdefault(number, (self.original, now))
        is_patient = now - since < _PATIENCE_SECONDS
        waits = _is_postponed(self.original) or (_depth and frames.is_in_our_code(frame))
        if not (_blocked_depth or (waits and is_patient)):
            del _waiting[number]
            self.original(number, frame)


def check() -> None:
    """Run the handlers of the signals that are waiting."""
    while _waiting and not _blocked_depth and _is_main_thread():
        due = [number for number in list(_waiting) if not _is_postponed(_waiting[number][0])]
        if not due:
            return
        handler, _ = _waiting.pop(due[-1])
        handler(due[-1], frames.current())


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Delay the signals that arrive in paraminit's code until `check`, or the `with` block's end.

    The user's own code is still interrupted at once.
    """
    global _depth
    if not _is_main_thread():
        yield
        return
    wrappers: dict[int, _Handler] = {}
    depth = _depth
    try:
        _depth = depth + 1
        if not depth:
            for number in _SIGNALS:
                if callable(original := signal.getsignal(number)):
                    wrappers[number] = _Handler(original)
                    signal.signal(number, wrappers[number])
        yield
    finally:
        try:
            for number, handler in wrappers.items():
                current: object = signal.getsignal(number)
                if current is handler:
                    signal.signal(number, handler.original)
        finally:
            _depth = depth
        if not depth:
            check()


@contextlib.contextmanager
def blocked() -> Iterator[None]:
    """Delay all handled signals during this `with` block, whatever code it calls."""
    global _blocked_depth
    step = int(_is_main_thread())
    with deferred():
        _blocked_depth += step
        try:
            yield
        finally:
            _blocked_depth -= step


@contextlib.contextmanager
def handlers_postponed() -> Iterator[None]:
    """Delay the script's own handlers until this `with` block ends, as native code would.

    Such a handler may start the same work again, for example a save on SIGTERM. Python's default
    Ctrl-C handler only raises, so it still runs at `check`.
    """
    global _postponements
    step = int(_is_main_thread())
    with deferred():
        _postponements += step
        try:
            yield
        finally:
            _postponements -= step
    check()


def _is_postponed(handler: Any) -> bool:
    return _postponements > 0 and handler is not signal.default_int_handler


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
