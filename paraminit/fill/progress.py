"""A progress bar for a `materialize` that keeps someone waiting."""

import shutil
import sys
import time

from paraminit.ranks import launcher
from paraminit.sizes import format_size

QUIET_SECONDS = 2.0
REDRAW_SECONDS = 0.1
_BAR_WIDTH = 24


class Progress:
    """On rank 0, draws on stderr if that is a terminal, and wipes its line at the end."""

    def __init__(self, verb: str, total_bytes: int) -> None:
        self._verb, self._total, self._done = verb, total_bytes, 0
        self._enabled = launcher.rank() == 0 and bool(sys.stderr and sys.stderr.isatty())
        self._began = time.monotonic()
        self._due = self._began + QUIET_SECONDS
        self._width = 0

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._width:
            self._draw("")

    def advance(self, nbytes: int) -> None:
        self._done += nbytes
        now = time.monotonic()
        if not self._enabled or not self._done or now < self._due:
            return
        self._due = now + REDRAW_SECONDS
        share = min(self._done / max(self._total, 1), 1)
        bar = ("#" * round(share * _BAR_WIDTH)).ljust(_BAR_WIDTH, "-")
        left = (now - self._began) * (1 - share) / share
        sizes = f"{format_size(self._done)} of {format_size(self._total)}"
        self._draw(f"{self._verb} [{bar}] {share:.0%}, {sizes}, {left:.0f} s left")

    def _draw(self, line: str) -> None:
        line = line[: shutil.get_terminal_size().columns - 1]
        print(line.ljust(self._width), end="\r", file=sys.stderr, flush=True)
        self._width = len(line)
