"""Accelerate under `enable()`, and with it `Trainer` and TRL."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from paraminit._compat import targets
from paraminit.integrations.trainers import handover
from paraminit.integrations.trainers.wrappers import Stock, around
from paraminit.managed.laziness import is_lazy


@around(targets.PREPARE)
def _prepare(stock: Stock, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    """Skips the broadcast of FSDP2's RAM-efficient loading."""
    models = [each for each in args if isinstance(each, nn.Module)]
    with handover.announcing_afterwards():
        if not (accelerator.is_fsdp2 and len(models) == 1):
            return stock(accelerator, *args, **kwargs)
        with _without_broadcast(accelerator, models[0]):
            result = stock(accelerator, *args, **kwargs)
        handover.fill_the_rest(models[0])
        handover.announce(models[0], handover.world())
        return result


@around(targets.PREPARE_MODEL)
def _prepare_model(stock: Stock, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    """Fills a model that no engine takes: in one process, or for evaluation."""
    model = stock(accelerator, *args, **kwargs)
    if not accelerator.is_fsdp2:  # it may still go to `prepare`
        is_sharded = accelerator.distributed_type in ("FSDP", "DEEPSPEED")
        handover.fill_whole(model, "Accelerate does not shard it", is_expected=not is_sharded)
    return model


@around(targets.PARAMETER_ID)
def _parameter_id(stock: Stock, parameter: torch.Tensor) -> int:
    """Tells lazy parameters apart without their addresses, which would fill them."""
    return id(parameter) if is_lazy(parameter) else stock(parameter)


@contextlib.contextmanager
def _without_broadcast(accelerator: Any, model: nn.Module) -> Iterator[None]:
    plugin = accelerator.state.fsdp_plugin
    broadcasts = plugin.cpu_ram_efficient_loading
    if broadcasts and handover.follow_first_rank(model, handover.world()):
        plugin.cpu_ram_efficient_loading = False
    elif broadcasts and accelerator.is_main_process:  # the others move theirs to the meta device
        handover.fill_whole(model, "the ranks did different things to it")
    try:
        yield
    finally:
        plugin.cpu_ram_efficient_loading = broadcasts
