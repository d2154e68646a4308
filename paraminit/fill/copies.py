"""Check that ranks which read a tensor from a checkpoint would read the same values.

A "place" identifies the bytes that a rank reads (`Source.place`). Ranks that read from the same
place need no further proof. There may be several places, such as a copy on each node. Then the
ranks of each place share the work of computing its checksum, and the totals must be equal. So each
copy is read only once.
"""

import secrets
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import TypeVar

import numpy as np
import torch

from paraminit._compat import torch_ops
from paraminit.base.boxes import boxes_of_range, shape_of
from paraminit.base.digests import short_hash
from paraminit.base.source import Source
from paraminit.base.views import View
from paraminit.loading.outcome import loaded_note
from paraminit.managed.targets import Target
from paraminit.ranks import launcher
from paraminit.ranks.checksum import MODULUS, Placed, checksum
from paraminit.ranks.peers import Ballot, Peers
from paraminit.tape.provenance import sources_in
from paraminit.weights.identity import checkpoint_tensors

Key = TypeVar("Key", bound=Hashable)
_CHUNK_BYTES = 8 << 20
# A claim says that `rank` reads the checkpoint tensors with the id `stored` from `place`.
_CLAIM = np.dtype([("rank", np.int32), ("stored", np.int64), ("place", np.int64)])


def checkpoint_sources(target: Target) -> list[Source]:
    """Return the checkpoint tensors that `target` gets its values from.

    Those are the tensors in its recording, and any that were loaded into it since the last
    `materialize`.
    """
    note = loaded_note(target)
    recorded = checkpoint_tensors(sources_in(target.local)) if target.is_pending else ()
    loaded = note.stored if note else ()
    return list({id(source): source for source in (*recorded, *loaded)}.values())


def place_of(sources: Sequence[Source]) -> int:
    """Return a hash that is equal on two ranks only if they read the same bytes, or 0 if none.

    A source that cannot say where it lies, such as one in memory, gets a unique place.
    """
    places = [source.place or secrets.token_hex(16) for source in sources]
    return short_hash(places) if places else 0


def unequal_keys(
    readings: Mapping[Key, Sequence[Source]], peers: Peers, ballot: Ballot
) -> Collection[Key]:
    """Return the keys whose sources have different values on different ranks.

    All ranks must call it, inside the `peers.together()` that gave `ballot`. All get the same keys.
    """
    keys = {short_hash(key): key for key in readings}
    local_claims = [
        (launcher.rank(), short_hash(key), place_of(sources)) for key, sources in readings.items()
    ]
    with peers.collectives(ballot):
        claims = joined(peers.gather(np.array(local_claims, _CLAIM)))
    if not (unequal := unequal_copies(claims, list(readings.values()), peers, ballot)).size:
        return ()
    known = [keys[number] for number in unequal["stored"].tolist() if number in keys]
    with peers.collectives(ballot):
        everyone = peers.gather(known)
    return dict.fromkeys(key for rank in sorted(everyone) for key in everyone[rank])


def unequal_copies(
    claims: np.ndarray, own: Sequence[Sequence[Source]], peers: Peers, ballot: Ballot
) -> np.ndarray:
    """Return one claim for each copy that differs from the first copy with the same `stored`.

    All ranks must call it, inside the `peers.together()` that gave `ballot`.

    Args:
        claims: All ranks' claims, in order of `rank`. Claims with the same `stored` should read
            the same values, and `place` comes from `place_of`.
        own: The sources of each of this rank's claims.
    """
    is_reading = claims["place"] != 0
    reading = claims[is_reading]
    kinds = reading["stored"][differs_within(reading["stored"], reading["place"])]
    in_doubt = is_reading & np.isin(claims["stored"], kinds)
    if not in_doubt.any():
        return claims[:0]
    own = [own[index] for index in in_doubt[claims["rank"] == launcher.rank()].nonzero()[0]]
    claims = claims[in_doubt]
    # A copy is one pair of `stored` and `place`. Each rank that reads a copy sums one part of it,
    # and `turn` says which part.
    _, first, copy, readers = np.unique(
        claims[["stored", "place"]], return_index=True, return_inverse=True, return_counts=True
    )
    order, turn = np.argsort(copy, kind="stable"), np.empty(len(claims), np.int64)
    turn[order] = np.arange(len(claims)) - (np.cumsum(readers) - readers)[copy[order]]
    rows, summed = (claims["rank"] == launcher.rank()).nonzero()[0], _SumCache()
    sums = [
        summed.of(sources, int(turn[row]), int(readers[copy[row]]))
        for sources, row in zip(own, rows, strict=True)
    ]
    totals = np.zeros(len(first), np.uint64)
    with peers.collectives(ballot):
        np.add.at(totals, copy, joined(peers.gather(np.array(sums, np.uint64))))
    return claims[first][differs_within(claims["stored"][first], totals)]


def joined(by_rank: dict[int, np.ndarray]) -> np.ndarray:
    """Concatenate the ranks' arrays in order of rank."""
    return np.concatenate([by_rank[rank] for rank in sorted(by_rank)])


def differs_within(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return, for each value, whether it differs from the first value of its group."""
    _, first, group = np.unique(groups, return_index=True, return_inverse=True)
    return values != values[first][group]


class _SumCache:
    """A cache of partial checksums, since many experts may read one checkpoint tensor."""

    def __init__(self) -> None:
        self._sums: dict[tuple[int, int, int], int] = {}

    def of(self, sources: Sequence[Source], part: int, parts: int) -> int:
        """Return the combined checksum of stretch number `part` of each source."""
        total = 0
        for number, source in enumerate(sources):
            if (key := (id(source), part, parts)) not in self._sums:
                self._sums[key] = _partial_sum(source, part, parts)
            total += (2 * number + 1) * self._sums[key]  # so that the order counts
        return total % MODULUS


def _partial_sum(source: Source, part: int, parts: int) -> int:
    """Return the checksum of one of `parts` equal stretches of `source`.

    The checksums of all stretches add up to the source's checksum, modulo 2**64.
    """
    numel, step = source.shape.numel(), _CHUNK_BYTES // source.dtype.itemsize
    first, end, total = numel * part // parts, numel * (part + 1) // parts, 0
    with torch_ops.plain_torch():
        for start in range(first, end, step):
            for box in boxes_of_range(source.shape, start, min(start + step, end)):
                values = torch.empty(shape_of(box), dtype=source.dtype, device="cpu")
                source.read(box, values)
                total += checksum(Placed(values, View.contiguous(source.shape).box(box)))
    return total % MODULUS
