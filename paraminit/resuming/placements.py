"""Save and restore DTensor state that is not shaped like its parameter, as Adafactor's is."""

from typing import Any

import torch

from paraminit.ranks.dtensor import local
from paraminit.resuming.own_format import LocalPart

_AS_PARAMETER, _REPLICATE = "as the parameter", "replicate"


def as_local_part(name: str, tensor: Any, parameter: Any) -> LocalPart:
    """Return this rank's part of the DTensor, with placements that JSON can represent.

    A placement that equals the parameter's, or is `Replicate`, becomes a string. `Shard` becomes
    its dimension, and `Partial` a list with its reduction.
    """
    from torch.distributed.tensor import Partial, Replicate, Shard

    if tensor.device_mesh != getattr(parameter, "device_mesh", None):
        raise ValueError(f"{name} is on another mesh than its parameter, and cannot be saved.")
    placements: list[Any] = []
    for placement, of_parameter in zip(tensor.placements, parameter.placements, strict=True):
        if placement == of_parameter:
            placements.append(_AS_PARAMETER)
        elif type(placement) is Replicate:
            placements.append(_REPLICATE)
        elif type(placement) is Shard:
            placements.append(placement.dim)
        elif type(placement) is Partial:
            placements.append([placement.reduce_op])
        else:
            raise ValueError(f"{name} is placed as {placement}, and cannot be saved.")
    return LocalPart(local(tensor), list(tensor.shape), placements)


def as_dtensor(part: LocalPart, parameter: Any) -> torch.Tensor:
    """Rebuild the DTensor on the mesh of `parameter`. This reverses `as_local_part`."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    placements = []
    for saved, of_parameter in zip(part.placements, parameter.placements, strict=True):
        if isinstance(saved, str):
            placements.append(of_parameter if saved == _AS_PARAMETER else Replicate())
        else:
            placements.append(Shard(saved) if isinstance(saved, int) else Partial(*saved))
    shape = torch.Size(part.shape)
    stride = torch.empty(shape, device="meta").stride()
    mesh = parameter.device_mesh
    return DTensor.from_local(part.local, mesh, placements, shape=shape, stride=stride)
