"""The progress bar that a slow `materialize` shows."""

import sys
import threading
from typing import Any

from tqdm import tqdm  # type: ignore[import-untyped]

from paraminit.base.sizes import format_size
from paraminit.ranks import launcher

QUIET_SECONDS = 2.0
REDRAW_SECONDS = 0.1
_FORMAT = "{desc} [{bar:24}] {percentage:.0f}%, {sizes}, {remaining_s:.0f} s left"


class Progress(tqdm):
    """A bar that rank 0 draws on stderr, if that is a terminal, and erases at the end."""

    monitor_interval = 0  # no background thread

    def __init__(self, verb: str, total_bytes: int) -> None:
        shown = total_bytes and launcher.rank() == 0 and sys.stderr and sys.stderr.isatty()
        timing: dict[str, Any] = {"delay": QUIET_SECONDS, "mininterval": REDRAW_SECONDS}
        style: dict[str, Any] = {"bar_format": _FORMAT, "ascii": "-#", "leave": False}
        super().__init__(None, verb, total_bytes, disable=not shown, miniters=1, **timing, **style)

    @property
    def format_dict(self) -> dict[str, Any]:
        sizes = f"{format_size(self.n)} of {format_size(self.total)}"
        return {**super().format_dict, "sizes": sizes}

    def advance(self, nbytes: int) -> None:
        self.update(nbytes)


# tqdm's default lock is multiprocessing's, and making one fixes the process's start method.
Progress.set_lock(threading.RLock())
