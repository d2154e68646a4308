"""Signals, such as Ctrl-C, that wait for a point where raising leaves nothing half done.

Python runs a handler between any two bytecodes, also between switching off a part of torch and the
`try` that would switch it back on. So a signal that arrives in our own code waits for `check`.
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
# A second signal after this long gets through anywhere but in `held`: something must be stuck.
_PATIENCE_SECONDS = 5

# Handlers run on the main thread alone, so this is its state.
_waiting: dict[int, tuple[Any, float]] = {}
_depth = _holds = _postponements = 0


class _Handler:
    def __init__(self, original: Any) -> None:
        self.original = original

    def __call__(self, number: int, frame: Any) -> None:
        now = time.monotonic()
        _, since = _waiting.setdefault(number, (self.original, now))
        is_patient = now - since < _PATIENCE_SECONDS
        waits = _is_postponed(self.original) or (_depth and frames.is_in_our_code(frame))
        if not (_holds or (waits and is_patient)):
            del _waiting[number]
            self.original(number, frame)


def check() -> None:
    """Run the handlers of the signals that are waiting."""
    while _waiting and not _holds and _is_main_thread():
        due = [number for number in list(_waiting) if not _is_postponed(_waiting[number][0])]
        if not due:
            return
        handler, _ = _waiting.pop(due[-1])
        handler(due[-1], frames.current())


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """In this block, the caller's code is interrupted at once, and ours at `check` or the end."""
    global _depth
    if not _is_main_thread():
        yield
        return
    ours: dict[int, _Handler] = {}
    depth = _depth
    try:
        _depth = depth + 1
        for number in () if depth else _SIGNALS:
            if callable(original := signal.getsignal(number)):
                ours[number] = _Handler(original)
                signal.signal(number, ours[number])
        yield
    finally:
        try:
            for number, handler in ours.items():
                current: object = signal.getsignal(number)
                if current is handler:
                    signal.signal(number, handler.original)
        finally:
            _depth = depth
        if not depth:
            check()


@contextlib.contextmanager
def blocked() -> Iterator[None]:
    """Nothing interrupts this block, whosever code it calls."""
    global _holds
    step = int(_is_main_thread())
    with deferred():
        _holds += step
        try:
            yield
        finally:
            _holds -= step


@contextlib.contextmanager
def handlers_postponed() -> Iterator[None]:
    """The script's own handlers wait for the end of this block, as they would for native code.

    Such a handler may start the same work again, as one that saves on SIGTERM does. Python's
    default Ctrl-C only raises, so it still gets through at `check`.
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
