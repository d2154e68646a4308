"""Which of a model's tensors belong to an adapter, and what checkpoints call them."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import nn

from paraminit.loading.entries import Entry
from paraminit.modules.holdings import walk

# For adapters that PEFT did not make, and for PEFT's prompts, which are in no layer.
_USUAL_NAME = re.compile(r"(^|[._])(lora|adapters?|prompt_encoder)([._\d]|$)", re.IGNORECASE)


class Adapters:
    """PEFT moves a layer's weights under `base_layer`, and saves an adapter without its name."""

    def __init__(self, model: nn.Module, saved: str | None = None) -> None:
        """`saved` is the adapter that a checkpoint is of, by default the first active one."""
        layers: list[Any] = [m for _, m in walk(model) if hasattr(type(m), "adapter_layer_names")]
        kinds = {kind for layer in layers for kind in layer.adapter_layer_names}
        others = {name for layer in layers for name in getattr(layer, "other_param_names", ())}
        active = [name for layer in layers for name in layer.active_adapters]
        self.has_layers = bool(layers)
        self._kinds, self._others = _any_of(kinds - {"modules_to_save"}), _any_of(others)
        self._active = _any_of([saved] if saved else active[:1])

    @staticmethod
    def is_named_so(name: str) -> bool:
        return bool(_USUAL_NAME.search(name)) and "base_layer" not in name

    def owner(self, name: str) -> str | None:
        """The name of the adapter that a tensor of the model belongs to, if it does to one."""
        if found := re.search(rf"\.({self._kinds})\.([^.]+)", name):
            return found[2]
        return "unnamed" if self.is_named_so(name) else None

    def layer_of(self, name: str) -> str | None:
        """The path of the PEFT layer that holds an adapter's tensor, unless it is a whole copy."""
        found = re.fullmatch(rf"(.*)\.({self._kinds})\..*", name)
        return found[1] if found else None

    def is_copy(self, name: str) -> bool:
        """Whether it is in an adapter's own copy of a module, which it trains whole."""
        return ".modules_to_save." in name

    def is_never_saved(self, name: str) -> bool:
        """Whether it is a table that PEFT makes anew from an adapter's config."""
        return bool(re.search(rf"\.({self._others})\.", name))

    def aliases(self, entries: dict[str, Entry], keys: list[str]) -> dict[str, list[Entry]]:
        """The names under which a checkpoint with these `keys` may hold each entry."""
        is_adapter = any(map(re.compile(rf"\.({self._kinds})(\.|$)").search, keys))
        aliases = defaultdict(list)
        for name, entry in entries.items() if self.has_layers else ():
            for alias in self._in_adapter(name) if is_adapter else [name_in_base(name)]:
                aliases[alias].append(entry)
        return {**aliases, **{name: [entry] for name, entry in entries.items()}}

    def _in_adapter(self, name: str) -> set[str]:
        # With a resized embedding, PEFT saves an adapter's copy of it under this name too.
        repeated = re.sub(rf"(?<=modules_to_save)\.{self._active}\.", ".", name)
        name = re.sub(rf"modules_to_save\.{self._active}\.", "", name)
        tables = rf"\.({self._kinds}|{self._others})"
        name = re.sub(rf"{tables}\.{self._active}(?![^.])", r".\1", name)
        name = re.sub(r"(?<=lora_magnitude_vector)\.weight$", "", name)
        # PEFT nests one wrapper for each of a module's `target_parameters`, so only the number of
        # `base_layer` parts tells their adapters apart.
        if re.search(rf"{tables}(?![^.])", name):
            return {name}
        return {name, repeated, re.sub(r"(?<![^.])base_layer\.", "", name)}


def name_in_base(name: str) -> str:
    """A module that an adapter trains whole begins as a copy of the original."""
    moved = r"(token_adapter\.)?base_layer|original_module|modules_to_save\.[^.]+"
    return re.sub(rf"(?<![^.])({moved})\.", "", name)


def _any_of(names: Iterable[str]) -> str:
    """A pattern that matches just these names, and so nothing if there are none."""
    return "|".join(map(re.escape, sorted(names))) or "(?!)"
