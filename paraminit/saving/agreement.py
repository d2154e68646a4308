"""Check that the ranks hold one model before anything is written. Otherwise all ranks raise.

Several ranks may hold the same part of a tensor. If an engine or a mesh declares them replicas,
only the first replica supplies the part. Each remaining rank sends a *claim* for its part. Ranks
that claim the same part must have equal values: lazy tensors are compared by how they were recorded
and by the checkpoints that they read, and real tensors by a checksum. Finally, the distinct claims
must cover each tensor exactly once.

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
        ("tensor", np.int32),  # the tensor's index in the merged listing
        ("piece", np.int64),  # a hash of the key and the piece
        ("part", np.int64),  # a hash of the key, the piece and this rank's views
        ("numel", np.int64),
        ("origin", np.int64),  # a hash of a lazy tensor's recording, or 0
        ("origin_is_proof", np.bool_),  # whether an equal origin means equal values
        ("stored", np.int64),  # a hash of the piece and of its checkpoint tensors' forms
        ("place", np.int64),  # a hash of where those checkpoint tensors lie, or 0 without any
    ]
)


class _Summary(NamedTuple):
    """A rank's first message: its arguments, hashes of its listing and parts, and lent values.

    `lent` has the scales and codes that other ranks need for decoding: see `Borrowing`.
    """

    arguments: Mapping[str, object]
    listing: int
    parts: np.ndarray
    lent: Any


class Agreement:
    """The check that all ranks save one model. Only `reach` communicates.

    Attributes:
        listing: After `reach`, the tensors of all ranks. Pipeline stages each have their own.
        metadata: After `reach`, the metadata for the index file.
    """

    def __init__(self, contents: Contents, peers: Peers) -> None:
        self.listing, self.metadata = listing_of(contents), dict(contents.metadata or {})
        self.shares, self._stage, self._peers = shares_of(contents), contents.stage, peers
        self._borrowing = Borrowing(contents.stored)
        self._local_claims = np.array(
            [_claim(share) for share in self.shares] if peers else [], _CLAIM
        )
        self._lent = self._borrowing.to_lend() if peers else []
        self._claims = self._local_claims[:0]
        self._first_claims = self._local_claims[:0]

    def reach(self, arguments: Mapping[str, object]) -> None:
        """Compare the ranks, and decide which rank supplies each part. All ranks must call it."""
        if not self._peers:
            return
        local_summary = _Summary(
            arguments, short_hash(self.listing), self._local_claims["part"].copy(), self._lent
        )
        summaries = dict(sorted(self._peers.gather(local_summary).items()))
        _check_arguments({rank: summary.arguments for rank, summary in summaries.items()})
        first = min(
            rank for rank, summary in summaries.items() if summary.listing == local_summary.listing
        )
        is_first = first == launcher.rank()
        firsts = self._peers.gather((self.listing, self._stage) if is_first else None)
        self.listing = _merged({rank: firsts[rank][0] for rank in sorted(firsts)})
        pipeline = {rank: firsts[rank][1] for rank in sorted(firsts)}
        stages.check_configs(pipeline)
        with self._peers.together():
            self._borrowing.borrow([summary.lent for summary in summaries.values()])
            numbers = {name: number for number, name in enumerate(self._names())}
            self._local_claims["tensor"] = [numbers[share.stem, share.key] for share in self.shares]
            leads = ~self._has_earlier_replica(
                {rank: summary.parts for rank, summary in summaries.items()}
            )
        del summaries
        self._claims = joined(self._peers.gather(self._local_claims[leads]))
        self._first_claims = self._claims[np.unique(self._claims["part"], return_index=True)[1]]
        self._check_origins()
        self._check_checkpoints(leads)
        self._check_values(leads)
        self._check_coverage()
        if len(pipeline) > 1 and (count := stages.count_parameters(pipeline)):
            self.metadata["total_parameters"] = count - self._drop_repeated_ties(pipeline)

    def supplied_to(self, writer: int) -> list[Share]:
        """Return the shares that this rank supplies to the files of `writer`.

        The writer supplies each part that it has claimed. Any other part comes from the first rank
        that has claimed it.
        """
        if not self._peers:
            return self.shares
        supplied = self._claimed_by(writer, self._claims)
        if (rank := launcher.rank()) != writer:
            supplied = ~supplied & self._claimed_by(rank, self._first_claims)
        return [self.shares[index] for index in supplied.nonzero()[0]]

    def _claimed_by(self, rank: int, claims: np.ndarray) -> np.ndarray:
        """Return, for each of this rank's shares, whether `rank` has a claim on the same part."""
        return np.isin(self._local_claims["part"], claims["part"][claims["rank"] == rank])

    def _drop_repeated_ties(self, pipeline: dict[int, stages.PipelineStage]) -> int:
        """Drop from the listing each tied weight that repeats another pipeline stage's.

        Return the number of elements dropped. Copies whose values have diverged in training are all
        kept. All ranks must call it.
        """
        if not (ties := stages.ties_across(pipeline)):
            return 0
        sums = self._checksums({*ties, *ties.values()})
        forms = self.listing["model"]
        repeated = [
            key for key, to in ties.items() if (forms[key], sums[key]) == (forms[to], sums[to])
        ]
        return sum(torch.Size(forms.pop(key)[0]).numel() for key in repeated)

    def _checksums(self, keys: set[str]) -> dict[str, int]:
        """Return the checksum of each whole tensor in `keys`. All ranks must call it.

        Each part is summed by the first rank that has claimed it.
        """
        firsts = self._claimed_by(launcher.rank(), self._first_claims)
        local_sums = dict.fromkeys(keys, 0)
        with self._peers.together():
            for share, is_first in zip(self.shares, firsts, strict=True):
                if is_first and share.key in keys:
                    local_sums[share.key] += _checksum(share)
        everyone = self._peers.gather(local_sums).values()
        return {key: sum(sums[key] for sums in everyone) % MODULUS for key in keys}

    def _has_earlier_replica(self, parts: dict[int, np.ndarray]) -> np.ndarray:
        """Return, for each share, whether a declared replica before this rank holds it too."""
        rank, follows = launcher.rank(), np.zeros(len(self.shares), bool)
        shares_by_replicas: dict[tuple[int, ...] | None, list[int]] = {}
        for index, share in enumerate(self.shares):
            for ranks in _declared_replicas(share):
                shares_by_replicas.setdefault(ranks, []).append(index)
        for ranks, indices in shares_by_replicas.items():
            ranks = tuple(parts) if ranks is None else ranks
            if earlier := [parts[other] for other in ranks[: ranks.index(rank)]]:
                follows[indices] |= np.isin(
                    self._local_claims["part"][indices], np.concatenate(earlier)
                )
        return follows

    def _check_origins(self) -> None:
        """Raise if ranks have recorded the same lazy tensor in different ways."""
        lazy = self._claims[self._claims["origin"] != 0]
        if (differing := lazy[differs_within(lazy["piece"], lazy["origin"])]).size:
            raise RankMismatchError(
                f"{self._describe(differing)} are lazy, and ranks would give them different "
                "values. Use one seed and one checkpoint on every rank, or call "
                "paraminit.materialize first. Pipeline stages need the names that their modules "
                "have in the whole model."
            )

    def _check_checkpoints(self, leads: np.ndarray) -> None:
        """Raise if the ranks' lazy tensors read different checkpoints. All ranks must call it.

        An origin covers only a sample of a checkpoint, so copies of a checkpoint are compared in
        full. `leads` marks the shares that this rank has claimed.
        """
        with self._peers.together() as ballot:
            sources = [_checkpoint_tensors(self.shares[index]) for index in leads.nonzero()[0]]
            differing = unequal_copies(self._claims, sources, self._peers, ballot)
        if differing.size:
            raise RankMismatchError(
                f"{self._describe(differing)} come from checkpoints that differ between the ranks. "
                "Nothing was saved. Give every rank the same weights."
            )

    def _check_values(self, leads: np.ndarray) -> None:
        """Compare checksums of the parts that several ranks claim. All ranks must call it.

        A part is skipped if its origins already prove that the values are equal.
        """
        parts, counts = np.unique(self._claims["part"], return_counts=True)
        unproved = self._claims["part"][~self._claims["origin_is_proof"]]
        if not (contested := np.intersect1d(parts[counts > 1], unproved)).size:
            return
        with self._peers.together():
            indices = (leads & np.isin(self._local_claims["part"], contested)).nonzero()[0]
            local_sums = np.array([_checksum(self.shares[index]) for index in indices], np.int64)
        sums, claims = joined(self._peers.gather(local_sums)), self._claims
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
        """Raise unless the distinct claims add up to the size of each tensor."""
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


def _checkpoint_tensors(share: Share) -> list[Source]:
    return [source for tensor in share.made_from for source in tensor.checkpoint_sources]


def _claim(share: Share) -> tuple[int, ...]:
    """Return the row of `_CLAIM` for `share`. `Agreement.reach` fills in the tensor's index."""
    piece = share.stem, share.key, share.piece
    origins = [tensor.origin for tensor in share.made_from]
    origin = short_hash(origins) if origins and None not in origins else 0
    is_proof = bool(origin) and all(tensor.origin_is_proof for tensor in share.made_from)
    numel = sum(view.numel for view in share.views)
    place = place_of(sources := _checkpoint_tensors(share))
    stored = short_hash((piece, [(tuple(source.shape), source.dtype) for source in sources]))
    part = short_hash((piece, share.views))
    return launcher.rank(), 0, short_hash(piece), part, numel, origin, is_proof, stored, place


def _declared_replicas(share: Share) -> set[tuple[int, ...] | None]:
    """Return each group of ranks that is declared to hold the same values for `share`.

    None stands for all ranks. It is used for buffers, such as running statistics, which are
    expected to differ and so are not compared.
    """
    if parameters := [tensor for tensor in share.made_from if tensor.is_parameter]:
        return {r for r in parameters[0].replicas if all(r in p.replicas for p in parameters)}
    return {ranks for tensor in share.made_from for ranks in tensor.replicas} or {None}


def _checksum(share: Share) -> int:
    total, dtype = 0, share.flat.dtype
    for view in share.views:
        for part, _ in Piece(view, view).chunks(_CHECKED_BYTES // dtype.itemsize):
            share.read(part, values := torch.empty(part.shape, dtype=dtype, device="cpu"))
            total += checksum(Placed(values, part))
    return signed(total % MODULUS)


def _check_arguments(arguments: dict[int, Mapping[str, object]]) -> None:
    (first, expected), *others = arguments.items()
    for rank, actual in others:
        for name in expected:
            if actual[name] != expected[name]:
                raise RankMismatchError(
                    f"{name} is {expected[name]} on rank {first}, but {actual[name]} on rank "
                    f"{rank}. Pass the same arguments on every rank."
                )


def _merged(listings: dict[int, Listing]) -> Listing:
    """Merge the ranks' listings. Raise if one key has two different shapes or dtypes."""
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
