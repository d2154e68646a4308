"""Look up which checkpoint a tensor's values come from, for the ranks' agreement and the report."""

from typing import NamedTuple

from paraminit import engines, tape
from paraminit.managed.notes import Loaded, notes_of
from paraminit.managed.targets import Target
from paraminit.ranks.dtensor import is_dtensor
from paraminit.tape.provenance import sources_in
from paraminit.weights.identity import Identity, checkpoint_tensors, identify


class CheckpointOrigin(NamedTuple):
    """The identity of the checkpoint tensors that give a tensor its values, if there are any."""

    identity: Identity | None = None
    is_cut: bool = False
    """Whether all ranks take shards of the same tensors, though no mesh or group says so."""


def loaded_note(target: Target) -> Loaded | None:
    """Return the note that an earlier `load` left for this tensor, or None."""
    notes = (notes_of(holding.module).loaded.get(holding.key) for holding in target.holdings)
    return next(filter(None, notes), None)


def is_from_checkpoint(target: Target) -> bool:
    """Return whether `target` has values from an earlier `load`, or from a deferred file."""
    return bool(
        loaded_note(target)
        or (target.is_pending and any(checkpoint_tensors(sources_in(target.local))))
    )


def checkpoint_origin(target: Target) -> CheckpointOrigin:
    """Identify the checkpoint tensors behind `target`, from the tape and from the notes.

    The tape knows the files that were opened in an `InitContext` block. But it has no history of a
    real tensor, and a shard's history ends where it was cut. So what was loaded into a real tensor
    or a shard is in the notes.
    """
    note, tensor = loaded_note(target), target.tensor
    sources = list(checkpoint_tensors(sources_in(target.local))) if target.is_pending else []
    is_cut = engines.owner_of(tensor) is not engines.NONE and not is_dtensor(tensor)
    if is_dtensor(tensor) and target.is_pending and (sources or note):
        if tape.History(target.local).is_part:
            # The tensor is cut only if it was loaded, or if its sources are as large as the whole
            # tensor. Otherwise each rank may have tensors of its own in the files, such as its
            # experts.
            is_cut = bool(note) or sum(source.shape.numel() for source in sources) >= tensor.numel()
            sources = [] if note else sources
    return CheckpointOrigin(identify(sources, note and note.identity), is_cut)
