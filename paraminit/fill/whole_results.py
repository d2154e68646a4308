"""Check that ranks which ran an operator on the same whole tensors got the same bits.

Equal recordings do not guarantee that. `orthogonal_` or a matrix product rounds differently with
another number of threads, or on a CPU for which BLAS takes another path.
"""

import hashlib
from collections.abc import Sequence

import torch

from paraminit import tape
from paraminit.base.digests import short_hash
from paraminit.errors import RankMismatchError
from paraminit.managed.targets import Target
from paraminit.ranks.checksum import Placed, checksum
from paraminit.ranks.peers import Peers


class WholeResults:
    """The checksums of the outputs of the operators that this rank replayed on whole tensors."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._of_call: dict[object, list[int]] = {}
        # The keys are the tensor's name, the operator, and a digest of all that went into the call.
        self._sums: dict[tuple[str, str, bytes], int] = {}

    def note(self, call: object, outputs: Sequence[torch.Tensor]) -> None:
        """Record the checksums of a replayed call's outputs."""
        if self._peers and call not in self._of_call:
            self._of_call[call] = [checksum(Placed.whole(output)) for output in outputs]

    def number(self, targets: list[Target]) -> int:
        """Return a hash that is equal on ranks that got the same bits from the same operators."""
        if self._of_call:
            for target in targets:
                if target.is_pending:
                    self._add(target.name, tape.History(target.local))
        return short_hash(self._sums)

    def compare(self) -> None:
        """Raise on every rank if two ranks got different bits from the same recording.

        All ranks must call it.
        """
        first: dict[tuple[str, str, bytes], tuple[int, int, int]] = {}
        everyone = self._peers.gather((self._sums, torch.get_num_threads()))
        for rank, (sums, threads) in sorted(everyone.items()):
            for key, bits in sums.items():
                other, other_bits, other_threads = first.setdefault(key, (rank, bits, threads))
                if bits != other_bits:
                    raise RankMismatchError(
                        f"{key[0]} comes from {key[1]}, which gave other bits on rank {rank} "
                        f"({threads} torch threads) than on rank {other} ({other_threads}). Call "
                        "torch.set_num_threads with one number on every rank. On unlike CPUs, "
                        "also set MKL_CBWR=COMPATIBLE."
                    )

    def _add(self, name: str, history: tape.History) -> None:
        """Add the checksums of the replayed calls in one tensor's history to `_sums`."""
        ran = [
            (n, result)
            for n, result in enumerate(history.results())
            if result.call in self._of_call
        ]
        if not ran:
            return
        recorded = b"".join([history.digest(), *(p.digest() for p in history.positions)])
        for number, result in sorted(ran, key=lambda pair: pair[1].time):  # blame the earliest
            digest = hashlib.sha256(b"%b%d" % (recorded, number)).digest()[:16]
            self._sums[name, result.call.label, digest] = self._of_call[result.call][result.index]
