"""What loading has left in a model's notes, for the ranks' agreement and for the report."""

from typing import NamedTuple

from paraminit import engines, tape
from paraminit.managed.notes import Loaded, notes_of
from paraminit.managed.targets import Target
from paraminit.ranks.dtensor import is_dtensor
from paraminit.tape.provenance import sources_in
from paraminit.weights.identity import Identity, checkpoint_tensors, identify


class StoredIn(NamedTuple):
    """The stored tensors that give a tensor its values, if any do."""

    identity: Identity | None = None
    is_cut: bool = False
    """Whether each rank takes a part of the same ones, though no mesh or group says so."""


def loaded_note(target: Target) -> Loaded | None:
    notes = (notes_of(held.module).loaded.get(held.key) for held in target.holdings)
    return next(filter(None, notes), None)


def is_from_checkpoint(target: Target) -> bool:
    """Whether an earlier `load`, or a file opened in the block, gave it its values."""
    return bool(
        loaded_note(target)
        or (target.is_pending and any(checkpoint_tensors(sources_in(target.local))))
    )


def stored_in(target: Target) -> StoredIn:
    """The tape knows the files that were opened in a block.

    It has no history of a real tensor, and a shard's ends at the cut, so what was loaded into those
    is in the notes.
    """
    note, tensor = loaded_note(target), target.tensor
    sources = list(checkpoint_tensors(sources_in(target.local))) if target.is_pending else []
    is_cut = engines.owner_of(tensor) is not engines.NONE and not is_dtensor(tensor)
    if is_dtensor(tensor) and target.is_pending and (sources or note):
        if tape.History(target.local).is_part:
            # Otherwise each rank may have tensors of its own in the files, such as its experts.
            is_cut = bool(note) or sum(each.shape.numel() for each in sources) >= tensor.numel()
            sources = [] if note else sources
    return StoredIn(identify(sources, note and note.identity), is_cut)
