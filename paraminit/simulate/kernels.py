"""Make fake CPU tensors save for the backward pass what CUDA's kernels would.

Most operators save the same tensors on every device. Attention, dropout and RMSNorm do not: they
are fused on a GPU, and not on the CPU.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from paraminit._compat import torch_ops, torch_trace

aten = torch.ops.aten
_HALF = (torch.float16, torch.bfloat16)
_LARGEST_FLASH_HEAD = 256


@contextlib.contextmanager
def as_on_a_gpu(notes: set[str]) -> Iterator[None]:
    """Imitate the GPU's kernels. Attention that no fused kernel accepts adds a note to `notes`."""
    kernels: dict[Any, Callable[..., Any]] = {
        aten.scaled_dot_product_attention.default: partial(_attention, notes),
        aten.dropout.default: _dropout,
        aten.rms_norm.default: _rms_norm,
    }
    with torch_trace.replaced_on_the_cpu({op: partial(_call, op, k) for op, k in kernels.items()}):
        yield


def _call(op: Any, kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
    """Run `kernel` on fake tensors, and the stock operator if `kernel` returns None.

    Real tensors also get the stock operator, since other threads may be computing meanwhile.
    """
    if isinstance(args[0], torch_trace.FakeTensor):
        if (output := kernel(**torch_ops.named_arguments(op, args, kwargs))) is not None:
            return output
    return torch_ops.decompose(op, args, kwargs)


def _attention(notes: set[str], query: Tensor, key: Tensor, value: Tensor, **rest: Any) -> Tensor:
    """Run the first of the flash, memory-efficient and math kernels that torch would accept."""
    mask, scale, options = rest["attn_mask"], rest["scale"], (rest["dropout_p"], rest["is_causal"])
    widths = {tensor.size(-1) for tensor in (query, key, value)}
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.empty_like(mask, dtype=query.dtype)
    if query.dim() == key.dim() == 4 and query.dtype in (*_HALF, torch.float32):
        is_flash = query.dtype in _HALF and len(widths) == 1 and max(widths) <= _LARGEST_FLASH_HEAD
        if is_flash and mask is None:
            return torch_trace.flash_attention(query, key, value, *options, scale=scale)
        if query.size(1) == key.size(1):
            bias = None if mask is None else mask.expand(*query.shape[:3], key.size(2))
            return torch_trace.efficient_attention(
                query, key, value, bias, True, *options, scale=scale
            )
    notes.add(
        "No fused kernel takes this attention, so it keeps whole score matrices. With fewer "
        "key-value heads than heads, that needs 16 bits: set sharding.param_dtype to bf16."
    )
    return torch_trace.math_attention(
        query, key, value, mask, *options, scale=scale, enable_gqa=rest["enable_gqa"]
    )


def _dropout(input: Tensor, p: float, train: bool) -> Tensor | None:
    """Run fused dropout. Its mask has one byte per element, and the CPU's has the input's dtype."""
    return torch.native_dropout(input, p, train)[0] if train and 0 < p < 1 else None


def _rms_norm(input: Tensor, weight: Tensor | None, **_: Any) -> Tensor | None:
    is_fused = weight is None or weight.dtype == input.dtype
    return _FusedNorm.apply(input, weight) if is_fused else None


class _FusedNorm(torch.autograd.Function):
    """Saves what the fused RMSNorm does: the input, the weight and one float32 per row."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, x.new_empty(x.shape[:-1], dtype=torch.float32))
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        wanted = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
        return tuple(torch.empty_like(t) if is_needed else None for t, is_needed in wanted)
