"""A tensor of the unmodified model, of which DeepSpeed has left this rank some parts.

The parts lie in one or more live tensors, which ZeRO-3 may have partitioned again. In the model,
such a tensor is shown by its `handle`: an empty tensor that the engine answers for, as it does for
a parameter that ZeRO-3 has released.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from paraminit._compat import torch_ops, zero
from paraminit.base.boxes import Region
from paraminit.engines.interface import Cut, Groups, LocalShard

_ATTRIBUTE = "_paraminit_split"


class SplitTensor(NamedTuple):
    """The ranks of `group` hold the other parts. `like` is a live tensor of the same kind."""

    shape: torch.Size
    cuts: list[Cut]
    group: dist.ProcessGroup
    like: Tensor

    def handle(self) -> Tensor:
        with torch_ops.plain_torch():
            handle = torch.empty(0, dtype=self.like.dtype, device=self.like.device)
            if isinstance(self.like, nn.Parameter):
                handle = nn.Parameter(handle, self.like.requires_grad)
        vars(handle)[_ATTRIBUTE] = self
        return handle

    @property
    def groups(self) -> Groups:
        partitioning = [zero.group_of(self.like)] if zero.has_partition(self.like) else []
        return [*partitioning, self.group]

    @contextlib.contextmanager
    def local_shard(self, name: str) -> Iterator[LocalShard]:
        """Over all of `groups`, each element is in exactly one rank's boxes."""
        with contextlib.ExitStack() as lent:
            boxes = []
            for tensor, regions in self.cuts:
                regions, values = regions.without_repeats(), tensor.detach()
                if zero.has_partition(tensor):
                    values, start, _ = lent.enter_context(zero.own_values(name, tensor))
                    regions = regions.in_range(start, start + len(values))
                boxes += regions.on(values)
            yield LocalShard(self.like.dtype, boxes, self.groups)

    def destinations(self) -> list[tuple[Region, Tensor]]:
        boxes = []
        for tensor, regions in self.cuts:
            if zero.has_partition(tensor):
                with zero.own_values("A tensor", tensor) as (values, start, _):
                    boxes += regions.in_range(start, start + len(values)).on(values)
            if tensor.numel():  # under ZeRO-3, a gathered copy
                boxes += regions.on(tensor.detach())
        return boxes


def split_behind(tensor: Tensor) -> SplitTensor | None:
    """What `tensor` is the handle of."""
    return vars(tensor).get(_ATTRIBUTE)


def shard_shape(tensor: Tensor) -> torch.Size:
    """The shape of a live tensor before ZeRO-3 partitions it."""
    return zero.whole_shape(tensor) if zero.has_partition(tensor) else tensor.shape


def unknown_layout(name: str, cause: str, fix: str = "") -> ValueError:
    return ValueError(
        f"{name or 'The model'} {cause}, so paraminit cannot tell which part of the whole model "
        "this rank holds. " + (fix or "Use the engine's save_checkpoint and load_checkpoint.")
    )
