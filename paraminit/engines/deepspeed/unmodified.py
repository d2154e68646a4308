"""Show a model that DeepSpeed has split as the whole model that the user built.

ZeRO keeps every parameter's name and shape. Tensor and expert parallelism do not: they cut, rename
and repack. This file finds all such places in a live model, and gives the tables of parameters,
buffers and children that undo them, with a handle for each tensor that is split. Nothing is
communicated or copied. Whatever is split in a way that is not known here is refused by name.
"""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from paraminit._compat import torch_module, zero, zero_layouts
from paraminit.engines.deepspeed import autoep, moe, slices
from paraminit.engines.deepspeed.config import read_config
from paraminit.engines.deepspeed.placement_keys import refuse_unknown_keys
from paraminit.engines.deepspeed.split import split_behind, unknown_layout
from paraminit.engines.interface import Table
from paraminit.modules.holdings import registered, walk
from paraminit.modules.repeats import Named


def tables_for(model: nn.Module) -> Iterator[Table]:
    """Yield the tables that show `model` as it was before DeepSpeed split it."""
    if "deepspeed" not in sys.modules:
        return
    modules = list(walk(model))
    if any(split_behind(holding.tensor) for holding in registered(modules)):
        return  # the model is already shown as unmodified
    check_known(modules)
    sliced = slices.of_autotp(modules)
    if marked := slices.marked_parameters(modules):
        sliced |= slices.of_mpu(modules, _engine_of(modules, marked[0][1]))
    handles = {identity: split.handle() for identity, split in sliced.items()}
    for _, module in modules:
        parameters = torch_module.parameter_items(module)
        if any(id(parameter) in handles for _, parameter in parameters):
            shown = {key: handles.get(id(parameter), parameter) for key, parameter in parameters}
            yield Table(module, torch_module.PARAMETER_TABLE, shown)
        if experts := zero_layouts.local_experts(module):
            yield from moe.with_all_experts(*experts)
    layers = [(name, module) for name, module in modules if zero_layouts.is_autoep_layer(module)]
    _check_packed_experts(modules, layers)
    yield from autoep.with_original_blocks(layers)


def engine_with_mpu(model: nn.Module) -> Any:
    """Return the engine that runs `model` if the model cuts its own layers, and otherwise None."""
    if "deepspeed" not in sys.modules:
        return None
    modules = list(walk(model))
    splits = (split_behind(holding.tensor) for holding in registered(modules))
    is_marked = any(split and zero_layouts.is_marked_as_split(split.like) for split in splits)
    engine = _engine_of(modules, model if is_marked else None)
    if engine is None or engine.autotp_size() > 1:
        return None
    return None if zero_layouts.tensor_parallel_group(engine) is None else engine


def check_known(modules: Sequence[Named]) -> None:
    """Refuse the settings and the layers that move parameters in ways that are not known here."""
    # The tested release ignores or refuses every key that paraminit does not know.
    if getattr(sys.modules["deepspeed"], "__version__", None) != zero.TESTED_VERSION:
        if (engine := _engine_of(modules, None)) is not None:
            refuse_unknown_keys(read_config(zero_layouts.config_of(engine)))
    slices.check_layers(modules)
    _check_experts(modules)


def _check_experts(modules: Sequence[Named]) -> None:
    """Refuse experts that are also cut by tensor parallelism."""
    for name, module in modules:
        if zero_layouts.is_moe(module) and module.enable_expert_tensor_parallelism:
            engine = _engine_of(modules, module)
            if engine is not None and zero_layouts.tensor_parallel_group(engine) is not None:
                raise unknown_layout(name, "uses enable_expert_tensor_parallelism")
    for holding in registered(modules):
        if zero.is_local_expert(holding.tensor):
            if zero_layouts.slicing_group(holding.module, holding.tensor) is not None:
                raise unknown_layout(holding.name, "belongs to an expert that AutoTP has cut")


def _check_packed_experts(modules: Sequence[Named], layers: Sequence[Named]) -> None:
    """Refuse packed experts whose AutoEP layer is not among `layers`."""
    inside = {id(holding.tensor) for _, layer in layers for holding in registered(walk(layer))}
    for holding in registered(modules):
        if zero_layouts.is_packed_experts(holding.tensor) and id(holding.tensor) not in inside:
            raise unknown_layout(
                holding.name, "holds experts that AutoEP has packed", "Pass the block or the model."
            )


def _engine_of(modules: Sequence[Named], inner: nn.Module | None) -> Any:
    """Return the engine of one of `modules`. Failing that, search for the engine around `inner`."""
    for _, module in modules:
        if (engine := zero_layouts.engine_of(module)) is not None:
            return engine
    return None if inner is None else zero_layouts.engine_around(inner)
