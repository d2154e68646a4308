"""Loading where the checkpoint or the model is in bitsandbytes' 4 bits.

A 4-bit layer's scales are no parameters, and its codes mean nothing without them. So a load never
changes such a weight. A checkpoint may hold the very weight that the layer has, as one of the same
run does. Any other is refused.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from paraminit import engines, tape
from paraminit._compat import bnb, torch_ops
from paraminit.base.boxes import Region, relative, steps, whole
from paraminit.base.source import Source
from paraminit.errors import WeightsError
from paraminit.introspection import is_instance
from paraminit.loading.entries import Entry, Found
from paraminit.loading.matching import match
from paraminit.loading.rename import Rename
from paraminit.ranks.dtensor import local
from paraminit.weights import Checkpoint
from paraminit.weights.checkpoint import refuse
from paraminit.weights.codes import Transposed, read_box
from paraminit.weights.four_bit import FourBit
from paraminit.weights.quantized import companions_of_4_bits


def oriented(
    model: nn.Module, entries: dict[str, Entry], checkpoint: Checkpoint, rename: Rename | None
) -> Checkpoint:
    """transformers transposes a `Conv1D`'s weight to quantize it, which only the model shows."""
    tensors = checkpoint.tensors
    if not any(isinstance(source, FourBit) for source in tensors.values()):
        return checkpoint
    transposed = {
        key: Transposed(tensors[key])
        for entry, found in match(model, entries, checkpoint, rename).found.items()
        if is_instance(entry.holdings[0].module, "transformers.pytorch_utils", "Conv1D")
        for key in found.keys
        if isinstance(tensors[key], FourBit)
    }
    return dataclasses.replace(checkpoint, tensors=tensors | transposed)


def state_of(entry: Entry) -> Any:
    """The `QuantState` of an entry that holds 4-bit codes, or None."""
    held = entry.holdings[0]
    of_layer = bnb.state_of(held.module) if held.key == "weight" else None
    return of_layer or (bnb.state_of_weight(held.tensor) if bnb.is_4_bit(held.tensor) else None)


def set_codes_aside(
    model: nn.Module, entries: dict[str, Entry], stored: Checkpoint, rename: Rename | None
) -> tuple[Checkpoint, dict[str, Source]]:
    """Takes out the codes that are for 4-bit weights, once their scales are found equal."""
    if not any(map(state_of, entries.values())):
        return stored, {}
    bnb.undo_cpu_packing(model)
    rest, codes, companions = dict(stored.tensors), {}, companions_of_4_bits(stored)
    for entry, found in match(model, entries, stored, rename).found.items():
        if (state := state_of(entry)) is None:
            continue
        for key in found.keys:
            if (own := companions.get(key)) and not _has_scales(state, own):
                raise _cannot_change(stored, entry, f"{key} has other scales")
            codes[key] = stored.tensors[key]
            for name in (key, *(f"{key}.{name}" for name in own or ())):
                rest.pop(name, None)
    return dataclasses.replace(stored, tensors=rest), codes


def check_codes_stay(checkpoint: Checkpoint, entry: Entry, found: Found) -> None:
    """Each rank compares its own part."""
    source, tensor = found.source, entry.holdings[0].tensor
    if bnb.is_8_bit(tensor) and source.dtype != tensor.dtype:
        raise refuse(
            checkpoint.label,
            f"{entry.name} is in bitsandbytes' 8 bits, and {found.keys[0]} is {source.dtype}. Make "
            "the 8-bit model from this checkpoint with from_pretrained.",
        )
    if state_of(entry) is None:
        return
    if (source.shape, source.dtype) != (entry.shape, tensor.dtype):
        form = f"{source.dtype} of shape {tuple(source.shape)}"
        raise _cannot_change(checkpoint, entry, f"{found.keys[0]} is {form}")
    if tape.is_pending(local(tensor)):
        raise _cannot_change(checkpoint, entry, "")
    for box, memory in engines.owner_of(tensor).destinations(tensor):
        if not all(_is_equal(source, part, memory[relative(part, box)]) for part in steps(box)):
            raise _cannot_change(checkpoint, entry, f"{found.keys[0]} has other codes")


def _has_scales(state: Any, companions: Mapping[str, Source]) -> bool:
    if any(map(tape.is_pending, bnb.scales_in(state))):
        return True  # the weight is lazy too, and is refused as such
    with torch_ops.plain_torch():
        own = state.as_dict(packed=True)
    return own.keys() == companions.keys() and all(
        (source.shape, source.dtype) == (own[name].shape, own[name].dtype)
        and _is_equal(source, whole(source.shape), own[name])
        for name, source in companions.items()
    )


def _is_equal(source: Source, box: Region, values: torch.Tensor) -> bool:
    """As bytes, because codes that are stored as floats include NaNs."""
    with torch_ops.plain_torch():
        pair = read_box(source, box, source.dtype), values.detach().cpu().contiguous()
        return torch.equal(*(each.view(-1).view(torch.uint8) for each in pair))


def _cannot_change(checkpoint: Checkpoint, entry: Entry, cause: str) -> WeightsError:
    return refuse(
        checkpoint.label,
        f"{entry.name} is in bitsandbytes' 4 bits, and a load cannot change such a weight"
        f"{f' ({cause})' if cause else ''}. Make the 4-bit model from this checkpoint with "
        "from_pretrained, or load into an unquantized model.",
    )
