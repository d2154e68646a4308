"""A model's parameters and modules as plain numbers."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from paraminit.engines.units import plan_units
from paraminit.simulate.one_rank import WholeShapes


class Weight(NamedTuple):
    shape: tuple[int, ...]
    itemsize: int
    floating: bool
    trained: bool
    whole: tuple[int, ...] | None = None
    """If tensor or expert parallelism has split it, and `shape` is that of one rank's part."""
    is_expert: bool = False

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def itemsize_under(self, cast: int | None) -> int:
        """Mixed precision casts floating parameters only."""
        return cast if cast and self.floating else self.itemsize


@dataclass(frozen=True)
class Inventory:
    """Weights are known by their place in `weights`, and modules by name. The root's is ""."""

    weights: list[Weight]
    own: dict[str, list[int]]
    """What each module holds itself. A tied weight has several holders."""
    units: dict[str, list[int]]
    """What FSDP gathers together."""
    buffer_bytes: int
    blocks: tuple[str, ...] = ()

    def trained(self) -> list[Weight]:
        return [weight for weight in self.weights if weight.trained]


def inventory_of(
    model: nn.Module, blocks: list[nn.Module], layers: WholeShapes, experts: WholeShapes
) -> Inventory:
    places = {parameter: place for place, parameter in enumerate(model.parameters())}
    names = {module: name for name, module in model.named_modules()}
    taken: set[nn.Parameter] = set()
    units = {}
    named = {parameter: name for name, parameter in model.named_parameters()}
    for unit, left_to_root in plan_units(model, blocks, named, experts):
        members = [p for p in unit.parameters() if p not in taken and p not in left_to_root]
        taken.update(members)
        units[names[unit]] = [places[parameter] for parameter in members]
    own = {name: [places[p] for p in m.parameters(recurse=False)] for m, name in names.items()}
    return Inventory(
        [
            Weight(
                *(tuple(p.shape), p.itemsize, p.is_floating_point(), p.requires_grad),
                whole=layers.get(p) or experts.get(p),
                is_expert=p in experts,
            )
            for p in places
        ],
        {name: held for name, held in own.items() if held},
        units,
        sum(buffer.numel() * buffer.itemsize for buffer in model.buffers()),
        tuple(names[block] for block in blocks),
    )
