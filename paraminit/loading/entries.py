"""The entries of a model's state_dict, found without computing or gathering any."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from paraminit import engines
from paraminit._compat import torch_module
from paraminit.base.source import Source
from paraminit.errors import WeightsError
from paraminit.modules.holdings import Holding, TensorKind, join, registered, walk
from paraminit.modules.matcher import plain_name
from paraminit.modules.stored import Encoding, stored_weights


class Found(NamedTuple):
    """Values for an entry, and the checkpoint's keys that they come from."""

    source: Source
    keys: list[str]


@dataclass(eq=False)
class Entry:
    """One key. Behind it is one tensor, or the several of a weight in low-precision storage."""

    name: str
    shape: torch.Size
    holdings: list[Holding]
    stored: Encoding | None = None

    @property
    def key(self) -> str:
        return self.name.rpartition(".")[2]

    def destinations(self, source: Source) -> list[tuple[torch.Tensor, Source]]:
        if self.stored is None:
            return [(self.holdings[0].tensor, source)]
        encoded = self.stored.encode(source)
        return [(held.tensor, encoded[held.key]) for held in self.holdings]

    def note_loaded(self) -> None:
        if self.stored:
            self.stored.accept_writes()


def find_entries(model: nn.Module) -> dict[str, Entry]:
    """In the order in which `load_state_dict` writes them, which decides between tied names."""
    entries: dict[str, Entry] = {}
    for prefix, module in walk(model, every_name=True):
        engines.maker_of(module).check_loadable(module, prefix)
        weights = stored_weights(module)
        owners = {name: key for key, weight in weights.items() for name in weight.parameter_names}
        for held in registered([(prefix, module)]):
            if held.kind is TensorKind.BUFFER and not torch_module.is_persistent(module, held.key):
                continue
            key = owners.get(held.key, held.key)
            name, stored = plain_name(join(prefix, key)), weights.get(key)
            shape = stored.shape if stored else _shape_of(held)
            entries.setdefault(name, Entry(name, shape, [], stored)).holdings.append(held)
    return entries


def _shape_of(held: Holding) -> torch.Size:
    if nn.parameter.is_lazy(held.tensor):
        raise WeightsError(
            f"Cannot load {held.name}, which has no shape yet. Run one forward pass of its lazy "
            "layer inside the block."
        )
    return engines.whole_shape(held.tensor)
