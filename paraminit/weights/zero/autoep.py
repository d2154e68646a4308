"""Undo the names and the packing that AutoEP gives to a mixture-of-experts layer.

AutoEP replaces the model's layer with a layer of its own. The router's tensors move to
`router.gate`, the experts' fused `gate_up_proj` is cut into `w1` and `w3`, and `down_proj` becomes
`w2`. The save records the original names only where the config overrides them. All of DeepSpeed's
presets use the same names, apart from the shared expert's, so those defaults are written out here.
For a live engine, `engines/deepspeed/autoep.py` asks AutoEP's parser instead. The parser needs
DeepSpeed and the model, which a reader of files may lack.
"""

from typing import Any

import torch

from paraminit.base.boxes import whole
from paraminit.base.source import Source
from paraminit.weights.chunks import Chunked, OpenChunk
from paraminit.weights.zero.folder import Folder


class AutoEpNames:
    """Translates AutoEP's names and tensors back to those of the unmodified model."""

    def __init__(self, folder: Folder, layers: list[dict[str, Any]]) -> None:
        self._folder, self._renamed, self._aliases = folder, dict[str, str](), list[str]()
        self._second_halves: dict[str, str] = {}
        for layer in layers:
            self._add(f"{layer['module_path']}." if layer["module_path"] else "")

    def name(self, name: str) -> str | None:
        """Return the model's name for a saved `name`, or None for AutoEP's alias of the router."""
        if name.startswith(tuple(self._aliases)):
            return None
        old = next((old for old in self._renamed if name.startswith(old)), None)
        return name if old is None else self._renamed[old] + name.removeprefix(old)

    def tensors(self, wholes: dict[str, Source]) -> dict[str, Source]:
        """Return the whole tensors under the model's names, with `w1` and `w3` fused again."""
        if not self._renamed:
            return wholes
        tensors = {}
        for name, source in wholes.items():
            if name in self._second_halves:
                source = self._fused(name, source, wholes.get(self._second_halves[name]))
            if (new := self.name(name)) and name not in self._second_halves.values():
                tensors[new] = source
        return tensors

    def _add(self, layer: str) -> None:
        """Record the renames and aliases of the AutoEP layer whose prefix is `layer`."""
        config = self._folder.first["ds_config"].get("expert_parallel", {})
        router = layer + (config.get("router_pattern") or "gate")
        experts = layer + (config.get("expert_pattern") or "experts")
        gate_up = config.get("expert_w1") or "gate_up_proj"
        # Only Qwen's presets have a gate for the shared expert, and they say `shared_expert`.
        has_gate = f"{layer}shared_experts_gate.weight" in self._folder.first["module"]
        shared = config.get("shared_experts_pattern") or f"shared_expert{'' if has_gate else 's'}"
        shared_gate = config.get("shared_experts_gate_pattern") or "shared_expert_gate"
        self._renamed |= {
            f"{layer}router.gate.": f"{router}.",
            f"{layer}router.": f"{router}.",
            f"{layer}experts.w1": f"{experts}.{gate_up}",
            f"{layer}experts.w2": f"{experts}.{config.get('expert_w2') or 'down_proj'}",
            f"{layer}experts.w3": f"{experts}.{config.get('expert_w3') or gate_up}",
            f"{layer}shared_experts.": f"{layer}{shared}.",
            f"{layer}shared_experts_gate.": f"{layer}{shared_gate}.",
        }
        if not config.get("expert_w3"):
            self._second_halves[f"{layer}experts.w1"] = f"{layer}experts.w3"
        for name in self._folder.first["module"]:
            child, _, rest = name.removeprefix(layer).partition(".")
            if name.startswith(layer) and rest == "gate.weight" and child not in _CHILDREN:
                self._aliases.append(f"{layer}{child}.")

    def _fused(self, name: str, gate: Source, up: Source | None) -> Source:
        """Return `gate` and `up` concatenated along the rows of each expert."""
        if up is None:
            raise self._folder.load_error(
                f"it has {name} without w3, and the model has both in one."
            )
        experts, rows, columns = gate.shape
        first, _, last = whole(gate.shape)
        halves = [
            OpenChunk((first, slice(start, start + rows), last), half)
            for start, half in ((0, gate), (rows, up))
        ]
        shape = torch.Size([experts, 2 * rows, columns])
        return Chunked(self._folder.path, name, shape, gate.dtype, halves)


_CHILDREN = ("router", "shared_experts")
