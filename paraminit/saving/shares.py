"""Which rank writes which values. Ranks exchange descriptions, and stored weights' scales."""

import hashlib
import warnings
from collections.abc import Iterator

import numpy as np
import torch

from paraminit import tape
from paraminit._compat.frames import depth_of_caller
from paraminit.errors import RankMismatchError
from paraminit.managed.laziness import some_of
from paraminit.ranks import launcher
from paraminit.ranks.peers import Peers
from paraminit.saving.held import Held, HeldStored
from paraminit.saving.stand_in import StandIn
from paraminit.tape.geometry import IrregularOverlap, Piece, View, coalesce, intersect
from paraminit.weights.checkpoint import MemoryTensor

Form = tuple[tuple[int, ...], torch.dtype]
Listing = dict[str, dict[str, Form]]
"""Each tensor's shape and dtype, by file and key."""

CHUNK_BYTES = 16 << 20


class Shares:
    """Made on each rank alone. `agree` is the collective.

    Attributes:
        listing: After `agree`, the tensors of all ranks: pipeline stages each have their own.
    """

    def __init__(self, stand_in: StandIn | None, listing: Listing, peers: Peers) -> None:
        self.listing, self._peers = listing, peers
        self._held = [*stand_in.parameters, *stand_in.buffers] if stand_in and peers else []
        self._buffers = set(stand_in.buffers if stand_in else ())
        self._keys = np.array([_keys(held) for held in self._held], np.int64).reshape(-1, 4)
        lent = [pair for each in stand_in.stored for pair in each.to_lend()] if stand_in else []
        self._lent = [(held.name, box, held.values(box)) for held, box in lent]
        self._first: dict[tuple[str, str], int] = {}

    def agree(self) -> None:
        if not self._peers:
            return
        rank, own = launcher.rank(), _hash(self.listing)
        told = dict(sorted(self._peers.gather((own, self._keys, self._lent)).items()))
        is_first = rank == min(other for other, (listing, *_) in told.items() if listing == own)
        listings = self._peers.gather(self.listing if is_first else None)
        with self._peers.together():
            self._merge(dict(sorted(listings.items())))
            self._find_replicas({other: keys for other, (_, keys, _) in told.items()})
            self._borrow([part for _, _, lent in told.values() for part in lent])

    def chunks(self, file: str, key: str, flat: torch.Tensor) -> Iterator[View]:
        """The parts of the flattened tensor that this rank writes."""
        limit = CHUNK_BYTES // flat.element_size()
        copies = tape.copies_of(flat) if tape.is_pending(flat) else None
        if copies is None or not all(isinstance(s, Held | HeldStored) for s, _ in copies):
            if self._first.get((file, key), launcher.rank()) == launcher.rank():
                whole = View.flat(len(flat))
                yield from (part.target for part in Piece(whole, whole).chunks(limit))
            return
        # Starting from the key spreads tensors of one chunk over the replicas.
        for turn, (source, piece) in enumerate(copies, _hash(key)):
            assert isinstance(source, Held | HeldStored)
            if source.replica is not None:
                number, count = source.replica
                for view in _held_targets(source, piece, key):
                    for part in Piece(view, view).chunks(limit):
                        turn += 1
                        if turn % count == number:
                            yield part.target

    def _merge(self, listings: dict[int, Listing]) -> None:
        self.listing = {}
        for rank, listing in listings.items():
            for file, key, form in ((f, *item) for f in listing for item in listing[f].items()):
                first = self._first.setdefault((file, key), rank)
                if (known := self.listing.setdefault(file, {}).setdefault(key, form)) != form:
                    raise RankMismatchError(
                        f"{key} is {known} on rank {first}, but {form} on rank {rank}. Give "
                        "pipeline stages the names that they have in the whole model."
                    )

    def _find_replicas(self, told: dict[int, np.ndarray]) -> None:
        before, count = np.zeros((2, len(self._held)), np.int64)
        drifted, clashes = np.zeros((2, len(self._held)), bool)
        for rank, theirs in told.items():
            name, recipe, boxes, values = (
                np.isin(self._keys[:, n], theirs[:, n]) for n in range(4)
            )
            count += boxes
            before += boxes & (rank < launcher.rank())
            drifted |= boxes & ~values
            clashes |= name & ~recipe
        if names := [held.name for held, clash in zip(self._held, clashes, strict=True) if clash]:
            raise RankMismatchError(
                f"{some_of(names)} are lazy, and ranks would give them different values. Use one "
                "seed and one checkpoint on every rank, or call paraminit.materialize first."
            )
        for n, held in enumerate(self._held):
            # Buffers such as running statistics differ as a matter of course.
            if drifted[n] or held in self._buffers:
                held.replica = None if before[n] else (0, 1)
            else:
                held.replica = int(before[n]), int(count[n])
        differing = (held for held, differs in zip(self._held, drifted, strict=True) if differs)
        if names := [held.name for held in differing if held not in self._buffers]:
            warnings.warn(
                f"Ranks hold different values of {len(names)} parameter(s) under one name "
                f"({some_of(names)}), and only the first rank's are saved. If those are a rank's "
                "own experts, make them DTensors or give them distinct names.",
                stacklevel=depth_of_caller(),
            )

    def _borrow(self, lent: list[tuple[str, tape.Region, torch.Tensor]]) -> None:
        by_name = {held.name: held for held in self._held}
        for name, box, values in lent:
            if (held := by_name.get(name)) and box not in (
                *held.boxes,
                *(b for b, _ in held.borrowed),
            ):
                held.borrowed.append((box, MemoryTensor(values, name)))


def _held_targets(source: Held | HeldStored, piece: Piece, key: str) -> Iterator[View]:
    """Where the values of `piece` go, as far as this rank holds them."""
    for box in source.boxes:
        try:
            hits, _ = intersect(piece, coalesce(View.contiguous(source.shape).box(box))[0])
        except IrregularOverlap:
            raise ValueError(
                f"{key} is stored in an order that cuts across this rank's shard in thousands of "
                "places. Shard it on its first dimension."
            ) from None
        yield from (coalesce(hit.piece.target)[0] for hit in hits)


def _keys(held: Held) -> list[int]:
    """Equal on the ranks with the same name; and recipe; and boxes; and values there."""
    place = held.name, held.boxes
    recipe = held.recipe() if held.boxes else None
    name = held.name if held.boxes else place
    return [_hash(name), _hash((name, recipe)), _hash(place), _hash((place, held.checksums()))]


def _hash(value: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:7], "little")
