"""Check that the ranks recorded the same model, before they fill anything.

Each rank hashes the descriptions of its tensors (descriptions.py). If the hashes are equal, that
one number is all that is sent. Otherwise the first rank broadcasts its descriptions, and the other
ranks compare the tensors that are declared to be shared (sharing.py):

- If the ranks entered the `InitContext` block with different seeds, a lazy tensor takes over the
  first rank's draws, and a whole, real tensor is overwritten with the first rank's values.
- If the ranks' own code chose different draws, each rank keeps its own, with a warning. Where a
  plain `distribute_tensor` would have sent the first rank's values, that rank's draws are used.
- Any other difference raises on all ranks.

A tensor that is not shared keeps its own values, unless it uses the same draws as a shared tensor.

The hash also covers where each checkpoint lies, so ranks that read separate copies go on to compare
those copies in full (copies.py).
"""

import contextlib
import functools
import hashlib
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from paraminit import engines, rng, tape
from paraminit.base.digests import short_hash
from paraminit.errors import RankMismatchError
from paraminit.fill.copies import checkpoint_sources, place_of, unequal_keys
from paraminit.fill.descriptions import (
    Description,
    describe,
    difference,
    differs_by_entry_only,
    has_other_draws,
    other_checkpoint,
)
from paraminit.fill.sharing import Declarations, Sharing
from paraminit.loading import CheckpointOrigin
from paraminit.managed.laziness import some_of
from paraminit.managed.record import record_of
from paraminit.managed.targets import Target
from paraminit.modules.holdings import TensorKind
from paraminit.ranks.checksum import Placed, checksum, signed
from paraminit.ranks.dtensor import is_dtensor
from paraminit.ranks.peers import Ballot, Peers, name_ranks
from paraminit.tape.provenance import sources_in
from paraminit.weights.identity import sample_ahead

_SEED_ALIKE = "Call torch.manual_seed with the same seed on every rank before building the model."
_LOAD_ALIKE = "Give every rank the same weights: each reads its own part of them."


class Summary(NamedTuple):
    """One rank's descriptions of its tensors, which the first rank broadcasts."""

    rank: int
    tensors: dict[str, Description]
    shared: set[str]
    """The names of the tensors that must be equal across the ranks that are comparing."""
    kernels: str | None
    """A fingerprint of torch's random kernels on this rank. None if no tensor is random."""
    random_read: str | None
    """The place where code read a random value while recording, after which draws cannot change."""


class Departure(NamedTuple):
    """How one rank's shared tensors differ from the first rank's.

    `error` is a difference that cannot be repaired. `other_seed` names the tensors whose draws
    differ only because of the seed, and `other_values` the real tensors whose values differ.
    """

    error: str | None = None
    other_seed: Sequence[str] = ()
    other_values: Sequence[str] = ()
    other_choice: Sequence[str] = ()
    """The tensors whose draws differ because of the rank's own code, such as by reseeding."""


class Recordings:
    """This rank's side of the comparison. Each of `groups` shares every tensor among its ranks."""

    def __init__(
        self, targets: list[Target], peers: Peers, groups: Sequence[dist.ProcessGroup]
    ) -> None:
        self._peers, self._declarations = peers, Declarations(peers, tuple(groups))
        self._targets: dict[str, Target] = {}
        if peers:
            for number, target in enumerate(targets):
                if not any(engine.is_per_rank(target.tensor) for engine in engines.ENGINES):
                    name = target.name
                    if name in self._targets:  # from another model of the same `InitContext` block
                        name += f" (tensor {number})"
                    self._targets[name] = target
        pending = (target.local for target in self._targets.values() if target.is_pending)
        sample_ahead(source for tensor in pending for source in sources_in(tensor))
        self._tensors = {name: describe(target) for name, target in self._targets.items()}
        # A whole, real tensor is compared by its checksum, so its checkpoint does not matter.
        unsummed = (name for name, described in self._tensors.items() if described.values is None)
        self._stored = {name: checkpoint_sources(self._targets[name]) for name in unsummed}
        is_random = any(described.positions for described in self._tensors.values())
        self._kernels = rng.kernel_status().fingerprint if is_random else None
        # The tensors whose draws changed as a side effect of adopting another tensor's draws.
        self._carried_along: set[str] = set()
        # The shared tensors for which this rank keeps the different draws that its code chose.
        self._kept_in_a_group: set[str] = set()
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.differing: list[str] = []
        """The tensors that will not be the same on all peers. Every peer has the same list."""

    def number(self) -> int:
        """Return a hash that is equal on ranks that would make the same model."""
        seeds = functools.cache(lambda anchor: hashlib.sha256(anchor).digest())
        places = list(map(place_of, self._stored.values()))
        digest = hashlib.sha256(repr((self._kernels, places)).encode())
        for *fixed, positions, _ in self._tensors.values():
            digest.update(repr((fixed, [(seeds(p.anchor), p.offset) for p in positions])).encode())
        return short_hash(digest.digest())

    def reconcile(self, undo: contextlib.ExitStack) -> None:
        """Repair the ranks' differences, or raise on every rank. All ranks must call it."""
        sharing = {name: self._declarations.of(target) for name, target in self._targets.items()}
        common = {name for name in sharing if sharing[name].is_common}
        first, error = self._follow(self._peers, sharing, common, (), undo)
        if error:
            raise RankMismatchError(error)
        # A tensor that not all peers share may still be shared within a smaller group.
        rest = {
            name: declared
            for name, declared in sharing.items()
            if name not in common or declared.sent
        }
        groups = {
            ranks: group for declared in rest.values() for ranks, group in declared.groups.items()
        }
        for ranks in sorted(groups, key=sorted):
            shared = {name for name in rest if ranks in rest[name].groups}
            sent = {name for name in shared if ranks in rest[name].sent}
            _, group_error = self._follow(
                Peers([groups[ranks]]), {name: rest[name] for name in shared}, shared, sent, undo
            )
            error = error or group_error
        if errors := self._peers.gather(error):
            raise RankMismatchError(errors[min(errors)])
        self._warn_of_the_rest(first, sharing)

    def check_checkpoints(self, ballot: Ballot) -> None:
        """Raise if the ranks' checkpoints differ. All ranks must call it, after `reconcile`.

        This reads separate copies in full, since the descriptions cover only a sample of each.
        """
        readings = {}
        for name, sources in self._stored.items():
            if sources:
                for ranks in self._sharers(name):
                    readings[name, ranks] = sources
        if names := list({name: None for name, _ in unequal_keys(readings, self._peers, ballot)}):
            raise RankMismatchError(
                f"{len(names)} tensor(s) come from checkpoints that differ between the ranks "
                f"({some_of(names)}). {_LOAD_ALIKE}"
            )

    def _sharers(self, name: str) -> list[tuple[int, ...]]:
        """Return each set of ranks that must read the same values for a tensor.

        An empty tuple stands for all peers.
        """
        target = self._targets[name]
        sharing = self._declarations.of(target)
        if target.kind is TensorKind.ATTRIBUTE:
            return []
        if sharing.is_common or self._tensors[name].stored.is_cut:
            return [()]
        return [tuple(sorted(ranks)) for ranks in sharing.groups]

    def check_replicas(self) -> None:
        """Raise if the replicas of a real DTensor shard differ. If any exist, all ranks must call
        it.

        Such a shard has no recording, so it cannot be computed again from the first rank's draws.
        """
        layouts: dict[tuple[dist.ProcessGroup, ...], list[Target]] = {}
        for target in self._real_shards():
            layouts.setdefault(_replica_groups(target), []).append(target)
        differing = []
        for groups, targets in layouts.items():
            if replicas := Peers(groups):
                sums = torch.tensor([signed(checksum(Placed.whole(t.local))) for t in targets])
                highest, flipped = replicas.reduce(torch.stack([sums, ~sums]), dist.ReduceOp.MAX)
                differing += [targets[i].name for i in (highest != ~flipped).nonzero().flatten()]
        if differing:
            raise RankMismatchError(
                f"Rank {dist.get_rank()} and its replicas hold different values of "
                f"{some_of(differing)}, which had values before sharding. {_SEED_ALIKE} Or build "
                "that part under InitContext(lazy=True) too."
            )

    def _follow(
        self,
        peers: Peers,
        sharing: dict[str, Sharing],
        shared: set[str],
        sent: Collection[str],
        undo: contextlib.ExitStack,
    ) -> tuple[Summary, str | None]:
        """Make the `shared` tensors match the first rank's. All of `peers` must call it.

        For the tensors in `sent`, a plain build would have sent the first rank's values, so its
        draws are adopted whatever made them differ. Return the first rank's summary, and an error
        message or None.
        """
        tensors = {name: self._tensors[name] for name in sharing}
        required = {name for name in shared if self._targets[name].kind is not TensorKind.ATTRIBUTE}
        summary = Summary(dist.get_rank(), tensors, required, self._kernels, self._random_read())
        first = peers.broadcast_object(summary)
        departure = _departure(summary, first, shared, {n for n in sent if sharing[n].is_part})
        departures = peers.gather(departure if any(departure) else None)
        if failed := sorted(rank for rank, reported in departures.items() if reported.error):
            return first, (
                f"The model of {name_ranks(failed)} is not that of rank {first.rank}. "
                f"{departures[failed[0]].error}"
            )
        received = [name for name in departure.other_choice if name in sent]
        self._kept_in_a_group.update(set(departure.other_choice).difference(sent))
        self._adopt_draws({n: first.tensors[n] for n in (*departure.other_seed, *received)}, undo)
        for name in sorted(
            {name for reported in departures.values() for name in reported.other_values}
        ):
            _adopt_values(self._targets[name], peers, undo)
            self._tensors[name] = first.tensors[name]
        if reseeded := sorted(rank for rank, reported in departures.items() if reported.other_seed):
            self._note_other_seeds(reseeded, first.rank)
        return first, None

    def _adopt_draws(self, adopted: dict[str, Description], undo: contextlib.ExitStack) -> None:
        """Give these tensors the first rank's draws, and note which others change with them."""
        for name, description in adopted.items():
            history = tape.History(self._targets[name].local)
            undo.callback(setattr, history, "positions", history.positions)
            history.positions = description.positions
            self._tensors[name] = self._tensors[name]._replace(
                positions=description.positions, entry=description.entry
            )
        if not adopted:
            return
        for name, before in self._tensors.items():
            if before.positions and name not in adopted:
                now = before._replace(positions=tape.History(self._targets[name].local).positions)
                if has_other_draws(now, before):
                    self._carried_along.add(name)
                    self._tensors[name] = now

    def _note_other_seeds(self, ranks: list[int], first: int) -> None:
        """Note once that seeds differed, and warn of the real shards that could not be redrawn."""
        if self.notes:
            return
        self.notes.append(
            f"The seed of {name_ranks(ranks)} differs, so all use rank {first}'s random stream "
            "for the tensors that they share."
        )
        if real := [target.name for target in self._real_shards()]:
            self.warnings.append(
                f"Seeds differ between ranks, and {len(real)} tensor(s) had values before sharding "
                f"({some_of(real)}). If those are random, they depend on the layout. {_SEED_ALIKE}"
            )

    def _warn_of_the_rest(self, first: Summary, sharing: dict[str, Sharing]) -> None:
        """Set `differing`, and warn of the tensors that still differ. All ranks must call it."""

        def differs(name: str) -> bool:
            local, on_first = self._tensors.get(name), first.tensors.get(name)
            if local is None or on_first is None:
                return True
            other_form = difference(local, on_first, "", "", sharing[name].is_part)
            return (
                bool(other_form)
                or local.values != on_first.values
                or has_other_draws(local, on_first)
            )

        differing_here = set(filter(differs, {*self._tensors, *first.tensors}))
        findings = differing_here, differing_here & self._kept_in_a_group, self._carried_along
        everyone = self._peers.gather(findings if any(findings) else None).values()
        differing, declared, carried = (
            set[str]().union(*(row[column] for row in everyone)) for column in range(3)
        )
        self.differing = sorted(differing)
        if names := sorted(differing - declared):
            self.warnings.append(
                f"{len(names)} tensor(s) differ between ranks that nothing says share them, so "
                f"each keeps its own: {some_of(names)}. If they are meant to be the same, seed the "
                "ranks alike or pass group=."
            )
        if names := sorted(declared):
            self.warnings.append(
                f"{len(names)} tensor(s) are one across a mesh or a group, but the ranks' code "
                f"drew them differently, so each keeps its own: {some_of(names)}. Replicas of "
                "them will differ. Unless that is meant, draw them alike on every rank."
            )
        if names := sorted(carried):
            self.warnings.append(
                f"{len(names)} tensor(s) come from the same draws as a shared tensor, so they "
                f"follow the first rank's random stream too: {some_of(names)}. {_SEED_ALIKE}"
            )

    def _real_shards(self) -> list[Target]:
        """Return the non-empty DTensor targets that already have values."""
        sharded = (t for t in self._targets.values() if is_dtensor(t.tensor) and t.tensor.numel())
        return [target for target in sharded if not target.is_pending]

    def _random_read(self) -> str | None:
        """Return the place where code read a random value while recording, or None."""
        targets = self._targets.values()
        records = (record_of(holding.module) for target in targets for holding in target.holdings)
        tapes = [record.tape for record in records if record and record.tape]
        tapes += [tape.source_of(target.local).tape for target in targets if target.is_pending]
        return next((str(recorded.random_read) for recorded in tapes if recorded.random_read), None)


def _departure(summary: Summary, first: Summary, shared: set[str], parts: set[str]) -> Departure:
    """Compare this rank's summary with the first rank's.

    `parts` names the tensors of which each rank recorded only its own shard.
    """
    here, there = f"on rank {summary.rank}", f"on rank {first.rank}"
    required = summary.shared | first.shared
    alike: dict[str, tuple[Description, Description]] = {}
    for name in {**first.tensors, **summary.tensors}:
        local, on_first = summary.tensors.get(name), first.tensors.get(name)
        # A rank has no tensors to describe if its model has its values, and it loads nothing.
        if (local or not summary.tensors) and (on_first or not first.tensors):
            a, b = (
                side.stored if side else CheckpointOrigin(is_cut=True) for side in (local, on_first)
            )
            is_shared = name in required or (a.is_cut and b.is_cut)
            if is_shared and (problem := other_checkpoint(a, b, here, there)):
                return Departure(f"{name} {problem}. {_LOAD_ALIKE}")
        problem = difference(local, on_first, here, there, name in parts)
        if problem and name in required:
            return _unlike(name, problem)
        if local and on_first and not problem and len(local.positions) == len(on_first.positions):
            alike[name] = local, on_first
    random = [name for name, (local, _) in alike.items() if local.positions]
    if random and summary.kernels != first.kernels:
        return Departure(
            f"{random[0]} is random, and torch's CPU kernels are {summary.kernels} {here} but "
            f"{first.kernels} {there}, which give other values from one seed. Use one torch build "
            "and one kind of CPU, or set ATEN_CPU_CAPABILITY=default on every rank."
        )
    other_seed: list[str] = []
    other_choice: list[str] = []
    for name in random:
        if name in shared and has_other_draws(*alike[name]):
            if differs_by_entry_only(*alike[name]):
                other_seed.append(name)
            else:
                other_choice.append(name)
    if other_seed and (site := summary.random_read or first.random_read):
        return Departure(
            f"{other_seed[0]} was recorded under another seed {here}, and {site} has already read "
            f"a random value, so it is too late to switch to one stream. {_SEED_ALIKE}"
        )
    other_values = [n for n, (a, b) in alike.items() if n in required and a.values != b.values]
    if other_values and not other_seed:
        return _unlike(other_values[0], f"has other values {here} than {there}")
    return Departure(None, other_seed, other_values, other_choice)


def _unlike(name: str, problem: str) -> Departure:
    return Departure(f"{name} {problem}. Build the same model on every rank that shares it.")


def _adopt_values(target: Target, peers: Peers, undo: contextlib.ExitStack) -> None:
    """Overwrite a real tensor with the first rank's values. All ranks must call it."""
    values = target.tensor.detach()
    undo.callback(values.copy_, values.clone())
    values.copy_(peers.broadcast_tensor(values))


def _replica_groups(target: Target) -> tuple[dist.ProcessGroup, ...]:
    """Return the process groups of the mesh axes along which a DTensor is replicated."""
    assert is_dtensor(target.tensor)
    mesh, placements = target.tensor.device_mesh, target.tensor.placements
    axes: Iterable[int] = (axis for axis, p in enumerate(placements) if p.is_replicate())
    return tuple(map(mesh.get_group, axes)) if mesh.get_coordinate() is not None else ()
