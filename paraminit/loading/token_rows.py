"""Refill the copy of an embedding's rows that PEFT keeps for trainable tokens.

PEFT's `unmerge` puts those rows back. No checkpoint has the copy, so it is filled from the same
values as the embedding.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import nn

from paraminit.base.boxes import Region
from paraminit.base.source import Source
from paraminit.loading.entries import Entry
from paraminit.loading.transfers import Transfer
from paraminit.modules.holdings import walk
from paraminit.weights.identity import Derived


class _Rows(Derived):
    """A source for the given rows of a table."""

    def __init__(self, table: Source, rows: Sequence[int]) -> None:
        super().__init__(table)
        self.shape, self.dtype = torch.Size([len(rows), *table.shape[1:]]), table.dtype
        self._rows = [row % table.shape[0] for row in rows]

    def read(self, region: Region, out: torch.Tensor) -> None:
        for place, row in enumerate(self._rows[region[0]]):
            self.inputs[0].read((slice(row, row + 1), *region[1:]), out[place : place + 1])


def transfers_to_kept_rows(
    model: nn.Module, loaded: Sequence[tuple[Entry, Source]]
) -> Iterator[Transfer]:
    """Yield a transfer to each such copy whose embedding is `loaded` completely."""
    whole = {id(entry.holdings[0].tensor): new for entry, new in loaded if new.shape == entry.shape}
    for _, layer in walk(model):
        # A tied head shares the embedding's copy.
        originals = dict(layer.named_children()).get("trainable_tokens_original")
        if originals is None or getattr(layer, "tied_adapter", None):
            continue
        if (table := whole.get(id(layer.get_submodule("base_layer").weight))) is not None:
            for adapter, copy in originals.named_buffers():
                yield Transfer(copy, _Rows(table, vars(layer)["token_indices"][adapter]))
