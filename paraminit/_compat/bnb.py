"""The state that bitsandbytes keeps on its 4-bit layers, and the names of its operators.

This module never imports bitsandbytes.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

QUANTIZE_4BIT = "bitsandbytes::quantize_4bit"
"""(values, block size, "nf4" or "fp4", storage dtype) -> packed codes, and one scale for each
quantization block."""
QUANTIZE_SCALES = "bitsandbytes::quantize_blockwise"
"""(values, table, block size) -> a byte for each value, and a scale per quantization block."""
_SAVE = "_save_to_state_dict"
_HOME = "bitsandbytes.nn.modules"


def asks_for_4_bits(config: Any) -> bool:
    """Return whether a `quantization_config` of transformers, or its dict, asks for 4 bits."""
    values = config if isinstance(config, dict) else config.to_dict()
    return bool(values.get("load_in_4bit"))


def is_4_bit_class(cls: type) -> bool:
    return cls is getattr(sys.modules.get(_HOME), "Params4bit", None)


def is_4_bit(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, getattr(sys.modules.get(_HOME), "Params4bit", ()))


def is_8_bit(tensor: torch.Tensor) -> bool:
    is_of_class = isinstance(tensor, getattr(sys.modules.get(_HOME), "Int8Params", ()))
    return is_of_class and tensor.dtype == torch.int8


def state_of_weight(weight: object) -> Any:
    """Return the weight's `QuantState`, or None."""
    return getattr(weight, "quant_state", None)


def state_of(module: nn.Module) -> Any:
    """Return a `Linear4bit`'s `QuantState`, or None for any other module.

    The state stays on the layer when FSDP replaces the weight.
    """
    return _state_in(module, "Linear4bit")


def state_of_embedding(module: nn.Module) -> Any:
    """Return an `Embedding4bit`'s `QuantState`, or None for any other module."""
    return _state_in(module, "Embedding4bit")


def _state_in(module: nn.Module, class_name: str) -> Any:
    if not isinstance(module, getattr(sys.modules.get(_HOME), class_name, ())):
        return None
    return state_of_weight(getattr(module, "weight", None)) or getattr(module, "quant_state", None)


def scales_in(state: Any) -> list[torch.Tensor]:
    """Return the scales in a `QuantState`. Double quantization adds their mean and own scales."""
    return [state.absmax, state.offset, state.state2.absmax] if state.nested else [state.absmax]


def tables_in(state: Any) -> list[torch.Tensor]:
    """Return the lookup tables in a `QuantState`, which give the value of each code."""
    return [state.code, state.state2.code] if state.nested else [state.code]


def has_stock_state_dict(module: nn.Module) -> bool:
    """Return whether `module` saves as `Linear4bit` does: its tensors, and `saved_scales`."""
    stock = getattr(getattr(sys.modules.get(_HOME), "Linear4bit", None), _SAVE, None)
    return stock is not None and getattr(getattr(module, _SAVE), "__func__", None) is stock


def saved_scales(weight: object) -> dict[str, torch.Tensor]:
    """Return the quantization state of `weight`, by its keys in the layer's state dict."""
    state = state_of_weight(weight)
    saved = state.as_dict(packed=True) if state else {}
    return {f"weight.{name}": tensor for name, tensor in saved.items()}


def undo_cpu_packing(model: nn.Module) -> None:
    """Restore the order of the codes, which inference on some CPUs changes.

    A layer's `state_dict` does that as a side effect.
    """
    for layer in model.modules():
        if getattr(state_of(layer), "packing_format_for_cpu", False):
            layer.state_dict()


@contextlib.contextmanager
def no_scales_in_state_dict(model: nn.Module) -> Iterator[None]:
    """Leave the 4-bit layers' scales out of state dicts inside the `with` block.

    A layer's state dict has the mean of its scales as text, and computing that mean needs the whole
    weight.
    """
    layers = [module for module in model.modules() if state_of(module)]
    # Skip the layers that an enclosing `with` block has changed already.
    layers = [layer for layer in layers if _SAVE not in vars(layer)]
    for layer in layers:
        vars(layer)[_SAVE] = functools.partial(getattr(nn.Module, _SAVE), layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)[_SAVE]
