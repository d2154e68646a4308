"""The entries of a model's state_dict, found without computing or gathering any."""

import re
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import nn

from paraminit import engines, tape
from paraminit._compat import torch_module
from paraminit.errors import WeightsError
from paraminit.modules.holdings import Holding, Kind, join, registered, walk
from paraminit.modules.matcher import plain_name
from paraminit.modules.stored import Encoding, stored_weights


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

    def destinations(self, source: tape.Source) -> list[tuple[torch.Tensor, tape.Source]]:
        if self.stored is None:
            return [(self.holdings[0].tensor, source)]
        encoded = self.stored.encode(source)
        return [(held.tensor, encoded[held.key]) for held in self.holdings]


def find_entries(model: nn.Module) -> dict[str, Entry]:
    """In the order in which `load_state_dict` writes them, which decides between tied names."""
    entries: dict[str, Entry] = {}
    for prefix, module in walk(model, every_name=True):
        engines.maker_of(module).check_loadable(module, prefix)
        weights = stored_weights(module)
        owners = {name: key for key, weight in weights.items() for name in weight.parameter_names}
        for held in registered([(prefix, module)]):
            if held.kind is Kind.BUFFER and not torch_module.is_persistent(module, held.key):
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


class Aliases:
    """The names under which a checkpoint may hold each entry.

    PEFT moves a layer's own weights under `base_layer`, and saves an adapter without its name.
    """

    def __init__(self, model: nn.Module, entries: dict[str, Entry]) -> None:
        self._entries = entries
        layers = [m for _, m in walk(model) if hasattr(type(m), "adapter_layer_names")]
        kinds = {kind for layer in layers for kind in layer.adapter_layer_names}  # type: ignore[union-attr]
        active = [name for layer in layers for name in layer.active_adapters]  # type: ignore[union-attr]
        self._has_adapters = bool(layers)
        self._kinds = "|".join(map(re.escape, kinds - {"modules_to_save"})) or "(?!)"
        self._active = re.escape(active[0]) if active else "(?!)"

    def for_keys(self, keys: list[str]) -> dict[str, list[Entry]]:
        is_adapter = any(map(re.compile(rf"\.({self._kinds})(\.|$)").search, keys))
        aliases = defaultdict(list)
        for name, entry in self._entries.items() if self._has_adapters else ():
            for alias in self._in_adapter(name) if is_adapter else self._in_base(name):
                aliases[alias].append(entry)
        return {**aliases, **{name: [entry] for name, entry in self._entries.items()}}

    def _in_base(self, name: str) -> set[str]:
        """A module that an adapter trains whole begins as a copy of the original."""
        moved = r"(token_adapter\.)?base_layer|original_module|modules_to_save\.[^.]+"
        return {re.sub(rf"(?<![^.])({moved})\.", "", name)}

    def _in_adapter(self, name: str) -> set[str]:
        name = re.sub(rf"modules_to_save\.{self._active}\.", "", name)
        name = re.sub(rf"\.({self._kinds})\.{self._active}(?![^.])", r".\1", name)
        name = re.sub(r"(?<=lora_magnitude_vector)\.weight$", "", name)
        return {name, re.sub(r"(?<![^.])base_layer\.", "", name)}
