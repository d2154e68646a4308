"""Call NVIDIA apex's norm kernels. Each norm function returns None if apex has no kernel for it."""

import functools
import importlib
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor, nn

DEVICE_TYPE = "cuda"


@functools.cache
def _load(module: str, extension: str) -> ModuleType | None:
    """Import `module`, or return None if it or its compiled `extension` is missing.

    apex can be installed without its extensions, and then fails only when called.
    """
    try:
        importlib.import_module(extension)
        return importlib.import_module(module)
    except ImportError:
        return None


def _row_norms() -> ModuleType | None:
    return _load("apex.normalization.fused_layer_norm", "fused_layer_norm_cuda")


def _group_norms() -> ModuleType | None:
    return _load("apex.contrib.group_norm", "group_norm_cuda")


def serves(layer: nn.Module) -> bool:
    """Return whether apex has a kernel for this kind of layer, and a device to run it on."""
    if not torch.get_device_module(DEVICE_TYPE).is_available():
        return False
    if isinstance(layer, nn.GroupNorm):
        return layer.affine and _group_norms() is not None
    if isinstance(layer, nn.LayerNorm) and layer.elementwise_affine and layer.bias is None:
        return False
    return _row_norms() is not None


def _one_dtype(x: Tensor, *parameters: Tensor | None) -> bool:
    return all(p is not None and p.dtype == x.dtype for p in parameters)


def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor | None:
    if (apex := _row_norms()) is None:
        return None
    if weight is None and bias is None:
        return apex.fused_layer_norm(x, shape, eps)
    if not _one_dtype(x, weight, bias):
        return None
    return apex.fused_layer_norm_affine(x, weight, bias, shape, eps)


def rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float) -> Tensor | None:
    if (apex := _row_norms()) is None:
        return None
    if weight is None:
        return apex.fused_rms_norm(x, shape, eps)
    return apex.fused_rms_norm_affine(x, weight, shape, eps) if _one_dtype(x, weight) else None


def group_norm(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor | None:
    channels_last = x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last)
    if not (channels_last and _one_dtype(x, weight, bias)):
        return None
    if (layer := _group_norm_layer(groups, x.shape[1], eps, x.device)) is None:
        return None
    y = torch.func.functional_call(layer, {"weight": weight, "bias": bias}, x)  # type: ignore
    if y.requires_grad:
        # apex's backward accepts only channels-last gradients.
        y.register_hook(lambda grad: grad.contiguous(memory_format=torch.channels_last))
    return y


@functools.cache
def _group_norm_layer(
    groups: int, channels: int, eps: float, device: torch.device
) -> nn.Module | None:
    """Return an apex GroupNorm to call with our weights.

    apex has no public function for this, and only its layer knows which sizes its kernels take.
    """
    apex = _group_norms()
    return None if apex is None else apex.GroupNorm(groups, channels, eps, device=device)
