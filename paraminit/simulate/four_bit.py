"""Give a twin the weights, the scales and the allocations of bitsandbytes' 4-bit layers."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from paraminit._compat import bnb
from paraminit._compat.torch_module import parameters_of
from paraminit.introspection import is_transformers_conv1d

KINDS = ("nf4", "fp4", "nf4-double", "fp4-double")
# The elements in a quantization block, and the scales in a block of the second quantization.
_BLOCK, _BLOCK_OF_SCALES = 64, 256


def layers_to_quantize(model: nn.Module) -> list[Any]:
    """Return the frozen linear layers except the output head, as transformers chooses them.

    Adapters are trainable, so they are left out.
    """
    owners = (module for module in model.modules() if hasattr(module, "get_output_embeddings"))
    heads = {owner.get_output_embeddings() for owner in owners}  # type: ignore[operator]
    linear: list[Any] = [
        module
        for module in model.modules()
        if type(module) is nn.Linear or is_transformers_conv1d(module)
    ]
    return [layer for layer in linear if layer not in heads and not layer.weight.requires_grad]


def shrink(twin: nn.Module, kind: str | None, dtype: torch.dtype | None) -> None:
    """Imitate 4-bit layers in `twin`: existing ones and, with a `kind`, those to be quantized.

    The packed 4-bit weight is given the engine's compute `dtype`, as with bitsandbytes'
    `quant_storage`, since the engine would cast a weight of any other floating dtype.
    """
    for layer in twin.modules():
        if (state := bnb.state_of(layer)) is not None:
            _stand_in(layer, state.shape, state.blocksize, state.nested)
    if kind is None:
        return
    for layer in layers_to_quantize(twin):
        shape = layer.weight.shape[::-1] if is_transformers_conv1d(layer) else layer.weight.shape
        storage = dtype or layer.weight.dtype
        numel = math.ceil(layer.weight.numel() / 2 / storage.itemsize)
        codes = torch.empty(numel, 1, dtype=storage, device="meta")
        parameters_of(layer)["weight"] = nn.Parameter(codes, requires_grad=False)
        _stand_in(layer, shape, _BLOCK, kind.endswith("double"))


def _stand_in(layer: Any, shape: torch.Size, block: int, is_double: bool) -> None:
    """Give `layer` a buffer as large as its scales, and a forward that only allocates."""
    blocks = math.ceil(shape.numel() / block)
    size = blocks + 4 * math.ceil(blocks / _BLOCK_OF_SCALES) if is_double else 4 * blocks
    layer.register_buffer("scales", torch.empty(size, dtype=torch.uint8, device="meta"))
    vars(layer)["forward"] = partial(_forward, shape[0], vars(layer).get("compute_dtype"))


def _forward(width: int, dtype: torch.dtype | None, x: Tensor) -> Tensor:
    return _Matmul.apply(x.to(dtype or x.dtype), width).to(x.dtype)


class _Matmul(torch.autograd.Function):
    """Allocates as a 4-bit matmul does: a temporary weight in each pass, and no saved input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, width: int) -> Tensor:
        ctx.columns = x.size(-1)
        return x @ x.new_empty(ctx.columns, width)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ gradient.new_empty(gradient.size(-1), ctx.columns), None
