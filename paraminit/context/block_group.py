"""The ranks that run an `InitContext(group=)` block together.

They start from the first rank's random stream, and split the large searches that rejection loops
such as `trunc_normal_` need (tape/rules/rejection.py).

The ranks meet at the start of the block, after each large search, and at the end. Every meeting is
the same all-reduce, to which a rank brings a hash of its search, or `_NO_SEARCH`. A rank that fails
or ends early can therefore join whichever meeting the others reach next, and no rank hangs. If the
hashes differ, each rank finishes its search alone.
"""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.distributed as dist

from paraminit import rng
from paraminit._compat import torch_ops
from paraminit.base.digests import short_hash
from paraminit.ranks.launcher import default_threads
from paraminit.ranks.peers import Ballot, Peers

# A search of fewer elements than this takes less time than splitting it would.
_MIN_SHARED = 1 << 18
_NO_SEARCH = 0


class BlockGroup:
    """This rank's side of the meetings. Without a group, it only runs searches on threads."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        # The ranks of the fake backend do no work, so their parts of a search would be missing.
        groups = [] if group is None or dist.get_backend(group) == "fake" else [group]
        self._peers = Peers(groups)
        self._rank, self._ranks = (groups[0].rank(), groups[0].size()) if groups else (0, 1)
        self._thread = threading.get_ident()
        self._failure_of_another: RuntimeError | None = None

    def sending_errors(self) -> contextlib.AbstractContextManager[None]:
        """Return a context manager whose errors the other ranks raise at their next meeting."""
        return self._peers.sending_errors(lambda: self._failure_of_another is None)

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        """Run the body from the first rank's random stream. If one rank raises, all ranks do.

        All ranks must call it.
        """
        if not self._peers:
            yield
            return
        own_state, own_seed, seed = torch.get_rng_state(), torch.initial_seed(), None
        try:
            with self.sending_errors():
                with self._peers.uninterrupted():
                    self.wait()
                    torch.set_rng_state(self._peers.broadcast_tensor(own_state).cpu())
                    seed = torch.initial_seed()
                yield
            self.wait()
        finally:
            # A rank that had its own seed, for its dropout or its data, gets its own stream back,
            # unless the body has set a new seed.
            if torch.initial_seed() == seed != own_seed:
                torch.set_rng_state(own_state)

    def wait(self) -> None:
        """Wait until the other ranks have finished their searches. All ranks must call it."""
        while not self._meet(_NO_SEARCH):
            pass

    def search(self, rounds: rng.Rounds) -> tuple[list[int], int]:
        """Return `rounds.count_rejected` for the whole draw, and how many ranks shared the work.

        A large search is a collective: every other rank must call `search` or `wait`.
        """
        numel = rounds.draw.numel
        if not self._peers or numel < _MIN_SHARED or threading.get_ident() != self._thread:
            return _count(rounds, 0, numel).tolist(), 1
        start, stop = (numel * part // self._ranks for part in (self._rank, self._rank + 1))
        own_counts, search_hash = _count(rounds, start, stop), short_hash(rounds.digest())
        with torch_ops.plain_torch(), self._peers.uninterrupted():
            if self._meet(1 + search_hash):
                counts = self._peers.reduce(torch.from_numpy(own_counts), dist.ReduceOp.SUM)
                return counts.tolist(), self._ranks
        # The other ranks are not searching this draw: they may have experts of their own.
        return (_count(rounds, 0, start) + own_counts + _count(rounds, stop, numel)).tolist(), 1

    def _meet(self, number: int) -> bool:
        """Join one meeting, and return whether all ranks brought this `number`."""
        # The user's code may have caught another rank's error, but the other ranks have left.
        if self._failure_of_another is not None:
            raise self._failure_of_another
        ballot = Ballot(number)
        with self._peers.uninterrupted():
            try:
                self._peers.vote(ballot)
            except RuntimeError as error:
                self._failure_of_another = error
                raise
        return ballot.is_unanimous


def _count(rounds: rng.Rounds, start: int, stop: int) -> np.ndarray:
    if stop - start < _MIN_SHARED or (threads := default_threads()) == 1:
        return rounds.count_rejected(start, stop)
    with ThreadPoolExecutor(threads, "paraminit") as pool:
        return rounds.count_rejected(start, stop, pool.map)
