"""Offload saved activations: *park* them in host memory until the backward pass needs them."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from paraminit._compat.torch_tensor import is_plain, is_weight, version


def offloading() -> saved_tensors_hooks:
    """Return a context in which the activations that autograd saves leave the device."""
    parked: dict[Any, tuple[weakref.ref[Any], _Parked]] = {}

    def pack(tensor: Tensor) -> "_Parked | _NotParked":
        if not can_park(tensor):
            return _NotParked(tensor)
        # Several operators save the same tensor, as the three projections of attention do.
        storage = tensor.untyped_storage()
        view = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
        key = (id(storage), version(tensor), view)
        if key not in parked or parked[key][0]() is not storage:
            parked[key] = weakref.ref(storage), _Parked(tensor)
        return parked[key][1]

    return saved_tensors_hooks(torch.compiler.disable(pack), _unpack)


def can_park(tensor: Tensor) -> bool:
    """Return whether offloading `tensor` frees memory. Weights stay on the device in any case."""
    return is_plain(tensor) and not is_weight(tensor) and not is_on_host(tensor)


def is_on_host(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu"


class _Parked:
    """A tensor's values on the host. `get` restores the strides too, as kernels depend on them."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.stride, self.device = tensor.shape, tensor.stride(), tensor.device
        compact = without_repeats(tensor.detach())
        pin = tensor.is_cuda and torch.cuda.is_available()
        self.host = torch.empty_like(compact, device="cpu", pin_memory=pin)
        self.host.copy_(compact, non_blocking=pin)

    def get(self) -> Tensor:
        tensor = self.host.new_empty_strided(self.shape, self.stride, device=self.device)
        without_repeats(tensor).copy_(self.host, non_blocking=True)
        return tensor


class _NotParked:
    """A saved tensor that stays where it is.

    Under saved-tensor hooks autograd no longer detects in-place changes, so `get` does.
    """

    def __init__(self, tensor: Tensor) -> None:
        # ZeRO-3 frees and refills a parameter through `.data`, which an alias would not follow.
        self.tensor = tensor if tensor.grad_fn is None else tensor.detach()
        self.version = None if is_weight(tensor) else version(tensor)

    def get(self) -> Tensor:
        if self.version not in (None, version(self.tensor)):
            raise RuntimeError(
                f"A tensor of shape {tuple(self.tensor.shape)} that the backward pass needs has "
                "been modified by an inplace operation."
            )
        return self.tensor


def _unpack(packed: Any) -> Tensor:
    return packed.get()


def without_repeats(tensor: Tensor) -> Tensor:
    """Return a view of an expanded tensor that has only one copy of its values."""
    return tensor[tuple(slice(None) if step else slice(1) for step in tensor.stride())]
