"""The classes whose forwards replace those of a model's norms."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from paraminit.norms.kernels import (
    APEX,
    DEFAULT_EPS,
    TORCH,
    StockNorm,
    autocast_dtype,
    kernel_for,
    normalize,
    rms_norm,
)


class LPGroupNorm(nn.GroupNorm):
    """A GroupNorm that runs in autocast's dtype instead of fp32, and is stock outside autocast."""

    def forward(self, input: Tensor) -> Tensor:
        return _forward(self, input, self.bias, low_precision=True)


class LPLayerNorm(nn.LayerNorm):
    """A LayerNorm that runs in autocast's dtype instead of fp32, and is stock outside autocast."""

    def forward(self, input: Tensor) -> Tensor:
        return _forward(self, input, self.bias, low_precision=True)


class LPRMSNorm(nn.RMSNorm):
    """An RMSNorm that runs in autocast's dtype instead of fp32, and is stock outside autocast."""

    def forward(self, x: Tensor) -> Tensor:
        return _forward(self, x, None, low_precision=True)


class FastGroupNorm(nn.GroupNorm):
    """A GroupNorm on the kernel that `apply_fast_norms` chose for each device."""

    def forward(self, input: Tensor) -> Tensor:
        return _forward(self, input, self.bias, low_precision=False)


class FastLayerNorm(nn.LayerNorm):
    """A LayerNorm on the kernel that `apply_fast_norms` chose for each device."""

    def forward(self, input: Tensor) -> Tensor:
        return _forward(self, input, self.bias, low_precision=False)


class FastRMSNorm(nn.RMSNorm):
    """An RMSNorm on the kernel that `apply_fast_norms` chose for each device."""

    def forward(self, x: Tensor) -> Tensor:
        return _forward(self, x, None, low_precision=False)


def _forward(layer: StockNorm, x: Tensor, bias: Tensor | None, *, low_precision: bool) -> Tensor:
    weight = layer.weight
    kernel = kernel_for(layer, x, weight) or TORCH
    dtype = autocast_dtype(x)
    if dtype is None or not (low_precision or kernel == APEX):
        return normalize(layer, x, weight, bias, kernel, layer.eps)
    # Under autocast apex would lower the precision, whereas CUDA's stock norms raise it to fp32.
    dtype = dtype if low_precision else torch.float32
    eps = layer.eps
    if eps is None and x.dtype != torch.float64:
        eps = DEFAULT_EPS
    with torch.autocast(x.device.type, enabled=False):
        return normalize(
            layer, _cast(x, dtype), _cast(weight, dtype), _cast(bias, dtype), kernel, eps
        )


def _cast(tensor: Any, dtype: torch.dtype) -> Any:
    """Cast `tensor` to `dtype`, but leave doubles and integers alone, as autocast does."""
    if tensor is None or tensor.dtype == torch.float64 or not tensor.is_floating_point():
        return tensor
    return tensor.to(dtype)


@dataclass(frozen=True)
class RMSFormula:
    """What a hand-written RMSNorm was found to compute."""

    eps_attribute: str
    adds_one: bool
    """Whether it scales by 1 + weight."""
    dtypes: dict[tuple[torch.dtype, torch.dtype | None], torch.dtype]
    """The output's dtype for each checked pair of input and weight dtypes."""


class Fast(nn.Module):
    """The front class for a hand-written RMSNorm. Unchecked calls run the original forward."""

    _formula: RMSFormula

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if len(args) == 1 and not kwargs else None
        weight = getattr(self, "weight", None)
        if not isinstance(x, Tensor) or (kernel := kernel_for(self, x, weight)) is None:
            return super().forward(*args, **kwargs)
        formula, shape = self._formula, x.shape[-1:]
        dtype = formula.dtypes.get((x.dtype, None if weight is None else weight.dtype))
        if dtype is None or (weight is not None and weight.shape != shape):
            return super().forward(x)
        if weight is not None and formula.adds_one:
            weight = weight.float() + 1
        eps = getattr(self, formula.eps_attribute)
        return rms_norm(x, shape, weight, eps, dtype, kernel)
