"""PiSSA and its like split a weight in two: the adapter, and a residual that stays in the layer.

Such an adapter is right only on top of the residual. On the original weight it would count twice.
The two have the same name and shape, so other evidence must show which of them a checkpoint holds.
"""

import functools
from pathlib import Path

import torch

from paraminit._compat import torch_ops
from paraminit.errors import WeightsError
from paraminit.loading.entries import Found
from paraminit.weights import Checkpoint
from paraminit.weights.codes import read_box
from paraminit.weights.folders import ADAPTER_CONFIG, read_json
from paraminit.weights.opening import open_weights

# The values of PEFT's `init_lora_weights` that compute an adapter from its layer's weight.
_FROM_THE_WEIGHT = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra", "mica")
# More than rounding to 16 bits changes a value, as a share of the largest one.
_ROUNDING = 2**-7


def splits_weights(init_lora_weights: object) -> bool:
    return str(init_lora_weights).lower().startswith(_FROM_THE_WEIGHT)


class SavedAdapter:
    """What the config beside an adapter's checkpoint says about the weights that it needs."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        path = checkpoint.folder and checkpoint.folder / ADAPTER_CONFIG
        self._config = read_json(path) if path and path.is_file() else None

    def goes_with(self, weight: Found) -> bool:
        """Whether PEFT would not split `weight` again, or it is not the one that was split."""
        if self._config is None:
            return False
        if not splits_weights(self._config.get("init_lora_weights")):
            return True
        original = self._base.tensors.get(weight.keys[0]) if self._base else None
        if original is None or original.shape != weight.source.shape:
            return False
        row = (slice(0, 1), *(slice(0, size) for size in original.shape[1:]))
        with torch_ops.plain_torch():
            old, new = (read_box(each, row, torch.float32) for each in (original, weight.source))
            return bool((old - new).abs().max() > _ROUNDING * old.abs().max())

    @functools.cached_property
    def _base(self) -> Checkpoint | None:
        """Only one on disk: this check is not worth a download."""
        name = (self._config or {}).get("base_model_name_or_path")
        try:
            return open_weights(Path(name))[0] if name else None
        except (OSError, WeightsError):
            return None
