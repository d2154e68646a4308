"""What the filling code lends to an engine that gives a model its values in its own start-up."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch.distributed as dist
from torch import Tensor, nn

from paraminit.managed.targets import Target


class Comparison(Protocol):
    """Which tensors every rank of a group would compute alike. See fill/broadcast.py."""

    is_possible: bool
    """Whether the ranks have tensors of the same names, shapes and dtypes."""
    unproved: list[Target]
    """The tensors that the first rank has to send."""

    def keep_values(self) -> None:
        """Remember the first rank's values, before the tensors are partitioned."""

    def send(self, name: str, destination: Any) -> None:
        """Write the first rank's value into a tensor or its partitions. A collective."""


class Compare(Protocol):
    def __call__(
        self, tensors: Mapping[str, Tensor], group: dist.ProcessGroup, fixed: Collection[str] = ()
    ) -> Comparison:
        """A collective. Tensors that are not named in `fixed` take over the first rank's draws."""


class Tools(NamedTuple):
    fill: Callable[[Sequence[nn.Module], Callable[..., None]], object]
    """Runs a function of a `Filler` for these modules, on this rank alone."""
    compare: Compare
    share_scales: Callable[[Iterable[nn.Module], Sequence[dist.ProcessGroup]], None]
    """Gives 4-bit layers their scales, once the ranks have filled their shards. A collective."""
