"""Decide whether a checkpoint has the residual weights that an adapter such as PiSSA needs.

PiSSA and similar methods split a weight in two: the adapter, and a residual that stays in the
layer. Such an adapter is right only on top of the residual. On the original weight it would count
twice. The residual and the original have the same name and shape, so other evidence must show which
of them a checkpoint has.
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
# Rounding to 16 bits changes a value by less than this fraction of the largest value.
_ROUNDING = 2**-7


def splits_weights(init_lora_weights: object) -> bool:
    """Return whether this setting of PEFT computes the adapter from its layer's weight."""
    return str(init_lora_weights).lower().startswith(_FROM_THE_WEIGHT)


class SavedAdapter:
    """The config beside an adapter's checkpoint, as evidence of which weights it needs."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        path = checkpoint.folder and checkpoint.folder / ADAPTER_CONFIG
        self._config = read_json(path) if path and path.is_file() else None

    def goes_with(self, weight: Found) -> bool:
        """Return whether the config shows that `weight` is right for this adapter.

        Any weight is right if the saved `init_lora_weights` splits nothing. Otherwise the first row
        of `weight` must differ from the original model's, which shows that it is the residual.
        """
        if self._config is None:
            return False
        if not splits_weights(self._config.get("init_lora_weights")):
            return True
        original = self._base.tensors.get(weight.keys[0]) if self._base else None
        if original is None or original.shape != weight.source.shape:
            return False
        row = (slice(0, 1), *(slice(0, size) for size in original.shape[1:]))
        with torch_ops.plain_torch():
            old, new = (
                read_box(source, row, torch.float32) for source in (original, weight.source)
            )
            return bool((old - new).abs().max() > _ROUNDING * old.abs().max())

    @functools.cached_property
    def _base(self) -> Checkpoint | None:
        """The original model's checkpoint, if it is on disk. This check is not worth a download."""
        name = (self._config or {}).get("base_model_name_or_path")
        try:
            return open_weights(Path(name))[0] if name else None
        except (OSError, WeightsError):
            return None
