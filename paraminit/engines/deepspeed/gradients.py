"""Decide which gradient elements this rank counts in a norm, so that each is counted once."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from paraminit._compat import zero, zero_layouts
from paraminit.engines.deepspeed import slices, unmodified
from paraminit.modules.holdings import walk
from paraminit.weights.affine import Regions


class Counted(NamedTuple):
    """A trained parameter. The ranks of `groups` count its other parts."""

    name: str
    parameter: nn.Parameter
    groups: tuple[dist.ProcessGroup, ...]
    regions: Regions | None
    """The regions of the parameter to count, or None for all of it."""
    copies: dist.ProcessGroup | None
    """The ranks that are assumed to hold replicas, since nothing marks the parameter as split."""

    def parts_of(self, gradient: Tensor) -> list[Tensor]:
        """Return the pieces of `gradient` that this rank counts.

        `gradient` belongs to this rank's partition under ZeRO-3, and otherwise to the parameter.
        """
        if (regions := self.regions) is None:
            return [gradient] if gradient.numel() else []
        if zero.has_partition(self.parameter):
            start = zero.start_of_partition(self.parameter)
            regions = regions.in_range(start, start + gradient.numel())
        return [values for _, values in regions.on(gradient)]


def counted_in(engine: Any) -> Iterator[Counted]:
    """Yield a `Counted` for each trained parameter of `engine`.

    The order and the groups are the same on all ranks of a pipeline stage.
    """
    modules = list(walk(engine))
    unmodified.check_known(modules)
    sliced = slices.of_autotp(modules)
    marked = {id(parameter) for _, _, parameter in slices.marked_parameters(modules)}
    of_mpu = zero_layouts.tensor_parallel_group(engine) if engine.autotp_size() <= 1 else None
    repeated = set()
    if zero_layouts.is_pipeline(engine.module):
        tied = zero_layouts.tied_across_stages(engine.module)
        repeated = {id(parameter) for parameter, group in tied if group.rank() > 0}
    for name, parameter in engine.module.named_parameters():
        if not parameter.requires_grad:
            continue
        groups = [zero.group_of(parameter)] if zero.has_partition(parameter) else []
        regions = copies = None
        if split := sliced.get(id(parameter)):
            groups.append(split.group)
            if any(part.is_repeat for part in split.cuts[0].regions.parts):
                regions = split.cuts[0].regions.without_repeats()
        elif zero.is_local_expert(parameter):
            groups.append(zero_layouts.expert_group(engine, parameter))
        elif of_mpu is not None and id(parameter) in marked:
            groups.append(of_mpu)
        else:
            copies = of_mpu
        if id(parameter) in repeated:
            regions = Regions((), [])
        yield Counted(name, parameter, tuple(groups), regions, copies)
