"""The dimension on which `shard` cuts a parameter, unless the user chose one."""

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from torch import nn

from paraminit.ranks.dtensor import is_dtensor

if TYPE_CHECKING:
    from torch.distributed.tensor import Shard

# Any other dimension costs FSDP2 a copy in each all-gather, so a little padding is cheaper.
_TOLERATED_SHARE = 0.05
_TOLERATED_ELEMENTS = 256


def shard_dim(shape: Sequence[int], ranks: int, taken: Collection[int] = ()) -> int:
    """FSDP2 pads dimension 0 to a multiple of `ranks`, and cuts the others only evenly."""
    padding = (-shape[0] % ranks) * math.prod(shape[1:])
    if padding <= max(_TOLERATED_SHARE * math.prod(shape), _TOLERATED_ELEMENTS):
        return 0
    return next((d for d, size in enumerate(shape) if size % ranks == 0 and d not in taken), 0)


def least_padded(ranks: int, parameter: nn.Parameter) -> "Shard":
    """With `ranks` bound, a `shard_placement_fn`. It is the same on all tensor-parallel ranks."""
    from torch.distributed.tensor import Shard

    shape, taken = list(parameter.shape), set()
    for axis, placement in enumerate(parameter.placements) if is_dtensor(parameter) else ():
        if (dim := getattr(placement, "dim", None)) is not None:
            shape[dim] = -(-shape[dim] // parameter.device_mesh.size(axis))  # type: ignore[attr-defined]
            taken.add(dim)
    return Shard(shard_dim(shape, ranks, taken))
