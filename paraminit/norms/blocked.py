"""RMSNorm for the CPU, where torch has no fused kernel.

Torch's RMSNorm takes a dozen passes over memory and saves two fp32 copies of its input. This
version works on blocks of rows that fit the cache, runs backward on torch's fused LayerNorm kernel,
and saves only its input and one number per row. It needs no compiler.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from paraminit._compat.torch_ops import layer_norm_backward

# Below this size, as when decoding token by token, the call costs more than the kernel saves.
MIN_ELEMENTS = 1 << 18
_BLOCK_ELEMENTS_PER_THREAD = 1 << 17


def rms_norm(
    x: Tensor, shape: tuple[int, ...], weight: Tensor | None, eps: float, dtype: torch.dtype
) -> Tensor:
    """Compute `F.rms_norm` in fp32, and round the result once, to `dtype`."""
    return _RMSNorm.apply(x, weight, shape, eps, dtype)


def _blocks(width: int, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """Cut `tensors` into matching blocks of rows. The first tensor has rows of `width`."""
    rows = tensors[0].numel() // width
    step = max(_BLOCK_ELEMENTS_PER_THREAD * torch.get_num_threads() // width, 1)
    matrices = tuple(tensor.reshape(rows, -1) for tensor in tensors)
    if rows <= step:
        return [matrices]
    return list(zip(*(matrix.split(step) for matrix in matrices), strict=True))


class _RMSNorm(torch.autograd.Function):
    """The blocked kernel. `rstd` is the reciprocal of each row's root mean square."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        shape: tuple[int, ...],
        eps: float,
        dtype: torch.dtype,
    ) -> Tensor:
        width = torch.Size(shape).numel()
        gain = None if weight is None else weight.float().flatten()
        y = x.new_empty(x.shape, dtype=dtype)
        rstd = x.new_empty(x.numel() // width, dtype=torch.float32)
        for x_rows, y_rows, rstd_rows in _blocks(width, x, y, rstd):
            rows = x_rows.float()
            torch.linalg.vector_norm(rows, dim=1, keepdim=True, out=rstd_rows)
            rstd_rows.square_().div_(width).add_(eps).rsqrt_()
            rows = rows * rstd_rows if rows is x_rows else rows.mul_(rstd_rows)
            y_rows.copy_(rows if gain is None else rows.mul_(gain))
        ctx.save_for_backward(x, weight, rstd)
        ctx.shape, ctx.eps = shape, eps
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, rstd = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *_composite_backward(ctx, grad, x, weight), None, None, None
        width, needs_weight_grad = torch.Size(ctx.shape).numel(), ctx.needs_input_grad[1]
        gain = rstd.new_ones(width) if weight is None else weight.float().flatten()
        grad_x, grad_gain = x.new_empty(x.shape), torch.zeros_like(gain)
        for x_rows, grad_rows, rstd_rows, out in _blocks(width, x, grad, rstd, grad_x):
            grad_rows = grad_rows.float().contiguous()
            rows, block_grad_gain = layer_norm_backward(
                grad_rows, x_rows.float(), rstd_rows, gain, needs_weight_grad
            )
            # LayerNorm's gradient differs by one term, for the mean that it subtracts.
            centring = torch.mv(grad_rows, gain).unsqueeze_(1).mul_(rstd_rows)
            out.copy_(rows.add_(centring, alpha=1 / width))
            if needs_weight_grad:
                grad_gain += block_grad_gain
        return grad_x, grad_gain.view(ctx.shape) if needs_weight_grad else None, None, None, None


def _composite_backward(
    ctx: Any, grad: Tensor, x: Tensor, weight: Tensor | None
) -> list[Tensor | None]:
    """Return the gradients by torch's own operators, which can be differentiated again."""
    needs = ctx.needs_input_grad[:2]
    inputs: list[Any] = [t for t, needed in zip((x, weight), needs, strict=True) if needed]
    y = F.rms_norm(x.float(), ctx.shape, None if weight is None else weight.float(), ctx.eps)
    grads = iter(torch.autograd.grad(y, inputs, grad.float(), create_graph=True))
    return [next(grads) if needed else None for needed in needs]
