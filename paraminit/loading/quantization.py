"""Match a quantized checkpoint: as codes if the model has codes too, and otherwise as values."""

import contextlib
import dataclasses

import torch
from torch import nn

from paraminit.base.source import Source
from paraminit.errors import WeightsError
from paraminit.loading import four_bit
from paraminit.loading.entries import Entry
from paraminit.loading.matching import Match, match
from paraminit.loading.rename import Rename, renamed
from paraminit.modules.holdings import TensorKind
from paraminit.weights import Checkpoint
from paraminit.weights.quantized import (
    cannot_dequantize,
    dequantized,
    has_code_dtype,
    quantized_layers,
)


def match_quantized(
    model: nn.Module, entries: dict[str, Entry], stored: Checkpoint, rename: Rename | None
) -> tuple[Checkpoint, Match]:
    """Match a checkpoint, dequantizing it unless the model has places for its codes and scales.

    Return the checkpoint in the form that was matched, and the match.
    """
    rest, codes = four_bit.set_codes_aside(model, entries, stored, rename)
    if codes:
        return _match_values(model, entries, rest, rename, codes)
    if not (layers := quantized_layers(stored)):
        matched = match(model, entries, stored, rename)
        _check_no_codes_are_left(stored, entries, matched)
        return stored, matched
    new_names = {key: name for name, key in renamed(stored, rename).items()}
    places = set(map(_last_part, entries)) - {"weight", "bias"}
    if any(_last_part(new_names.get(key, "")) in places for layer in layers for key in layer):
        with contextlib.suppress(WeightsError):
            matched = match(model, entries, stored, rename)
            unused = set(matched.stray)
            placed = [layer for layer in layers if not unused.issuperset(layer)]
            if placed and all(map(unused.isdisjoint, placed)):
                _check_no_codes_are_left(stored, entries, matched)
                return stored, matched
    return _match_values(model, entries, stored, rename, {})


def _match_values(
    model: nn.Module,
    entries: dict[str, Entry],
    stored: Checkpoint,
    rename: Rename | None,
    codes: dict[str, Source],
) -> tuple[Checkpoint, Match]:
    """Dequantize and match a checkpoint. The `codes` for 4-bit weights are matched as they are."""
    # float32 holds the exact product, so the cast to the model's dtype is the only rounding.
    checkpoint = dequantized(stored, torch.float32)
    if codes:
        checkpoint = dataclasses.replace(checkpoint, tensors=checkpoint.tensors | codes)
    checkpoint = four_bit.oriented(model, entries, checkpoint, rename)
    matched = match(model, entries, checkpoint, rename)
    _check_no_codes_are_left(checkpoint, entries, matched)
    return checkpoint, matched


def _check_no_codes_are_left(
    checkpoint: Checkpoint, entries: dict[str, Entry], matched: Match
) -> None:
    """Raise if codes would be loaded into a floating-point parameter, or stand in its place.

    This uses dtypes and shapes, to catch the methods that no config and no name revealed.
    """
    lacking = {}
    for entry in entries.values():
        holding, found = entry.holdings[0], matched.found.get(entry)
        if four_bit.state_of(entry):
            continue
        if holding.kind is TensorKind.PARAMETER and (
            entry.stored or holding.tensor.is_floating_point()
        ):
            if found is None:
                lacking[_layer(entry.name)] = entry.name
            elif len(found.source.shape) > 1 and has_code_dtype(found.source):
                if not found.source.dtype.is_floating_point:
                    raise cannot_dequantize(checkpoint, found.keys[0], f" for {entry.name}")
            elif _is_packed(found.source, entry.shape):
                raise cannot_dequantize(checkpoint, found.keys[0], ", packed two to a byte")
    for key in matched.unused:
        source, name = checkpoint.tensors[key], lacking.get(_layer(key))
        if (
            name
            and key not in matched.harmless
            and len(source.shape) > 1
            and has_code_dtype(source)
        ):
            raise cannot_dequantize(checkpoint, key, f" in place of {name}")


def _is_packed(source: Source, shape: torch.Size) -> bool:
    """Return whether `source` is a matrix of `shape` in bitsandbytes' 4-bit codes.

    bitsandbytes saves those as one column, perhaps of a floating dtype.
    """
    is_column = len(shape) == 2 and source.shape[1:] == (1,) and shape[1] > 1
    return is_column and source.shape[0] * source.dtype.itemsize == (shape.numel() + 1) // 2


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]


def _layer(name: str) -> str:
    """Return the last three parts of the path of a tensor's module, which no prefix changes."""
    return ".".join(name.replace("base_layer.", "").split(".")[-4:-1])
