"""Tell which of a model's tensors belong to an adapter, and what checkpoints call them."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import nn

from paraminit.loading.entries import Entry
from paraminit.modules.holdings import walk

# This recognises adapters that PEFT did not make, and PEFT's prompts, which are in no layer.
_USUAL_NAME = re.compile(r"(^|[._])(lora|adapters?|prompt_encoder)([._\d]|$)", re.IGNORECASE)


class Adapters:
    """Answers questions about the names of a model's adapters.

    PEFT moves a layer's weights under `base_layer`, and leaves the adapter's name out of the keys
    that it saves. So the names in the model differ from the keys of both kinds of checkpoint.
    """

    def __init__(self, model: nn.Module, saved: str | None = None) -> None:
        """`saved` names the adapter in the checkpoint. The default is the first active one."""
        layers: list[Any] = [m for _, m in walk(model) if hasattr(type(m), "adapter_layer_names")]
        kinds = {kind for layer in layers for kind in layer.adapter_layer_names}
        others = {name for layer in layers for name in getattr(layer, "other_param_names", ())}
        active = [name for layer in layers for name in layer.active_adapters]
        self.has_layers = bool(layers)
        self._kinds, self._others = _any_of(kinds - {"modules_to_save"}), _any_of(others)
        self._active = _any_of([saved] if saved else active[:1])

    @staticmethod
    def is_named_so(name: str) -> bool:
        """Return whether `name` looks like the name of an adapter's tensor."""
        return bool(_USUAL_NAME.search(name)) and "base_layer" not in name

    def owner(self, name: str) -> str | None:
        """Return the name of the adapter that the model's tensor `name` belongs to, or None."""
        if match := re.search(rf"\.({self._kinds})\.([^.]+)", name):
            return match[2]
        return "unnamed" if self.is_named_so(name) else None

    def layer_of(self, name: str) -> str | None:
        """Return the path of the PEFT layer that has an adapter's tensor, or else None.

        A tensor in a copy from `modules_to_save` gives None too.
        """
        match = re.fullmatch(rf"(.*)\.({self._kinds})\..*", name)
        return match[1] if match else None

    def is_copy(self, name: str) -> bool:
        """Return whether `name` is in an adapter's own copy of a module, which it trains whole."""
        return ".modules_to_save." in name

    def is_never_saved(self, name: str) -> bool:
        """Return whether `name` is a table that PEFT makes anew from an adapter's config."""
        return bool(re.search(rf"\.({self._others})\.", name))

    def aliases(self, entries: dict[str, Entry], keys: list[str]) -> dict[str, list[Entry]]:
        """Map each name that a checkpoint with these `keys` may use to the entries it fills."""
        is_adapter = any(map(re.compile(rf"\.({self._kinds})(\.|$)").search, keys))
        aliases = defaultdict(list)
        if self.has_layers:
            for name, entry in entries.items():
                spellings = self._in_adapter(name) if is_adapter else {name_in_base(name)}
                for alias in spellings:
                    aliases[alias].append(entry)
        return {**aliases, **{name: [entry] for name, entry in entries.items()}}

    def _in_adapter(self, name: str) -> set[str]:
        """Return the keys that an adapter's checkpoint may have for the model's tensor `name`."""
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
    """Return the name that a PEFT model's tensor had in the base model.

    A copy in `modules_to_save` gets the original's name too, since it starts from the same values.
    """
    moved = r"(token_adapter\.)?base_layer|original_module|modules_to_save\.[^.]+"
    return re.sub(rf"(?<![^.])({moved})\.", "", name)


def _any_of(names: Iterable[str]) -> str:
    """Return a pattern that matches just these names, and so nothing if there are none."""
    return "|".join(map(re.escape, sorted(names))) or "(?!)"
