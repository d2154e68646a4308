"""A tensor as far as ranks have to agree on it, and how two ranks' tensors differ."""

from typing import NamedTuple

import torch

from paraminit import engines, rng, tape
from paraminit.loading import StoredIn, stored_in
from paraminit.managed.targets import Target
from paraminit.ranks.checksum import Placed, checksum
from paraminit.ranks.dtensor import is_dtensor


class Description(NamedTuple):
    names: tuple[str, ...]
    form: str
    steps: bytes | None
    """What was recorded, whatever the seed. None if it has its values already."""
    values: int | None
    stored: StoredIn
    positions: list[rng.Position]
    entry: rng.Position | None
    """Where the default generator stood when the tensor's block was entered."""


def describe(target: Target) -> Description:
    tensor = target.tensor
    names = tuple(held.name for held in target.holdings)
    if torch.nn.parameter.is_lazy(tensor):
        return Description(names, "without a shape", None, None, StoredIn(), [], None)
    trained = "trainable " if tensor.requires_grad else ""
    layout = f" placed as {tensor.placements}" if is_dtensor(tensor) else ""
    form = f"{trained}{tensor.dtype} of shape {tuple(engines.whole_shape(tensor))}{layout}"
    if target.is_pending:
        history = tape.History(target.local)
        stored, entry = stored_in(target), history.tape.entry
        return Description(names, form, history.digest(), None, stored, history.positions, entry)
    is_whole = engines.owner_of(tensor) is engines.NONE and not tensor.is_meta
    values = checksum(Placed.whole(tensor)) if is_whole else None
    return Description(names, form, None, values, stored_in(target), [], None)


def difference(
    mine: Description | None, theirs: Description | None, here: str, there: str, is_part: bool
) -> str | None:
    """What differs, other than the draws and the values. Parts of a tensor may differ in steps."""
    if mine is None or theirs is None:
        return f"exists {there if mine is None else here} but not {here if mine is None else there}"
    if mine.names != theirs.names:
        own, other = (", ".join(each.names[1:]) or "nothing" for each in (mine, theirs))
        return f"is tied to {own} {here}, but to {other} {there}"
    if mine.form != theirs.form:
        return f"is {mine.form} {here}, but {theirs.form} {there}"
    if is_part:
        return None
    if problem := other_checkpoint(mine.stored, theirs.stored, here, there):
        return problem
    if (mine.steps is None) != (theirs.steps is None):
        return f"already has values {here if mine.steps is None else there} only"
    if mine.steps != theirs.steps:
        return f"is initialised by other steps, or from other numbers, {here} than {there}"
    return None


def other_checkpoint(mine: StoredIn, theirs: StoredIn, here: str, there: str) -> str | None:
    own, other = mine.identity, theirs.identity
    if own is None or other is None:
        where = there if own is None else here
        return None if own is other else f"comes from a checkpoint {where} only"
    if own.commits and other.commits and own.commits != other.commits:
        return f"comes from commit {own.commits[0]} {here}, but from {other.commits[0]} {there}"
    # A copy outside the Hub's cache has no commit, and may be of any.
    return (
        None if own.digest == other.digest else f"comes from another checkpoint {here} than {there}"
    )


def has_other_draws(mine: Description, theirs: Description) -> bool:
    return not all(map(_is_same, mine.positions, theirs.positions))


def differs_by_entry_only(mine: Description, theirs: Description) -> bool:
    """Whether the ranks entered the block with other seeds, and that is why their draws differ.

    Code that reseeds in the block, or has a generator of its own, means its draws to differ.
    """
    if mine.entry is None or theirs.entry is None or _is_same(mine.entry, theirs.entry):
        return False
    pairs = list(zip(mine.positions, theirs.positions, strict=False))
    chosen = [(a, b) for a, b in pairs if not (a.follows(mine.entry) and b.follows(theirs.entry))]
    return all(_is_same(a, b) for a, b in chosen) and has_other_draws(mine, theirs)


def _is_same(a: rng.Position, b: rng.Position) -> bool:
    """The digest settles it, but takes a jump of the generator."""
    if a.anchor == b.anchor:
        return a.offset == b.offset
    return a.seed == b.seed and a.digest() == b.digest()
