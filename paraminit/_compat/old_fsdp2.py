"""Allow integer parameters, as low-precision storage uses, under FSDP2 before torch 2.13.

In those releases FSDP2 makes every shard require gradients at first, which raises for integers, and
casts every parameter under mixed precision. Both problems are fixed here as later releases fix
them. Nothing changes for a floating-point parameter.
"""

import functools
import types
from typing import Any

import torch
from torch import nn


def _parameter(data: torch.Tensor, requires_grad: bool = True) -> nn.Parameter:
    return nn.Parameter(data, requires_grad and _has_gradients(data.dtype))


def _has_gradients(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


@functools.cache
def allow_integer_parameters() -> None:
    """Patch FSDP2, once and for the rest of the process, if this release of torch needs it."""
    if torch.__version__ >= "2.13" or not torch.distributed.is_available():
        return
    from torch.distributed.fsdp._fully_shard import _fsdp_param

    choose_dtypes = _fsdp_param.FSDPParam.init_dtype_attrs

    def init_dtype_attrs(self: Any, mp_policy: Any) -> None:
        choose_dtypes(self, mp_policy)
        if not _has_gradients(self.orig_dtype):
            self.param_dtype = None

    _fsdp_param.FSDPParam.init_dtype_attrs = init_dtype_attrs  # type: ignore[method-assign]
    vars(_fsdp_param)["nn"] = types.SimpleNamespace(**vars(nn) | {"Parameter": _parameter})
