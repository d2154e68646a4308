"""The steps that come before sharding. They need no process group and read no lazy values."""

import dataclasses

import torch
from torch import nn

from paraminit.modules.selector import find_blocks
from paraminit.norms.apply import apply_fast_norms, apply_low_precision_norms
from paraminit.recipe.config import Config
from paraminit.recipe.sections import Storage
from paraminit.recompute.apply import apply_block_checkpointing
from paraminit.upcasting.apply import apply_layerwise_upcasting
from paraminit.upcasting.choice import Choice, choose, class_rule, pattern_rule, with_reasons
from paraminit.upcasting.kinds import is_covered


def apply_norms(model: nn.Module, config: Config) -> None:
    if config.norms.low_precision:
        apply_low_precision_norms(model)
    if config.norms.fast:
        apply_fast_norms(model)


def apply_storage(model: nn.Module, config: Config) -> None:
    if storage := config.storage:
        apply_layerwise_upcasting(
            model,
            storage.dtype,
            compute_dtype(weights_to_store(model, storage), storage),
            storage.skip,
            storage.skip_classes,
            scaling="channel" if storage.scaling == "channel" else None,
        )


def apply_checkpointing(model: nn.Module, config: Config) -> None:
    """Apply the checkpointing section. Pass the config from `check`, where a budget is a target."""
    if section := config.checkpointing:
        apply_block_checkpointing(
            model, section.target, blocks=config.blocks, mode=section.mode, budget=section.budget
        )


def apply_compile(model: nn.Module, config: Config) -> None:
    """Compile each block in place, so that equal blocks share a graph and no name changes."""
    if config.compile:
        blocks = [block.module for block in find_blocks(model, config.blocks)]
        for module in blocks or [model]:
            module.compile(**dataclasses.asdict(config.compile))


def weights_to_store(model: nn.Module, storage: Storage) -> Choice:
    """Return the weights that the storage section selects, without changing the model."""
    rules = [pattern_rule(storage.skip), class_rule(storage.skip_classes)]
    return choose(with_reasons(model, rules), is_covered, storage.dtype.itemsize)


def compute_dtype(choice: Choice, storage: Storage) -> torch.dtype:
    """Return the dtype to upcast to. The default is the weights' own, to compute as before."""
    if storage.compute_dtype:
        return storage.compute_dtype
    dtypes = {getattr(*holders[0]).dtype for holders in choice.ties} or {torch.float32}
    if len(dtypes) > 1:
        raise ValueError(
            f"The weights to store are in {' and '.join(sorted(map(str, dtypes)))}. Set "
            "storage.compute_dtype, or leave some of them out with storage.skip."
        )
    return dtypes.pop()
