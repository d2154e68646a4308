"""Load weights where the checkpoint or the model is in bitsandbytes' 4 bits.

A 4-bit layer's scales are not parameters, and its codes mean nothing without them. So a load never
changes such a weight. A checkpoint may have exactly the weight that the layer has, as a checkpoint
of the same run does. Any other weight for that layer is refused.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from paraminit import engines, tape
from paraminit._compat import bnb, torch_ops
from paraminit.base.boxes import Region, relative, steps, whole
from paraminit.base.raw import as_bytes
from paraminit.base.source import Source
from paraminit.errors import WeightsError
from paraminit.introspection import is_transformers_conv1d
from paraminit.loading.entries import Entry, Found
from paraminit.loading.matching import match
from paraminit.loading.rename import Rename
from paraminit.ranks.dtensor import local
from paraminit.weights import Checkpoint
from paraminit.weights.checkpoint import load_error
from paraminit.weights.codes import Transposed, read_box
from paraminit.weights.four_bit import FourBit
from paraminit.weights.quantized import companions_of_4_bits


def oriented(
    model: nn.Module, entries: dict[str, Entry], checkpoint: Checkpoint, rename: Rename | None
) -> Checkpoint:
    """Return the checkpoint with each 4-bit weight for a `Conv1D` transposed back.

    transformers transposes such a weight to quantize it, and only the model shows which these are.
    """
    tensors = checkpoint.tensors
    if not any(isinstance(source, FourBit) for source in tensors.values()):
        return checkpoint
    transposed = {
        key: Transposed(tensors[key])
        for entry, found in match(model, entries, checkpoint, rename).found.items()
        if is_transformers_conv1d(entry.holdings[0].module)
        for key in found.keys
        if isinstance(tensors[key], FourBit)
    }
    return dataclasses.replace(checkpoint, tensors=tensors | transposed)


def state_of(entry: Entry) -> Any:
    """Return the `QuantState` of an entry that has 4-bit codes, or None."""
    holding = entry.holdings[0]
    of_layer = bnb.state_of(holding.module) if holding.key == "weight" else None
    return of_layer or (
        bnb.state_of_weight(holding.tensor) if bnb.is_4_bit(holding.tensor) else None
    )


def set_codes_aside(
    model: nn.Module, entries: dict[str, Entry], stored: Checkpoint, rename: Rename | None
) -> tuple[Checkpoint, dict[str, Source]]:
    """Split off the codes that are for the model's 4-bit weights, and check their scales.

    Return the checkpoint without those codes and their companions, and the codes by key.
    """
    if not any(map(state_of, entries.values())):
        return stored, {}
    bnb.undo_cpu_packing(model)
    rest, codes, companions = dict(stored.tensors), {}, companions_of_4_bits(stored)
    for entry, found in match(model, entries, stored, rename).found.items():
        if (state := state_of(entry)) is None:
            continue
        for key in found.keys:
            if (scales := companions.get(key)) and not _has_scales(state, scales):
                raise _cannot_change(stored, entry, f"{key} has other scales")
            codes[key] = stored.tensors[key]
            for name in (key, *(f"{key}.{name}" for name in scales or ())):
                rest.pop(name, None)
    return dataclasses.replace(stored, tensors=rest), codes


def check_codes_stay(checkpoint: Checkpoint, entry: Entry, found: Found) -> None:
    """Raise if loading `found` would change a 4-bit weight, or cast values to 8-bit codes.

    Each rank compares only its own shard.
    """
    source, tensor = found.source, entry.holdings[0].tensor
    if bnb.is_8_bit(tensor) and source.dtype != tensor.dtype:
        raise load_error(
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
    """Return whether a layer's `QuantState` equals the checkpoint's `companions`."""
    if any(map(tape.is_pending, bnb.scales_in(state))):
        return True  # the weight is lazy too, so `check_codes_stay` refuses it
    with torch_ops.plain_torch():
        live = state.as_dict(packed=True)
    return live.keys() == companions.keys() and all(
        (source.shape, source.dtype) == (live[name].shape, live[name].dtype)
        and _is_equal(source, whole(source.shape), live[name])
        for name, source in companions.items()
    )


def _is_equal(source: Source, box: Region, values: torch.Tensor) -> bool:
    """Compare `box` of `source` with `values` as bytes: codes in a float dtype include NaNs."""
    with torch_ops.plain_torch():
        pair = read_box(source, box, source.dtype), values.detach().cpu().contiguous()
        return torch.equal(*map(as_bytes, pair))


def _cannot_change(checkpoint: Checkpoint, entry: Entry, cause: str) -> WeightsError:
    return load_error(
        checkpoint.label,
        f"{entry.name} is in bitsandbytes' 4 bits, and a load cannot change such a weight"
        f"{f' ({cause})' if cause else ''}. Make the 4-bit model from this checkpoint with "
        "from_pretrained, or load into an unquantized model.",
    )
