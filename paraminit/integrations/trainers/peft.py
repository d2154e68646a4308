"""The wrappers that let PEFT add, load and merge adapters on a lazy model."""

import functools
from typing import Any

from torch import nn

from paraminit._compat import bnb, targets, zero
from paraminit.integrations.trainers import loaders
from paraminit.integrations.trainers.wrappers import Stock, around, named
from paraminit.integrations.trainers.zero3 import emulation, noted_values


@around(targets.INJECT_ADAPTER)
def _inject_adapter(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Records the adapters, and what they take from the base weights."""
    model = named(stock, *args, **kwargs).arguments["model"]
    return loaders.change(model, functools.partial(stock, *args, **kwargs))


@around(targets.LOAD_OWN_ADAPTER)
@around(targets.LOAD_ADAPTER)
def _load_adapter(stock: Stock, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Keeps a 4-bit model lazy. PEFT takes its state dict only for the adapter's names."""
    with bnb.no_scales_in_state_dict(model):
        return stock(model, *args, **kwargs)


@around(targets.COPY_MODULE_TO_SAVE)
def _copy_module_to_save(stock: Stock, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """Under ZeRO-3, PEFT copies what it gathers from the partitions, which no cast has changed."""
    emulation.undo_casts(wrapper.original_module.parameters())
    return stock(wrapper, *args, **kwargs)


@around(targets.MERGE_ADAPTER)
def _merge(stock: Stock, tuner: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Gathers the weights that an adapter such as DoRA has partitioned for ZeRO-3."""
    bases = (module for name, module in tuner.named_modules() if name.endswith(".base_layer"))
    if any(
        p in noted_values.notes and not zero.has_partition(p) for m in bases for p in m.parameters()
    ):
        emulation.need_whole(tuner)  # a merge into an empty weight fails
    released = [p for p in tuner.parameters() if zero.has_partition(p) and zero.is_released(p)]
    if not released or zero.is_in_engine(tuner):
        return stock(tuner, *args, **kwargs)
    import deepspeed

    emulation.need_whole(tuner)
    with deepspeed.zero.GatheredParameters(released, modifier_rank=0):
        return stock(tuner, *args, **kwargs)
