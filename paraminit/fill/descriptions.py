"""Describe a tensor for comparison between ranks, and say how two descriptions differ."""

from typing import NamedTuple

import torch

from paraminit import engines, rng, tape
from paraminit.loading import CheckpointOrigin, checkpoint_origin
from paraminit.managed.targets import Target
from paraminit.ranks.checksum import Placed, checksum
from paraminit.ranks.dtensor import is_dtensor


class Description(NamedTuple):
    """The facts about one tensor that ranks compare.

    `form` gives its dtype, shape and placement in words. `values` is the checksum of a whole, real
    tensor. `stored` identifies its checkpoint, and `positions` are its random draws.
    """

    names: tuple[str, ...]
    form: str
    steps: bytes | None
    """A digest of the recorded steps, whatever the seed. None if the tensor is not lazy."""
    values: int | None
    stored: CheckpointOrigin
    positions: list[rng.Position]
    entry: rng.Position | None
    """The default generator's position when the tensor's `InitContext` block was entered."""


def describe(target: Target) -> Description:
    tensor = target.tensor
    names = tuple(holding.name for holding in target.holdings)
    if torch.nn.parameter.is_lazy(tensor):
        return Description(names, "without a shape", None, None, CheckpointOrigin(), [], None)
    trained = "trainable " if tensor.requires_grad else ""
    layout = f" placed as {tensor.placements}" if is_dtensor(tensor) else ""
    form = f"{trained}{tensor.dtype} of shape {tuple(engines.whole_shape(tensor))}{layout}"
    if target.is_pending:
        history = tape.History(target.local)
        stored, entry = checkpoint_origin(target), history.tape.entry
        return Description(names, form, history.digest(), None, stored, history.positions, entry)
    is_whole = engines.owner_of(tensor) is engines.NONE and not tensor.is_meta
    values = checksum(Placed.whole(tensor)) if is_whole else None
    return Description(names, form, None, values, checkpoint_origin(target), [], None)


def difference(
    local: Description | None, remote: Description | None, here: str, there: str, is_part: bool
) -> str | None:
    """Return a phrase that says what differs, apart from draws and values, or None.

    `here` and `there` name the two ranks. With `is_part`, each rank recorded only its own shard, so
    the steps and checkpoints may differ.
    """
    if local is None or remote is None:
        present, absent = (there, here) if local is None else (here, there)
        return f"exists {present} but not {absent}"
    if local.names != remote.names:
        ties, remote_ties = (", ".join(side.names[1:]) or "nothing" for side in (local, remote))
        return f"is tied to {ties} {here}, but to {remote_ties} {there}"
    if local.form != remote.form:
        return f"is {local.form} {here}, but {remote.form} {there}"
    if is_part:
        return None
    if problem := other_checkpoint(local.stored, remote.stored, here, there):
        return problem
    if (local.steps is None) != (remote.steps is None):
        return f"already has values {here if local.steps is None else there} only"
    if local.steps != remote.steps:
        return f"is initialised by other steps, or from other numbers, {here} than {there}"
    return None


def other_checkpoint(
    local: CheckpointOrigin, remote: CheckpointOrigin, here: str, there: str
) -> str | None:
    """Return a phrase that says how two ranks' checkpoints for a tensor differ, or None."""
    own, other = local.identity, remote.identity
    if own is None or other is None:
        where = there if own is None else here
        return None if own is other else f"comes from a checkpoint {where} only"
    if own.commits and other.commits and own.commits != other.commits:
        return f"comes from commit {own.commits[0]} {here}, but from {other.commits[0]} {there}"
    # A copy outside the Hub's cache names no commit, so only the digests can be compared.
    return (
        None if own.digest == other.digest else f"comes from another checkpoint {here} than {there}"
    )


def has_other_draws(local: Description, remote: Description) -> bool:
    """Return whether the two tensors draw from different positions of the random stream."""
    return not all(map(_is_same, local.positions, remote.positions))


def differs_by_entry_only(local: Description, remote: Description) -> bool:
    """Return whether the draws differ only because the ranks entered with different seeds.

    Code that reseeds inside the `InitContext` block, or has its own generator, means its draws to
    differ.
    """
    if local.entry is None or remote.entry is None or _is_same(local.entry, remote.entry):
        return False
    pairs = list(zip(local.positions, remote.positions, strict=False))
    chosen = [(a, b) for a, b in pairs if not (a.follows(local.entry) and b.follows(remote.entry))]
    return all(_is_same(a, b) for a, b in chosen) and has_other_draws(local, remote)


def _is_same(a: rng.Position, b: rng.Position) -> bool:
    """Return whether two positions are the same point of the same random stream.

    The digest is tried last, since computing it takes a jump of the generator.
    """
    if a.anchor == b.anchor:
        return a.offset == b.offset
    return a.seed == b.seed and a.digest() == b.digest()
