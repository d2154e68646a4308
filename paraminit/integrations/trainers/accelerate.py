"""Accelerate under `enable()`, and with it `Trainer` and TRL."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from paraminit._compat import bnb, targets
from paraminit._compat.torch_module import is_persistent
from paraminit.fill.broadcast import Broadcast
from paraminit.integrations.trainers import handover
from paraminit.integrations.trainers.wrappers import Stock, around
from paraminit.managed.laziness import is_lazy
from paraminit.managed.targets import Target, find_targets
from paraminit.modules.holdings import TensorKind

_WHY_WHOLE = "the ranks differ, one has most of its values already, or it has ties of its own"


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
        handover.fill_whole(model, "Accelerate does not shard it")
    return model


@around(targets.PARAMETER_ID)
def _parameter_id(stock: Stock, parameter: torch.Tensor) -> int:
    """Tells lazy parameters apart without their addresses, which would fill them."""
    return id(parameter) if is_lazy(parameter) else stock(parameter)


@contextlib.contextmanager
def _without_broadcast(accelerator: Any, model: nn.Module) -> Iterator[None]:
    plugin = accelerator.state.fsdp_plugin
    if any(map(bnb.is_4_bit, model.parameters())):
        # Accelerate takes a state dict in order to send it, and then sends none of such a model.
        with bnb.no_scales_in_state_dict(model):
            yield
        return
    if not plugin.cpu_ram_efficient_loading:
        yield  # Accelerate sends nothing
        return
    if (broadcast := _instead_of_sending(model)) is None:
        if accelerator.is_main_process or not is_lazy(model):  # others move to the meta device
            handover.fill_whole(model, _WHY_WHOLE)
        yield
        return
    broadcast.keep_values()
    on_host = {each: each.data for each in model.parameters() if each.is_cpu and not is_lazy(each)}
    plugin.cpu_ram_efficient_loading = False
    try:
        yield
    finally:
        plugin.cpu_ram_efficient_loading = True
    for replaced in on_host.keys() - set(model.parameters()):  # the script may still refer to it
        replaced.data = on_host[replaced]
    broadcast.finish(model)
    if hasattr(model, "tie_weights"):  # as Accelerate does after its broadcast
        model.tie_weights()  # type: ignore[operator]


def _instead_of_sending(model: nn.Module) -> Broadcast | None:
    """None if Accelerate has to send the model after all.

    Then nothing may go on referring to the parameters, or its move to the meta device frees none.
    """
    broadcast = Broadcast(list(filter(_is_in_state_dict, find_targets([model]))), handover.world())
    # `fully_shard` moves a parameter that has its values to the GPU whole. Accelerate avoids that.
    is_worth_it = broadcast.is_possible and broadcast.is_mostly_lazy
    return broadcast if is_worth_it and not _has_ties_of_its_own(model) else None


def _has_ties_of_its_own(model: Any) -> bool:
    """Accelerate's move to the meta device parts every tie that `tie_weights` does not restore."""
    tied = [
        each for each in find_targets([model]) if len({id(h.module) for h in each.holdings}) > 1
    ]
    if getattr(getattr(model, "config", None), "tie_word_embeddings", False):
        embedding = getattr(model.get_input_embeddings(), "weight", None)
        tied = [each for each in tied if each.tensor is not embedding]
    return any(each.kind is TensorKind.PARAMETER for each in tied)


def _is_in_state_dict(target: Target) -> bool:
    return any(
        held.kind is TensorKind.PARAMETER
        or (held.kind is TensorKind.BUFFER and is_persistent(held.module, held.key))
        for held in target.holdings
    )
