"""Parking saved tensors in host memory until the backward pass asks for them."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from paraminit._compat.torch_tensor import is_plain, is_weight, version


def offloading() -> saved_tensors_hooks:
    """A context in which autograd's saved activations leave the device."""
    parked: dict[Any, tuple[weakref.ref[Any], _Parked]] = {}

    def pack(tensor: Tensor) -> "_Parked | _Left":
        if not can_park(tensor):
            return _Left(tensor)
        # Several operators save the same tensor, as the three projections of attention do.
        storage = tensor.untyped_storage()
        view = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
        key = (id(storage), version(tensor), view)
        if key not in parked or parked[key][0]() is not storage:
            parked[key] = weakref.ref(storage), _Parked(tensor)
        return parked[key][1]

    return saved_tensors_hooks(torch.compiler.disable(pack), _unpack)


def can_park(tensor: Tensor) -> bool:
    """Weights stay on the device whatever is saved, so a copy of them would free nothing."""
    return is_plain(tensor) and not is_weight(tensor) and not is_on_host(tensor)


def is_on_host(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu"


class _Parked:
    """A tensor's values on the host. It comes back with its strides, which choose the kernels."""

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


class _Left:
    """A tensor left in place. Under hooks, autograd no longer checks it for changes itself."""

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
    """An expanded tensor, narrowed to one copy of its values."""
    return tensor[tuple(slice(None) if step else slice(1) for step in tensor.stride())]
