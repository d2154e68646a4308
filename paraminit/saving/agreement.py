"""Before anything is written, the ranks prove that they hold one model, or all of them raise.

Several ranks may hold the same part of a tensor. If an engine or a mesh declares them replicas, the
first one speaks for all. Otherwise their values must be equal: lazy tensors are compared by how
they were recorded and by the checkpoints that they read, and real ones by a checksum. Each rank
left with a part then claims it, and the claims must add up to each tensor exactly once.

Ranks exchange hashes in arrays, since a job may have thousands of ranks and of tensors.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from paraminit.base.digests import short_hash
from paraminit.base.source import Source
from paraminit.base.views import Piece
from paraminit.errors import RankMismatchError
from paraminit.fill.copies import differs_within, joined, place_of, unequal_copies
from paraminit.managed.laziness import some_of
from paraminit.ranks import launcher
from paraminit.ranks.checksum import MODULUS, Placed, checksum, signed
from paraminit.ranks.peers import Peers
from paraminit.saving import stages
from paraminit.saving.contents import Contents
from paraminit.saving.files import Listing
from paraminit.saving.local_tensors import Borrowing
from paraminit.saving.shares import Share, listing_of, shares_of

_CHECKED_BYTES = 8 << 20
_CLAIM = np.dtype(
    [
        ("rank", np.int32),
        ("tensor", np.int32),  # its number in the listing of all ranks
        ("piece", np.int64),  # a hash of the key and the piece
        ("part", np.int64),  # a hash of those and of this rank's views
        ("numel", np.int64),
        ("origin", np.int64),  # a hash of a lazy tensor's recording, or 0
        ("origin_is_proof", np.bool_),  # whether an equal origin means equal values
        ("stored", np.int64),  # a hash of the piece, and the forms of the stored tensors it reads
        ("place", np.int64),  # a hash of where those lie, or 0 if there are none
    ]
)


class _Summary(NamedTuple):
    arguments: Mapping[str, object]
    listing: int
    parts: np.ndarray
    lent: Any


class Agreement:
    """Made on each rank alone. `reach` is the collective.

    Attributes:
        listing: After `reach`, the tensors of all ranks. Pipeline stages each have their own.
        metadata: After `reach`, what the index says of them.
    """

    def __init__(self, contents: Contents, peers: Peers) -> None:
        self.listing, self.metadata = listing_of(contents), dict(contents.metadata or {})
        self.shares, self._stage, self._peers = shares_of(contents), contents.stage, peers
        self._borrowing = Borrowing(contents.stored)
        self._own = np.array([_claim(share) for share in self.shares] if peers else [], _CLAIM)
        self._lent = self._borrowing.to_lend() if peers else []
        self._claims = self._own[:0]
        self._first_claims = self._own[:0]

    def reach(self, arguments: Mapping[str, object]) -> None:
        if not self._peers:
            return
        own = _Summary(arguments, short_hash(self.listing), self._own["part"].copy(), self._lent)
        summaries = dict(sorted(self._peers.gather(own).items()))
        _check_arguments({rank: summary.arguments for rank, summary in summaries.items()})
        first = min(rank for rank, summary in summaries.items() if summary.listing == own.listing)
        is_first = first == launcher.rank()
        firsts = self._peers.gather((self.listing, self._stage) if is_first else None)
        self.listing = _merged({rank: firsts[rank][0] for rank in sorted(firsts)})
        pipeline = {rank: firsts[rank][1] for rank in sorted(firsts)}
        stages.check_configs(pipeline)
        with self._peers.together():
            self._borrowing.borrow([summary.lent for summary in summaries.values()])
            numbers = {name: number for number, name in enumerate(self._names())}
            self._own["tensor"] = [numbers[share.stem, share.key] for share in self.shares]
            leads = ~self._follows({rank: summary.parts for rank, summary in summaries.items()})
        del summaries
        self._claims = joined(self._peers.gather(self._own[leads]))
        self._first_claims = self._claims[np.unique(self._claims["part"], return_index=True)[1]]
        self._check_origins()
        self._check_checkpoints(leads)
        self._check_values(leads)
        self._check_coverage()
        if len(pipeline) > 1 and (count := stages.count_parameters(pipeline)):
            self.metadata["total_parameters"] = count - self._drop_repeated_ties(pipeline)

    def supplied_to(self, writer: int) -> list[Share]:
        """The shares that this rank supplies to `writer`. A writer uses its own where it can."""
        if not self._peers:
            return self.shares
        supplied = self._claimed_by(writer, self._claims)
        if (rank := launcher.rank()) != writer:
            supplied = ~supplied & self._claimed_by(rank, self._first_claims)
        return [self.shares[index] for index in supplied.nonzero()[0]]

    def _claimed_by(self, rank: int, claims: np.ndarray) -> np.ndarray:
        """For each of this rank's shares, whether `rank` has one of `claims` on the same part."""
        return np.isin(self._own["part"], claims["part"][claims["rank"] == rank])

    def _drop_repeated_ties(self, pipeline: dict[int, stages.PipelineStage]) -> int:
        """Returns the number of elements dropped. Copies that have trained apart are all kept."""
        if not (ties := stages.ties_across(pipeline)):
            return 0
        sums = self._checksums({*ties, *ties.values()})
        forms = self.listing["model"]
        repeated = [
            key for key, to in ties.items() if (forms[key], sums[key]) == (forms[to], sums[to])
        ]
        return sum(torch.Size(forms.pop(key)[0]).numel() for key in repeated)

    def _checksums(self, keys: set[str]) -> dict[str, int]:
        """Of whole tensors. Each part is summed by the first rank that has claimed it."""
        firsts = self._claimed_by(launcher.rank(), self._first_claims)
        own = dict.fromkeys(keys, 0)
        with self._peers.together():
            for share, is_first in zip(self.shares, firsts, strict=True):
                if is_first and share.key in keys:
                    own[share.key] += _checksum(share)
        everyone = self._peers.gather(own).values()
        return {key: sum(sums[key] for sums in everyone) % MODULUS for key in keys}

    def _follows(self, parts: dict[int, np.ndarray]) -> np.ndarray:
        """For each share, whether a declared replica that comes before this rank has it too."""
        rank, follows = launcher.rank(), np.zeros(len(self.shares), bool)
        shares_by_replicas: dict[tuple[int, ...] | None, list[int]] = {}
        for index, share in enumerate(self.shares):
            for ranks in _declared_replicas(share):
                shares_by_replicas.setdefault(ranks, []).append(index)
        for ranks, indices in shares_by_replicas.items():
            ranks = tuple(parts) if ranks is None else ranks
            if earlier := [parts[other] for other in ranks[: ranks.index(rank)]]:
                follows[indices] |= np.isin(self._own["part"][indices], np.concatenate(earlier))
        return follows

    def _check_origins(self) -> None:
        lazy = self._claims[self._claims["origin"] != 0]
        if (differing := lazy[differs_within(lazy["piece"], lazy["origin"])]).size:
            raise RankMismatchError(
                f"{self._describe(differing)} are lazy, and ranks would give them different "
                "values. Use one seed and one checkpoint on every rank, or call "
                "paraminit.materialize first. Pipeline stages need the names that their modules "
                "have in the whole model."
            )

    def _check_checkpoints(self, leads: np.ndarray) -> None:
        """An origin has only a sample of a checkpoint, so copies are compared as a whole."""
        with self._peers.together() as ballot:
            own = [_stored_in(self.shares[index]) for index in leads.nonzero()[0]]
            differing = unequal_copies(self._claims, own, self._peers, ballot)
        if differing.size:
            raise RankMismatchError(
                f"{self._describe(differing)} come from checkpoints that differ between the ranks. "
                "Nothing was saved. Give every rank the same weights."
            )

    def _check_values(self, leads: np.ndarray) -> None:
        parts, counts = np.unique(self._claims["part"], return_counts=True)
        unproved = self._claims["part"][~self._claims["origin_is_proof"]]
        if not (contested := np.intersect1d(parts[counts > 1], unproved)).size:
            return
        with self._peers.together():
            indices = (leads & np.isin(self._own["part"], contested)).nonzero()[0]
            own = np.array([_checksum(self.shares[index]) for index in indices], np.int64)
        sums, claims = joined(self._peers.gather(own)), self._claims
        claims = claims[np.isin(claims["part"], contested)]
        if (differing := claims[differs_within(claims["part"], sums)]).size:
            raise RankMismatchError(
                f"Ranks hold different values under one name: {self._describe(differing)}. Nothing "
                "was saved. If those are different tensors, such as each rank's own experts or "
                "pipeline stage, give them the names that they have in the whole model, or make "
                "them DTensors. If they are copies, pass the DDP or DeepSpeed wrapper, or "
                "broadcast the ones to keep before saving."
            )

    def _check_coverage(self) -> None:
        forms = [form for forms in self.listing.values() for form in forms.values()]
        claimed = np.zeros(len(forms), np.int64)
        np.add.at(claimed, self._first_claims["tensor"], self._first_claims["numel"])
        wrong = (claimed != [torch.Size(shape).numel() for shape, _ in forms]).nonzero()[0]
        if wrong.size:
            names = self._names()
            raise RankMismatchError(
                f"The ranks' shards of {some_of([names[number][1] for number in wrong])} do not "
                "add up to one tensor. Tensors of one name must be sharded in the same way on "
                "every rank that has them."
            )

    def _names(self) -> list[tuple[str, str]]:
        return [(stem, key) for stem, forms in self.listing.items() for key in forms]

    def _describe(self, claims: np.ndarray) -> str:
        names, rank = self._names(), claims["rank"][0]
        keys = [names[number][1] for number in dict.fromkeys(claims["tensor"].tolist())]
        return f"{some_of(keys)} ({len(keys)} in all, as on rank {rank})"


def _stored_in(share: Share) -> list[Source]:
    return [source for held in share.made_from for source in held.stored_tensors]


def _claim(share: Share) -> tuple[int, ...]:
    piece = share.stem, share.key, share.piece
    origins = [held.origin for held in share.made_from]
    origin = short_hash(origins) if origins and None not in origins else 0
    is_proof = bool(origin) and all(held.origin_is_proof for held in share.made_from)
    numel = sum(view.numel for view in share.views)
    place = place_of(sources := _stored_in(share))
    stored = short_hash((piece, [(tuple(each.shape), each.dtype) for each in sources]))
    part = short_hash((piece, share.views))
    return launcher.rank(), 0, short_hash(piece), part, numel, origin, is_proof, stored, place


def _declared_replicas(share: Share) -> set[tuple[int, ...] | None]:
    """None stands for all ranks: buffers such as running statistics are expected to differ."""
    if parameters := [held for held in share.made_from if held.is_parameter]:
        return {r for r in parameters[0].replicas if all(r in p.replicas for p in parameters)}
    return {ranks for held in share.made_from for ranks in held.replicas} or {None}


def _checksum(share: Share) -> int:
    total, dtype = 0, share.flat.dtype
    for view in share.views:
        for part, _ in Piece(view, view).chunks(_CHECKED_BYTES // dtype.itemsize):
            share.read(part, values := torch.empty(part.shape, dtype=dtype, device="cpu"))
            total += checksum(Placed(values, part))
    return signed(total % MODULUS)


def _check_arguments(arguments: dict[int, Mapping[str, object]]) -> None:
    (first, expected), *others = arguments.items()
    for rank, given in others:
        for name in (name for name in expected if given[name] != expected[name]):
            raise RankMismatchError(
                f"{name} is {expected[name]} on rank {first}, but {given[name]} on rank {rank}. "
                "Pass the same arguments on every rank."
            )


def _merged(listings: dict[int, Listing]) -> Listing:
    merged: Listing = {}
    first_ranks: dict[tuple[str, str], int] = {}
    for rank, listing in listings.items():
        for stem, forms in listing.items():
            known = merged.setdefault(stem, {})
            for key, form in forms.items():
                first = first_ranks.setdefault((stem, key), rank)
                if known.setdefault(key, form) != form:
                    raise RankMismatchError(
                        f"{key} is {known[key]} on rank {first}, but {form} on rank {rank}. Give "
                        "pipeline stages the names that they have in the whole model."
                    )
    return merged
