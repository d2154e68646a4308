"""The ranks and threads that run a block together: `InitContext(group=)`."""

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

# In elements. A smaller search takes less time than it would take to share it out.
_MIN_SHARED = 1 << 18
_NO_SEARCH = 0


class BlockGroup:
    """Ranks meet at the start of the block, after each large search, and at the end.

    Every meeting is the same collective, so a rank that fails or ends early can take part in
    whichever one the others are heading for.
    """

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        # The ranks of the fake backend do no work, so their parts of a search would be missing.
        groups = [] if group is None or dist.get_backend(group) == "fake" else [group]
        self._peers = Peers(groups)
        self._rank, self._ranks = (groups[0].rank(), groups[0].size()) if groups else (0, 1)
        self._thread = threading.get_ident()
        self._failure_of_another: RuntimeError | None = None

    def sending_errors(self) -> contextlib.AbstractContextManager[None]:
        """An error in the block is raised on the other ranks at their next meeting."""
        return self._peers.sending_errors(lambda: self._failure_of_another is None)

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        """All start from the first rank's stream, and if one raises, all do."""
        if not self._peers:
            yield
            return
        own, own_seed, seed = torch.get_rng_state(), torch.initial_seed(), None
        try:
            with self.sending_errors():
                with self._peers.uninterrupted():
                    self.wait()
                    torch.set_rng_state(self._peers.first_tensor(own).cpu())
                    seed = torch.initial_seed()
                yield
            self.wait()
        finally:
            # A rank that was seeded apart, for its dropout or its data, gets its own stream back,
            # unless the block has seeded it anew.
            if torch.initial_seed() == seed != own_seed:
                torch.set_rng_state(own)

    def wait(self) -> None:
        """Until the other ranks are through with their searches."""
        while not self._meet(_NO_SEARCH):
            pass

    def search(self, rounds: rng.Rounds) -> tuple[list[int], int]:
        """`rounds.count_rejected` for the whole draw, and how many ranks shared the work."""
        numel = rounds.draw.numel
        if not self._peers or numel < _MIN_SHARED or threading.get_ident() != self._thread:
            return _count(rounds, 0, numel).tolist(), 1
        start, stop = (numel * part // self._ranks for part in (self._rank, self._rank + 1))
        own, number = _count(rounds, start, stop), short_hash(rounds.digest())
        with torch_ops.plain_torch(), self._peers.uninterrupted():
            if self._meet(1 + number):
                counts = self._peers.reduce(torch.from_numpy(own), dist.ReduceOp.SUM)
                return counts.tolist(), self._ranks
        # The others have searched something else, such as experts of their own.
        return (_count(rounds, 0, start) + own + _count(rounds, stop, numel)).tolist(), 1

    def _meet(self, number: int) -> bool:
        """Whether all ranks came with this number."""
        if self._failure_of_another is not None:  # the block caught it, but the others have left
            raise self._failure_of_another
        ballot = Ballot(number)
        with self._peers.uninterrupted():
            try:
                self._peers.count(ballot)
            except RuntimeError as error:
                self._failure_of_another = error
                raise
        return ballot.is_unanimous


def _count(rounds: rng.Rounds, start: int, stop: int) -> np.ndarray:
    if stop - start < _MIN_SHARED or (threads := default_threads()) == 1:
        return rounds.count_rejected(start, stop)
    with ThreadPoolExecutor(threads, "paraminit") as pool:
        return rounds.count_rejected(start, stop, pool.map)
