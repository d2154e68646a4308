"""Run a norm on the kernel that was chosen for its input's device."""

from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import forward_ad

from paraminit._compat.torch_ops import in_func_transform
from paraminit.norms import apex, blocked

TORCH, APEX, BLOCKED = "torch", "apex", "blocked"
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
DEFAULT_EPS = torch.finfo(torch.float32).eps

Kernels: TypeAlias = dict[str, str]
"""The kernel's name for each device type. Other devices use torch's kernel."""
StockNorm: TypeAlias = nn.GroupNorm | nn.LayerNorm | nn.RMSNorm


def kernel_for(layer: nn.Module, x: Tensor, weight: Tensor | None) -> str | None:
    """Return the kernel for this call, or None to use the layer's original forward."""
    # Tracers, transforms and tensor subclasses know only torch's operators.
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return None
    settings = vars(layer)
    if "_kernels" not in settings:
        return None
    kernel = settings["_kernels"].get(x.device.type, TORCH)
    if kernel == BLOCKED and x.numel() < settings.get("_min_elements", blocked.MIN_ELEMENTS):
        return None
    ordinary = _is_ordinary(x) and (weight is None or _is_ordinary(weight))
    return kernel if ordinary and not in_func_transform() else None


def _is_ordinary(tensor: Tensor) -> bool:
    """Return whether `tensor` is a plain, non-empty floating tensor, as our kernels need."""
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and tensor.dtype in DTYPES
        and not (tensor.is_nested or tensor.is_meta)
        and tensor.numel() > 0
        and forward_ad.unpack_dual(tensor).tangent is None
    )


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """Return autocast's dtype on `x`'s device, or None if autocast is off there."""
    device = x.device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


def normalize(
    layer: StockNorm, x: Tensor, weight: Tensor | None, bias: Tensor | None, kernel: str, eps: Any
) -> Tensor:
    """Compute `layer`'s stock forward on `kernel`, with these parameters and this `eps`."""
    if isinstance(layer, nn.GroupNorm):
        y = apex.group_norm(x, layer.num_groups, weight, bias, eps) if kernel == APEX else None
        return F.group_norm(x, layer.num_groups, weight, bias, eps) if y is None else y
    shape = layer.normalized_shape
    if isinstance(layer, nn.LayerNorm):
        y = apex.layer_norm(x, shape, weight, bias, eps) if kernel == APEX else None
        return F.layer_norm(x, shape, weight, bias, eps) if y is None else y
    if kernel == TORCH or x.shape[-len(shape) :] != shape:
        return F.rms_norm(x, shape, weight, eps)
    return rms_norm(x, shape, weight, DEFAULT_EPS if eps is None else eps, x.dtype, kernel)


def rms_norm(
    x: Tensor,
    shape: tuple[int, ...],
    weight: Tensor | None,
    eps: float,
    dtype: torch.dtype,
    kernel: str,
) -> Tensor:
    """Compute RMSNorm for any mix of dtypes. The result has `dtype` and the layout of `x`."""
    y: Tensor | None
    if kernel == BLOCKED:
        y = blocked.rms_norm(x, shape, weight, eps, dtype)
    else:
        # The fused kernels take one dtype, and compute in fp32 whichever it is.
        common = x.dtype if weight is None else torch.promote_types(x.dtype, weight.dtype)
        rows = x.to(common)
        if weight is not None:
            weight = weight.to(common)
        with torch.autocast(x.device.type, enabled=False):
            y = apex.rms_norm(rows, shape, weight, eps) if kernel == APEX else None
            y = (F.rms_norm(rows, shape, weight, eps) if y is None else y).to(dtype)
    # Keep the layout of `x`: callers may transpose the result back and `view` it.
    return y if x.is_contiguous() else torch.empty_like(x, dtype=dtype).copy_(y)
