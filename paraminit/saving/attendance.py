"""Find out whether the other ranks also make a call that one rank is allowed to make alone.

A collective would hang if they do not. So the ranks count themselves in the job's key-value store,
and a rank that waits for the others gives up after a timeout.
"""

import collections
import time
from collections.abc import Callable

import torch.distributed as dist

from paraminit._compat.saving_targets import job_store

_calls: collections.Counter[str] = collections.Counter()


def all_ranks_arrive(name: str, seconds: float) -> bool:
    """Return whether every rank calls this function with `name` within `seconds`.

    All ranks that wait together get the same answer. Each meeting has a number, a counter and a
    verdict in the store. The verdict is set once: by the last rank to arrive, or by the first to
    give up. A rank that finds the verdict already set on arrival joins the next meeting.
    """
    if not _has_peers():
        return True
    store, number = job_store(), 0
    while store.check([verdict := f"paraminit/meeting/{name}/{number}"]):
        number += 1
    is_last = store.add(f"{verdict}/count", 1) == dist.get_world_size()
    if not is_last:
        _wait_until(lambda: store.check([verdict]), seconds)
    return store.compare_set(verdict, "", "all" if is_last else "some") == b"all"


class Attendance:
    """Counts the ranks that have begun writing their files in a folder, and that have finished."""

    def __init__(self, name: str) -> None:
        _calls[name] += 1
        self._key, self._has_finished = f"paraminit/writing/{name}/{_calls[name]}", False
        self._add("begun", 1)

    def finish(self) -> None:
        """Count this rank as finished. A rank that has failed must not call this."""
        if not self._has_finished:
            self._has_finished = True
            self._add("finished", 1)

    def wait_for_the_others(self, seconds: float) -> bool:
        """Return whether all ranks that have begun finish within `seconds`."""
        return _wait_until(lambda: self._add("finished", 0) >= self._add("begun", 0), seconds)

    def _add(self, counter: str, amount: int) -> int:
        """Add `amount` to a counter in the store, and return the new count."""
        return job_store().add(f"{self._key}/{counter}", amount) if _has_peers() else 0


def _has_peers() -> bool:
    return dist.is_initialized() and dist.get_world_size() > 1 and dist.get_backend() != "fake"


def _wait_until(is_done: Callable[[], bool], seconds: float) -> bool:
    deadline, pause = time.monotonic() + seconds, 0.001
    while not is_done():
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
        pause = min(2 * pause, 0.1)
    return True
