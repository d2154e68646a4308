"""`SplitTensor`: a tensor of the unmodified model that DeepSpeed has split between ranks.

This rank's parts lie in one or more live tensors, which ZeRO-3 may have partitioned again. In the
model, such a tensor is shown by its `handle`. That is an empty tensor whose shape and shard the
engine can look up, as it does for a parameter that ZeRO-3 has released.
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
    """A whole tensor of `shape`, of which `cuts` lie on this rank and the rest in `group`.

    `like` is a live tensor with the same dtype, device and `requires_grad`.
    """

    shape: torch.Size
    cuts: list[Cut]
    group: dist.ProcessGroup
    like: Tensor

    def handle(self) -> Tensor:
        """Return a new empty tensor or parameter that stands for this tensor."""
        with torch_ops.plain_torch():
            handle = torch.empty(0, dtype=self.like.dtype, device=self.like.device)
            if isinstance(self.like, nn.Parameter):
                handle = nn.Parameter(handle, self.like.requires_grad)
        vars(handle)[_ATTRIBUTE] = self
        return handle

    @property
    def groups(self) -> Groups:
        """The process groups that hold the rest: ZeRO-3's, if it has partitioned, and `group`."""
        partitioning = [zero.group_of(self.like)] if zero.has_partition(self.like) else []
        return [*partitioning, self.group]

    @contextlib.contextmanager
    def local_shard(self, name: str) -> Iterator[LocalShard]:
        """Lend this rank's shard. Over all of `groups`, each element is in exactly one rank's
        boxes.
        """
        with contextlib.ExitStack() as lent:
            boxes = []
            for tensor, regions in self.cuts:
                regions, values = regions.without_repeats(), tensor.detach()
                if zero.has_partition(tensor):
                    values, start, _ = lent.enter_context(zero.local_partition(name, tensor))
                    regions = regions.in_range(start, start + len(values))
                boxes += regions.on(values)
            yield LocalShard(self.like.dtype, boxes, self.groups)

    def destinations(self) -> list[tuple[Region, Tensor]]:
        """Return all memory on this rank that new values must be written to, including repeats."""
        boxes = []
        for tensor, regions in self.cuts:
            if zero.has_partition(tensor):
                with zero.local_partition("A tensor", tensor) as (values, start, _):
                    boxes += regions.in_range(start, start + len(values)).on(values)
            if tensor.numel():  # under ZeRO-3, a gathered copy
                boxes += regions.on(tensor.detach())
        return boxes


def split_behind(tensor: Tensor) -> SplitTensor | None:
    """Return the `SplitTensor` that the handle `tensor` stands for, or None."""
    return vars(tensor).get(_ATTRIBUTE)


def shard_shape(tensor: Tensor) -> torch.Size:
    """Return the shape that a live tensor had before ZeRO-3 partitioned it."""
    return zero.whole_shape(tensor) if zero.has_partition(tensor) else tensor.shape


def unknown_layout(name: str, cause: str, fix: str = "") -> ValueError:
    """Return the error for a tensor or module that is split in a way that paraminit cannot map."""
    return ValueError(
        f"{name or 'The model'} {cause}, so paraminit cannot tell which part of the whole model "
        "this rank holds. " + (fix or "Use the engine's save_checkpoint and load_checkpoint.")
    )
