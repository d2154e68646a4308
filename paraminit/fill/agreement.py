"""Ranks compare their recordings before they fill anything.

When all is well that costs one number. Only when the numbers differ does the first rank send its
descriptions, and the others say how theirs depart from them.
"""

import contextlib
import functools
import hashlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist

from paraminit import engines, rng, tape
from paraminit.errors import RankMismatchError
from paraminit.managed.laziness import some_of
from paraminit.managed.record import record_of
from paraminit.managed.targets import Target, meshes_of
from paraminit.modules.holdings import Kind
from paraminit.ranks.checksum import Placed, checksum, signed
from paraminit.ranks.dtensor import is_dtensor
from paraminit.ranks.peers import Peers, groups_of, name_ranks

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_SEED_ALIKE = "Call torch.manual_seed with the same seed on every rank before building the model."


class Description(NamedTuple):
    """One tensor, as far as ranks have to agree on it."""

    names: tuple[str, ...]
    form: str
    steps: bytes | None
    """What was recorded, whatever the seed. None if it has its values already."""
    values: int | None
    positions: list[rng.Position]


class Summary(NamedTuple):
    rank: int
    tensors: dict[str, Description]
    kernels: str | None
    random_read: str | None


class Departure(NamedTuple):
    """How one rank's summary differs from the first rank's."""

    error: str | None
    other_seed: bool
    unshared: list[str]
    other_values: list[str]


class Recordings:
    """This rank's side of the comparison.

    `everything_shared` holds for a data-parallel group. A mesh vouches only for the tensors that
    are distributed over it: ranks may hold different plain tensors, such as experts of their own.
    """

    def __init__(self, targets: list[Target], peers: Peers, everything_shared: bool) -> None:
        self._peers, self._everything_shared = peers, everything_shared
        self._targets: dict[str, Target] = {}
        for number, target in enumerate(targets if peers else ()):
            if not any(engine.is_per_rank(target.tensor) for engine in engines.ENGINES):
                is_taken = target.name in self._targets  # by another model of the same block
                self._targets[target.name + f" (tensor {number})" * is_taken] = target
        self._covers = functools.cache(peers.all_in)
        self._tensors = {name: _describe(target) for name, target in self._targets.items()}
        is_random = any(described.positions for described in self._tensors.values())
        self._kernels = rng.kernel_status().fingerprint if is_random else None
        self.notes: list[str] = []
        self.warnings: list[str] = []

    def number(self) -> int:
        """Equal on ranks that would make the same model."""
        seeds = functools.cache(lambda anchor: hashlib.sha256(anchor).digest())
        digest = hashlib.sha256(repr(self._kernels).encode())
        for *fixed, positions in self._tensors.values():
            digest.update(repr((fixed, [(seeds(p.anchor), p.offset) for p in positions])).encode())
        return int.from_bytes(digest.digest()[:7], "little")

    def reconcile(self, undo: contextlib.ExitStack) -> None:
        """Take over the first rank's random stream, or raise on every rank. A collective."""
        unshared = self._follow_first_rank(undo)
        if not unshared:
            return
        self.warnings.append(
            f"{len(unshared)} tensor(s) differ between ranks that no mesh says share them, so each "
            f"keeps its own: {some_of(unshared)}. If they are replicas, pass group= to see why."
        )
        # What is not common to all may still be shared within a smaller mesh.
        errors = []
        for mesh in meshes_of(self._targets.values()):
            if not self._covers(mesh):
                inside = [t for t in self._targets.values() if _mesh_of(t) == mesh]
                try:
                    Recordings(inside, Peers(groups_of(mesh)), True)._follow_first_rank(undo)
                except RankMismatchError as error:
                    errors.append(error)
        if errors:
            raise errors[0]

    def check_replicas(self) -> None:
        """Shards that were cut from real tensors cannot be made again. A collective if any are."""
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

    def _follow_first_rank(self, undo: contextlib.ExitStack) -> list[str]:
        """Returns the names of the tensors that differ and need not be the same."""
        own = Summary(dist.get_rank(), self._tensors, self._kernels, self._random_read())
        first = self._peers.first_object(own)
        must_match = self._peers.first_object({n for n in self._targets if self._is_shared(n)})
        must_match = must_match | {name for name in self._targets if self._is_shared(name)}
        departure = _departure(own, first, must_match)
        departures = self._peers.gather(departure if any(departure) else None)
        if failed := sorted(rank for rank, found in departures.items() if found.error):
            raise RankMismatchError(
                f"The model of {name_ranks(failed)} is not that of rank {first.rank}. "
                f"{departures[failed[0]].error}"
            )
        unshared = sorted({name for found in departures.values() for name in found.unshared})
        for name, target in self._targets.items():
            if target.is_pending and name not in departure.unshared:
                _adopt_positions(target, first.tensors[name].positions, undo)
        for name in sorted({name for found in departures.values() for name in found.other_values}):
            _adopt_values(self._targets[name], self._peers, undo)
        if reseeded := sorted(rank for rank, found in departures.items() if found.other_seed):
            self._note_other_seeds(reseeded, first.rank)
        return unshared

    def _note_other_seeds(self, ranks: list[int], first: int) -> None:
        self.notes.append(
            f"The seed of {name_ranks(ranks)} differs, so all use rank {first}'s random stream."
        )
        if real := [target.name for target in self._real_shards()]:
            self.warnings.append(
                f"Seeds differ between ranks, and {len(real)} tensor(s) had values before sharding "
                f"({some_of(real)}). If those are random, they depend on the layout. {_SEED_ALIKE}"
            )

    def _real_shards(self) -> list[Target]:
        sharded = (t for t in self._targets.values() if is_dtensor(t.tensor) and t.tensor.numel())
        return [target for target in sharded if not target.is_pending]

    def _is_shared(self, name: str) -> bool:
        target = self._targets[name]
        if (mesh := _mesh_of(target)) is not None:
            return self._covers(mesh) or self._everything_shared
        return self._everything_shared and target.kind is not Kind.ATTRIBUTE

    def _random_read(self) -> str | None:
        targets = self._targets.values()
        records = (record_of(held.module) for target in targets for held in target.holdings)
        tapes = [record.tape for record in records if record and record.tape]
        tapes += [tape.recording(target.local).tape for target in targets if target.is_pending]
        return next((str(each.random_read) for each in tapes if each.random_read), None)


def _describe(target: Target) -> Description:
    tensor = target.tensor
    names = tuple(held.name for held in target.holdings)
    if torch.nn.parameter.is_lazy(tensor):
        return Description(names, "without a shape", None, None, [])
    trained = "trainable " if tensor.requires_grad else ""
    layout = f" placed as {tensor.placements}" if is_dtensor(tensor) else ""
    form = f"{trained}{tensor.dtype} of shape {tuple(engines.whole_shape(tensor))}{layout}"
    if target.is_pending:
        history = tape.History(target.local)
        return Description(names, form, history.digest(), None, history.positions)
    is_whole = engines.owner_of(tensor) is engines.NONE and not tensor.is_meta
    return Description(names, form, None, checksum(Placed.whole(tensor)) if is_whole else None, [])


def _departure(own: Summary, first: Summary, must_match: set[str]) -> Departure:
    here, there = f"on rank {own.rank}", f"on rank {first.rank}"
    names = [*first.tensors, *(name for name in own.tensors if name not in first.tensors)]
    pairs = {name: (own.tensors.get(name), first.tensors.get(name)) for name in names}
    random = [name for name, (a, b) in pairs.items() if a and b and a.positions and b.positions]
    reseeded = next((name for name in random if _other_seed(*pairs[name])), None)  # type: ignore[arg-type]
    if random and own.kernels != first.kernels:
        return _fatal(
            f"{random[0]} is random, and torch's CPU kernels are {own.kernels} {here} but "
            f"{first.kernels} {there}, which give other values from one seed. Use one torch build "
            "and one kind of CPU, or set ATEN_CPU_CAPABILITY=default on every rank."
        )
    if reseeded and (site := own.random_read or first.random_read):
        return _fatal(
            f"{reseeded} was recorded under another seed {here}, and {site} has already read a "
            f"random value, so it is too late to switch to one stream. {_SEED_ALIKE}"
        )
    unshared, other_values = [], []
    for name, (mine, theirs) in pairs.items():
        problem = _difference(mine, theirs, here, there)
        if mine and theirs and not problem and mine.values != theirs.values:
            if reseeded and name in must_match:
                other_values.append(name)
                continue
            problem = f"has other values {here} than {there}"
        if problem and name in must_match:
            return _fatal(f"{name} {problem}. Build the same model on every rank that shares it.")
        unshared += [name] if problem else []
    return Departure(None, reseeded is not None, unshared, other_values)


def _fatal(error: str) -> Departure:
    return Departure(error, False, [], [])


def _other_seed(mine: Description, theirs: Description) -> bool:
    """The digest settles it, but takes a jump of the generator."""
    pairs = zip(mine.positions, theirs.positions, strict=False)
    return any(
        (a.anchor, a.offset) != (b.anchor, b.offset) and a.digest() != b.digest() for a, b in pairs
    )


def _difference(
    mine: Description | None, theirs: Description | None, here: str, there: str
) -> str | None:
    if mine is None or theirs is None:
        return f"exists {there if mine is None else here} but not {here if mine is None else there}"
    if mine.names != theirs.names:
        own, other = (", ".join(each.names[1:]) or "nothing" for each in (mine, theirs))
        return f"is tied to {own} {here}, but to {other} {there}"
    if mine.form != theirs.form:
        return f"is {mine.form} {here}, but {theirs.form} {there}"
    if (mine.steps is None) != (theirs.steps is None):
        return f"already has values {here if mine.steps is None else there} only"
    if mine.steps != theirs.steps:
        return f"is initialised by other steps, or from other numbers, {here} than {there}"
    return None


def _adopt_positions(
    target: Target, positions: list[rng.Position], undo: contextlib.ExitStack
) -> None:
    if positions:
        history = tape.History(target.local)
        undo.callback(setattr, history, "positions", history.positions)
        history.positions = positions


def _adopt_values(target: Target, peers: Peers, undo: contextlib.ExitStack) -> None:
    values = target.tensor.detach()
    undo.callback(values.copy_, values.clone())
    values.copy_(peers.first_tensor(values))


def _mesh_of(target: Target) -> "DeviceMesh | None":
    return target.tensor.device_mesh if is_dtensor(target.tensor) else None


def _replica_groups(target: Target) -> tuple[dist.ProcessGroup, ...]:
    assert is_dtensor(target.tensor)
    mesh, placements = target.tensor.device_mesh, target.tensor.placements
    axes: Iterable[int] = (axis for axis, each in enumerate(placements) if each.is_replicate())
    return tuple(map(mesh.get_group, axes)) if mesh.get_coordinate() is not None else ()
