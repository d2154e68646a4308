"""What this rank owns of a DTensor, under FSDP2, tensor parallelism or both."""

import sys
from typing import TYPE_CHECKING, TypeGuard

import torch

from paraminit.engines import _private

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor


def is_dtensor(tensor: torch.Tensor) -> "TypeGuard[DTensor]":
    module = sys.modules.get("torch.distributed.tensor")  # importing it takes a second
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that holds this rank's values."""
    return _private.local_tensor(tensor) if is_dtensor(tensor) else tensor


def mesh_device(mesh: "DeviceMesh") -> torch.device:
    if mesh.device_type == "cpu":
        return torch.device("cpu")
    return torch.device(mesh.device_type, torch.accelerator.current_device_index())
