"""The private parts of torch and DeepSpeed that the norms use."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes


def no_dispatch_modes() -> AbstractContextManager[Any]:
    """A block whose tensors are real, even inside a lazy context or a fake mode."""
    return _disable_current_modes()


def in_func_transform() -> bool:
    """Whether `vmap`, `grad` or another of `torch.func`'s transforms is running."""
    return torch._C._are_functorch_transforms_active()


def layer_norm_backward(
    grad: torch.Tensor, x: torch.Tensor, rstd: torch.Tensor, weight: torch.Tensor, for_weight: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The gradients for `x` and `weight` of a LayerNorm whose rows had a mean of zero."""
    mean, wanted = torch.zeros_like(rstd), [True, for_weight, False]
    return torch.ops.aten.native_layer_norm_backward.default(
        grad, x, weight.shape, mean, rstd, weight, None, wanted
    )[:2]


def whole_shape(weight: torch.Tensor) -> tuple[int, ...] | None:
    """The shape that `weight` has during forward, or `None` if only FSDP1's wrapper knows it."""
    if isinstance(weight, torch.nn.Parameter) and getattr(weight, "_fsdp_flattened", False):
        return None
    return tuple(getattr(weight, "ds_shape", weight.shape))
