"""List the entries of a model's state dict, without computing or gathering any tensor."""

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
    """The values that a checkpoint has for an entry, and the keys that they come from."""

    source: Source
    keys: list[str]


@dataclass(eq=False)
class Entry:
    """One item of a model's state dict.

    Attributes:
        name: The full name, without the parts that wrappers add.
        shape: The shape of the whole tensor, however it is sharded.
        holdings: Where the module keeps the tensor. A weight in low-precision storage has several
            holdings, for its scales and its codes. Any other entry has one.
        stored: The encoding of a weight in low-precision storage, and otherwise None.
    """

    name: str
    shape: torch.Size
    holdings: list[Holding]
    stored: Encoding | None = None

    @property
    def key(self) -> str:
        """The last part of the name, such as `weight`."""
        return self.name.rpartition(".")[2]

    def destinations(self, source: Source) -> list[tuple[torch.Tensor, Source]]:
        """Pair each of the entry's tensors with its new values, encoded if the weight is stored."""
        if self.stored is None:
            return [(self.holdings[0].tensor, source)]
        encoded = self.stored.encode(source)
        return [(holding.tensor, encoded[holding.key]) for holding in self.holdings]

    def note_loaded(self) -> None:
        """Tell a stored weight that it was loaded.

        A write to a decoded copy of the weight is normally reported as lost. After a load, earlier
        writes no longer are.
        """
        if self.stored:
            self.stored.accept_writes()


def find_entries(model: nn.Module) -> dict[str, Entry]:
    """Return the model's entries by name, in the order in which `load_state_dict` writes them.

    That order decides between tied names.
    """
    entries: dict[str, Entry] = {}
    for prefix, module in walk(model, every_name=True):
        engines.engine_of_wrapper(module).check_loadable(module, prefix)
        weights = stored_weights(module)
        owners = {name: key for key, weight in weights.items() for name in weight.parameter_names}
        for holding in registered([(prefix, module)]):
            if holding.kind is TensorKind.BUFFER and not torch_module.is_persistent(
                module, holding.key
            ):
                continue
            key = owners.get(holding.key, holding.key)
            name, stored = plain_name(join(prefix, key)), weights.get(key)
            shape = stored.shape if stored else _shape_of(holding)
            entries.setdefault(name, Entry(name, shape, [], stored)).holdings.append(holding)
    return entries


def _shape_of(holding: Holding) -> torch.Size:
    if nn.parameter.is_lazy(holding.tensor):
        raise WeightsError(
            f"Cannot load {holding.name}, which has no shape yet. Run one forward pass of its lazy "
            "layer inside the block."
        )
    return engines.whole_shape(holding.tensor)
