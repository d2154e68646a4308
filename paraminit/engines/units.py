"""Choose the units for FSDP: the modules whose parameters are gathered together.

Each block of the model is a unit, and the root takes the remaining parameters. Tied parameters,
mixed dtypes and split experts force exceptions.
"""

import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

import torch
from torch import nn

from paraminit._compat.frames import depth_of_caller
from paraminit._compat.torch_module import parameters_of
from paraminit.modules.repeats import has_forward

Names = dict[nn.Parameter, str]


def plan_units(
    model: nn.Module, blocks: list[nn.Module], names: Names, experts: Collection[nn.Parameter] = ()
) -> list[tuple[nn.Module, set[nn.Parameter]]]:
    """Return FSDP2's units, innermost first, each with the parameters that it leaves to the root.

    FSDP2 needs a tied parameter to be in one unit, and a unit's trainable parameters to have one
    dtype. `experts` are sharded over another mesh, so their modules are units of their own.
    """
    units_of: dict[nn.Parameter, set[nn.Module]] = defaultdict(set)
    stops = set(blocks)
    members = {unit: _own_modules(unit, stops) for unit in (*blocks, model)}
    by_unit = {unit: _parameters(modules) for unit, modules in members.items()}
    for unit, parameters in by_unit.items():
        for parameter in parameters:
            units_of[parameter].add(unit)
    # The root does not look inside sharded blocks, so it can take over a tied parameter only if one
    # of its own modules has that parameter too.
    between = [p for p, units in units_of.items() if len(units) > 1 and model not in units]
    joined = {unit for parameter in between if parameter in names for unit in units_of[parameter]}
    if joined:
        warnings.warn(
            f"{len(joined)} blocks share parameters ({names.get(between[0])}), so they are sharded "
            "with the root and gathered all at once. Choose blocks= that hold whole ties.",
            stacklevel=depth_of_caller(),
        )
        return plan_units(model, [block for block in blocks if block not in joined], names, experts)
    planned: list[tuple[nn.Module, set[nn.Parameter]]] = []
    for unit, modules in members.items():
        to_shard = {p for p in by_unit[unit] if p in names}
        tied = {p for p in to_shard if len(units_of[p]) > 1 and unit is not model}
        dense = {p for p in to_shard - tied if p not in experts}
        apart = {unit, *_odd_dtype_modules(unit, modules, dense, names)}
        if experts:
            apart.update(_around_experts(modules, experts, names))
        planned += [(module, tied) for module in reversed(modules) if module in apart]
    return planned


def units_with_whole_ties(
    model: nn.Module, blocks: list[nn.Module], names: Names
) -> list[nn.Module]:
    """Return the blocks that share no parameter with the rest of the model, as FSDP1 needs."""
    stops = set(blocks)
    by_unit = {
        unit: {p for p in _parameters(_own_modules(unit, stops)) if p in names}
        for unit in (*blocks, model)
    }
    uses = Counter(parameter for parameters in by_unit.values() for parameter in parameters)
    tied = {block: p for block in blocks for p in by_unit[block] if uses[p] > 1}
    if tied:
        warnings.warn(
            f"{len(tied)} blocks share parameters ({names[next(iter(tied.values()))]}) with "
            "others, so they are gathered with the root. Choose blocks= that hold whole ties.",
            stacklevel=depth_of_caller(),
        )
    return [block for block in blocks if block not in tied]


def _parameters(modules: list[nn.Module]) -> list[nn.Parameter]:
    return [p for module in modules for p in parameters_of(module).values() if p is not None]


def _own_modules(unit: nn.Module, blocks: set[nn.Module]) -> list[nn.Module]:
    """Return `unit` and its descendants outside other blocks, parents before their children."""
    modules = [unit]
    seen = {unit}
    for module in modules:
        children = [child for child in module.children() if not (child in blocks or child in seen)]
        seen.update(children)
        modules += children
    return modules


def _odd_dtype_modules(
    unit: nn.Module, modules: list[nn.Module], to_shard: set[nn.Parameter], names: Names
) -> list[nn.Module]:
    """Return the modules whose dtype needs a unit of its own, such as routers kept in float32."""
    if len({parameter.dtype for parameter in to_shard}) < 2:
        return []
    trained = {
        module: [p for p in _parameters([module]) if p.requires_grad and p in to_shard]
        for module in modules
    }
    sizes: Counter[torch.dtype] = Counter()
    for parameter in (parameter for group in trained.values() for parameter in group):
        sizes[parameter.dtype] += parameter.numel()
    if len(sizes) < 2:
        return []
    usual = trained[unit][0].dtype if trained[unit] else sizes.most_common(1)[0][0]
    odd = [module for module in modules if any(p.dtype != usual for p in trained[module])]
    uses = Counter(parameter for group in trained.values() for parameter in group)
    for module in odd:
        inside = [p for p in module.parameters() if p.requires_grad and p in to_shard]
        is_mixed = len({p.dtype for p in inside}) > 1 or any(uses[p] > 1 for p in inside)
        if is_mixed or not has_forward(module):
            culprit = next(p for p in trained[module] if p.dtype != usual)
            raise ValueError(
                f"{names[culprit]} is {culprit.dtype} beside {usual} parameters, and FSDP2 needs "
                "one dtype among those that it trains together. Keep whole, untied modules in "
                "one dtype, or build in float32 and pass mp_policy=."
            )
    return odd


def _around_experts(
    modules: list[nn.Module], experts: Collection[nn.Parameter], names: Names
) -> Iterator[nn.Module]:
    """Yield each module that has experts, and its children that have other parameters."""
    for module in modules:
        to_shard = [p for p in _parameters([module]) if p in names]
        if (expert := next((p for p in to_shard if p in experts), None)) is None:
            continue
        children = [c for c in module.children() if any(p in names for p in c.parameters())]
        if not (all(p in experts for p in to_shard) and all(map(has_forward, [module, *children]))):
            raise ValueError(
                f"{names[expert]} is split among experts, so FSDP2 must shard it apart from the "
                "parameters beside it. Put the experts alone in a module that has a forward()."
            )
        yield from (module, *children)
