"""Find out which values of each saved tensor this rank can supply.

A saved tensor is usually one of the model's tensors, but a library may also join, split or
transpose them, as transformers does with experts. The tape has recorded those operations. So each
piece of a saved tensor is traced back to the parameter that it comes from, and cut down to the
boxes that this rank holds.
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
    """This rank's part of one piece of a saved tensor.

    Attributes:
        flat: The whole saved tensor, flattened. `piece` and `views` index into it.
        piece: The elements that come from one source, on whichever ranks they are.
        views: The elements of the piece that this rank holds.
        made_from: The model's tensors that the piece reads.
    """

    stem: str
    key: str
    flat: torch.Tensor
    piece: View
    views: list[View]
    made_from: list[LocalTensor]

    def read(self, view: View, out: torch.Tensor) -> None:
        part = view.on(self.flat)
        if tape.is_pending(part):
            tape.source_of(part).read(whole(view.shape), out)
        else:
            out.copy_(part)


def listing_of(contents: Contents) -> Listing:
    """Return the shape and dtype of each tensor in `contents`. Raise for one that is not dense."""
    return {
        stem: {
            key: (tuple((t if tape.is_pending(t) else check_dense(key, t)).shape), t.dtype)
            for key, t in state.items()
        }
        for stem, state in contents.weights.items()
    }


def shares_of(contents: Contents) -> list[Share]:
    # Thousands of experts may be cut from one tensor and share its history on the tape. One finder
    # walks that history only once.
    finder = SourceFinder(_local_source)
    return [
        share
        for stem, state in contents.weights.items()
        for key, tensor in state.items()
        if tensor.numel()
        for share in _shares(stem, key, tensor.detach().contiguous().view(-1), finder)
        if share.views
    ]


def _shares(stem: str, key: str, flat: torch.Tensor, finder: SourceFinder) -> Iterator[Share]:
    """Yield this rank's share of each piece of the saved tensor `flat`."""
    is_recorded = tape.is_pending(flat)
    copies = tape.copies_of(flat) if is_recorded else None
    if copies is not None and all(_local_source(source) for source, _ in copies):
        for source, piece in copies:
            local = _local_source(source)
            assert local is not None
            views = list(_local_views(local, piece, key))
            yield Share(stem, key, flat, piece.target, views, local.tensors)
        return
    # The tensor is computed, or is not the model's, so one rank has to supply all of it.
    inputs = filter(None, map(_local_source, finder.sources_in(flat) if is_recorded else ()))
    everything = View.flat(len(flat))
    yield Share(stem, key, flat, everything, [everything], [t for i in inputs for t in i.tensors])


def _local_source(source: Source) -> LocalTensor | LocalStoredWeight | None:
    """Return the model's tensor behind `source`, looking through a cast, or else None."""
    source = source.source if isinstance(source, Cast) else source
    return source if isinstance(source, LocalTensor | LocalStoredWeight) else None


def _local_views(source: LocalTensor | LocalStoredWeight, piece: Piece, key: str) -> Iterator[View]:
    """Yield the places in the saved tensor of the values of `piece` that this rank holds."""
    for box in source.boxes:
        try:
            hits, _ = intersect(piece, coalesce(View.contiguous(source.shape).box(box))[0])
        except IrregularOverlap:
            raise ValueError(
                f"{key} is stored in an order that cuts across this rank's shard in thousands of "
                "places. Shard it on its first dimension."
            ) from None
        yield from (coalesce(hit.piece.target)[0] for hit in hits)
