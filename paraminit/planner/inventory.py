"""Describe a model's parameters and modules as plain numbers."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from paraminit.engines.units import plan_units
from paraminit.simulate.one_rank import WholeShapes


class Weight(NamedTuple):
    """The shape, item size and flags of one parameter."""

    shape: tuple[int, ...]
    itemsize: int
    floating: bool
    trained: bool
    whole: tuple[int, ...] | None = None
    """The full shape, if tensor or expert parallelism has made `shape` that of one rank's shard."""
    is_expert: bool = False

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def itemsize_under(self, cast: int | None) -> int:
        """Return the item size when mixed precision casts floating parameters to `cast` bytes."""
        return cast if cast and self.floating else self.itemsize


@dataclass(frozen=True)
class Inventory:
    """A model's weights and the modules that own them.

    A weight is identified by its place (index) in `weights`, and a module by its dotted name, which
    is "" for the root.
    """

    weights: list[Weight]
    own: dict[str, list[int]]
    """The places of each module's direct parameters. A tied weight appears under several modules.
    """
    units: dict[str, list[int]]
    """For each FSDP unit, the places of the weights that are gathered together."""
    buffer_bytes: int
    blocks: tuple[str, ...] = ()

    def trained(self) -> list[Weight]:
        return [weight for weight in self.weights if weight.trained]


def inventory_of(
    model: nn.Module, blocks: list[nn.Module], layers: WholeShapes, experts: WholeShapes
) -> Inventory:
    """Describe `model`. `layers` and `experts` have the full shapes of its split parameters."""
    places = {parameter: place for place, parameter in enumerate(model.parameters())}
    names = {module: name for name, module in model.named_modules()}
    assigned: set[nn.Parameter] = set()
    units = {}
    named = {parameter: name for name, parameter in model.named_parameters()}
    for unit, left_to_root in plan_units(model, blocks, named, experts):
        members = [p for p in unit.parameters() if p not in assigned and p not in left_to_root]
        assigned.update(members)
        units[names[unit]] = [places[parameter] for parameter in members]
    direct = {name: [places[p] for p in m.parameters(recurse=False)] for m, name in names.items()}
    return Inventory(
        [
            Weight(
                *(tuple(p.shape), p.itemsize, p.is_floating_point(), p.requires_grad),
                whole=layers.get(p) or experts.get(p),
                is_expert=p in experts,
            )
            for p in places
        ],
        {name: module_places for name, module_places in direct.items() if module_places},
        units,
        sum(buffer.numel() * buffer.itemsize for buffer in model.buffers()),
        tuple(names[block] for block in blocks),
    )
