"""Give a stand-in's 4-bit layers the scales that bitsandbytes puts into their state dicts.

An engine shards only the codes, and every rank holds all the scales. So the scales are saved like
parameters without declared replicas: the ranks compare their values, and a file's writer uses its
own copy.
"""

import copy
from typing import Any

import torch
from torch import nn

from paraminit import engines, tape
from paraminit._compat import bnb
from paraminit.modules.holdings import walk
from paraminit.saving.local_tensors import LocalTensor
from paraminit.weights.codes import read_box


def layers_in(stand_in: nn.Module) -> dict[str, Any]:
    """Return the 4-bit layers by name."""
    return {name: module for name, module in walk(stand_in) if bnb.state_of(module)}


def add_scales(layers: dict[str, Any]) -> None:
    """Give each layer's weight a quantization state whose scales are placeholders.

    For a lazy layer with double quantization, this quantizes the weight to find the scales' mean.
    """
    for name, layer in layers.items():
        state = copy.copy(bnb.state_of(layer))
        state.absmax = _placeholder_for(f"{name}.weight.absmax", state.absmax)
        if state.nested:
            state.state2 = copy.copy(state.state2)
            state.state2.absmax = _placeholder_for(
                f"{name}.weight.nested_absmax", state.state2.absmax
            )
            if tape.is_pending(state.offset):
                state.offset = read_box(tape.source_of(state.offset), (), state.offset.dtype)
        layer.weight.quant_state = state


def uncounted(stand_in: nn.Module) -> dict[str, int]:
    """Return, for each packed 4-bit weight, its number of 4-bit values minus its `numel()`.

    transformers counts each 4-bit value in its total of parameters.
    """
    weights = {f"{name}.weight": layer.weight for name, layer in layers_in(stand_in).items()}
    return {
        name: weight.numel() * (2 * weight.dtype.itemsize - 1) for name, weight in weights.items()
    }


def _placeholder_for(name: str, scales: torch.Tensor) -> torch.Tensor:
    return tape.from_source(LocalTensor(name, engines.whole_tensor(scales), True, (), None))
