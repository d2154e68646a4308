"""The functions of fill/ that an engine needs to fill a model during its own start-up.

fill/ imports the engines, so the engines are handed these functions and do not import them.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch.distributed as dist
from torch import Tensor, nn

from paraminit.managed.targets import Target


class Comparison(Protocol):
    """The result of comparing tensors across a group, implemented in fill/broadcast.py."""

    is_possible: bool
    """Whether the ranks have tensors of the same names, shapes and dtypes."""
    unproved: list[Target]
    """The tensors that the first rank has to send."""

    def keep_values(self) -> None:
        """Remember the first rank's values, before the tensors are partitioned."""

    def send(self, name: str, destination: Any) -> None:
        """Write the first rank's value into a tensor or its partitions. All ranks must call it."""


class Compare(Protocol):
    def __call__(
        self, tensors: Mapping[str, Tensor], group: dist.ProcessGroup, fixed: Collection[str] = ()
    ) -> Comparison:
        """Find the tensors that every rank of `group` would compute alike. All ranks must call it.

        A lazy tensor that differs only in its random draws is changed to use the first rank's
        draws, unless it is named in `fixed`. The tensors that may still differ are `unproved`.
        """


class Tools(NamedTuple):
    """The functions that fill/ hands to an engine."""

    fill: Callable[[Sequence[nn.Module], Callable[..., None]], object]
    """Runs a stage function, which takes a `Filler`, for these modules on this rank alone."""
    compare: Compare
    share_scales: Callable[[Iterable[nn.Module], Sequence[dist.ProcessGroup]], None]
    """Gives 4-bit layers their scales after their shards are filled. All ranks must call it."""
