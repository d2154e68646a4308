"""Which values of each saved tensor this rank can supply.

A saved tensor is usually one of the model's tensors, but a library may also join, split or
transpose them, as transformers does with experts. The tape has recorded that, so each such piece is
followed back to the parameter that it comes from, and cut down to the boxes that this rank holds.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from paraminit import tape
from paraminit.base.boxes import whole
from paraminit.base.source import Source
from paraminit.base.views import IrregularOverlap, Piece, View, coalesce, intersect
from paraminit.saving.casting import Cast
from paraminit.saving.contents import Contents
from paraminit.saving.files import Listing
from paraminit.saving.local_tensors import LocalStoredWeight, LocalTensor, check_dense
from paraminit.tape.provenance import SourceFinder


class Share(NamedTuple):
    """This rank's part of one piece of a saved tensor. Its views are of `flat`."""

    stem: str
    key: str
    flat: torch.Tensor
    piece: View
    views: list[View]
    made_from: list[LocalTensor]

    def read(self, view: View, out: torch.Tensor) -> None:
        part = view.on(self.flat)
        if tape.is_pending(part):
            tape.recording(part).read(whole(view.shape), out)
        else:
            out.copy_(part)


def listing_of(contents: Contents) -> Listing:
    return {
        stem: {
            key: (tuple((t if tape.is_pending(t) else check_dense(key, t)).shape), t.dtype)
            for key, t in state.items()
        }
        for stem, state in contents.weights.items()
    }


def shares_of(contents: Contents) -> list[Share]:
    # Thousands of experts may be cut from one tensor, with all of them in its history.
    finder = SourceFinder(_held_behind)
    return [
        share
        for stem, state in contents.weights.items()
        for key, tensor in state.items()
        if tensor.numel()
        for share in _shares(stem, key, tensor.detach().contiguous().view(-1), finder)
        if share.views
    ]


def _shares(stem: str, key: str, flat: torch.Tensor, finder: SourceFinder) -> Iterator[Share]:
    is_recorded = tape.is_pending(flat)
    copies = tape.copies_of(flat) if is_recorded else None
    if copies is not None and all(_held_behind(source) for source, _ in copies):
        for source, piece in copies:
            held = _held_behind(source)
            assert held is not None
            views = list(_held_views(held, piece, key))
            yield Share(stem, key, flat, piece.target, views, held.tensors)
        return
    # It is computed, or it is not the model's, so one rank has to supply all of it.
    inputs = filter(None, map(_held_behind, finder.sources_in(flat) if is_recorded else ()))
    everything = View.flat(len(flat))
    yield Share(stem, key, flat, everything, [everything], [t for i in inputs for t in i.tensors])


def _held_behind(source: Source) -> LocalTensor | LocalStoredWeight | None:
    source = source.source if isinstance(source, Cast) else source
    return source if isinstance(source, LocalTensor | LocalStoredWeight) else None


def _held_views(source: LocalTensor | LocalStoredWeight, piece: Piece, key: str) -> Iterator[View]:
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
