"""Handle the parameters that FSDP2 refuses: those that are 0-d or not contiguous."""

import functools
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import nn

from paraminit import tape
from paraminit._compat import torch_tensor
from paraminit._compat.torch_module import parameters_of
from paraminit.base.views import View, overlaps
from paraminit.engines.units import Names
from paraminit.ranks.dtensor import is_dtensor, local, mark_replicated, mesh_device

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def check_strided(names: Names) -> None:
    """Raise if a non-contiguous parameter overlaps another parameter.

    A transposed view of another weight is tied to that weight, and a contiguous copy would not be.
    """
    if all(parameter.is_contiguous() for parameter in names):
        return
    by_storage: dict[object, list[nn.Parameter]] = {}
    for parameter in names:
        if not (is_dtensor(parameter) or parameter.is_meta):
            by_storage.setdefault(_storage_of(parameter), []).append(parameter)
    for sharers in by_storage.values():
        for strided in (parameter for parameter in sharers if not parameter.is_contiguous()):
            for other in sharers:
                if other is not strided and overlaps(View.of(strided), View.of(other)):
                    raise ValueError(
                        f"{names[strided]} is a view of the memory of {names[other]}, and their "
                        "shards would be trained apart. Keep one parameter, and take the view of "
                        "it in forward()."
                    )


def make_contiguous(model: nn.Module, names: Names) -> dict[torch.Tensor, nn.Parameter]:
    """Make the parameters contiguous, and return a map from each replaced DTensor to its copy.

    Plain tensors are changed in place, which is not possible for a DTensor.
    """
    new: dict[torch.Tensor, nn.Parameter] = {}
    for parameter in names:
        if parameter.is_contiguous():
            continue
        values = parameter.detach().contiguous()
        if is_dtensor(parameter):
            new[parameter] = nn.Parameter(values, parameter.requires_grad)
        else:
            parameter.data = values
    if new:
        for table in map(parameters_of, model.modules()):
            table.update({key: new[p] for key, p in table.items() if p in new})
    return new


def replicate(scalar: nn.Parameter, mesh: "DeviceMesh") -> None:
    """Keep a 0-d parameter whole on every rank of `mesh`, and average its gradient over them."""
    mark_replicated(scalar, mesh)
    if not (is_dtensor(scalar) or tape.is_pending(scalar) or scalar.is_meta):
        scalar.data = scalar.data.to(mesh_device(mesh))
    if scalar.is_floating_point() or scalar.is_complex():
        is_trained = scalar.requires_grad  # a frozen one may be unfrozen later
        scalar.requires_grad_().register_hook(functools.partial(_average, mesh))
        scalar.requires_grad_(is_trained)


def _average(mesh: "DeviceMesh", gradient: torch.Tensor) -> torch.Tensor:
    mean = gradient / mesh.size()
    for group in mesh.get_all_groups():
        dist.all_reduce(local(mean), group=group)
    return mean


def _storage_of(tensor: torch.Tensor) -> object:
    return tape.storage_of(tensor) if tape.is_pending(tensor) else torch_tensor.storage_id(tensor)
