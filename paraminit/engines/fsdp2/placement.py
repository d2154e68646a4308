"""Choose the dimension on which `shard` cuts a parameter, unless the user chose one."""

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
    """Return 0 unless that needs much padding and a dimension not in `taken` divides evenly.

    FSDP2 pads dimension 0 to a multiple of `ranks`, and cuts other dimensions only evenly.
    """
    padding = (-shape[0] % ranks) * math.prod(shape[1:])
    if padding <= max(_TOLERATED_SHARE * math.prod(shape), _TOLERATED_ELEMENTS):
        return 0
    return next((d for d, size in enumerate(shape) if size % ranks == 0 and d not in taken), 0)


def least_padded(ranks: int, parameter: nn.Parameter) -> "Shard":
    """Return the placement for `parameter`. With `ranks` given, this is a `shard_placement_fn`.

    The result is the same on all tensor-parallel ranks, even if their shards differ in size.
    """
    from torch.distributed.tensor import Shard

    shape, taken = list(parameter.shape), set()
    if is_dtensor(parameter):
        for axis, placement in enumerate(parameter.placements):
            if (dim := getattr(placement, "dim", None)) is not None:
                shape[dim] = -(-shape[dim] // parameter.device_mesh.size(axis))
                taken.add(dim)
    return Shard(shard_dim(shape, ranks, taken))
