"""The wrappers for Accelerate's `prepare`, through which `Trainer` and TRL also go.

With FSDP2's RAM-efficient loading, Accelerate moves the model to the meta device, shards it, and
broadcasts rank 0's state dict. Each rank can fill its own shards of a lazy model, so that option is
switched off during `prepare`, and fill/broadcast.py sends only the tensors that may differ.
"""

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
    models = [arg for arg in args if isinstance(arg, nn.Module)]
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
    if not accelerator.is_fsdp2:  # under FSDP2, the script may still pass it to `prepare`
        handover.fill_whole(model, "Accelerate does not shard it")
    return model


@around(targets.PARAMETER_ID)
def _parameter_id(stock: Stock, parameter: torch.Tensor) -> int:
    """Tells lazy parameters apart without their addresses, which would fill them."""
    return id(parameter) if is_lazy(parameter) else stock(parameter)


@contextlib.contextmanager
def _without_broadcast(accelerator: Any, model: nn.Module) -> Iterator[None]:
    """Keep Accelerate from broadcasting `model` inside the `with` block, where that is safe.

    All ranks must call it. If Accelerate has to broadcast after all, rank 0 fills the model whole.
    """
    plugin = accelerator.state.fsdp_plugin
    if any(map(bnb.is_4_bit, model.parameters())):
        # Accelerate takes a state dict in order to broadcast it, but then broadcasts nothing of a
        # 4-bit model. The scales in that state dict would need whole weights, so leave them out.
        with bnb.no_scales_in_state_dict(model):
            yield
        return
    if not plugin.cpu_ram_efficient_loading:
        yield  # Accelerate sends nothing
        return
    if (broadcast := _plan_broadcast(model)) is None:
        # The other ranks move their lazy models to the meta device, and need no values.
        if accelerator.is_main_process or not is_lazy(model):
            handover.fill_whole(model, _WHY_WHOLE)
        yield
        return
    broadcast.keep_values()
    on_host = {p: p.data for p in model.parameters() if p.is_cpu and not is_lazy(p)}
    plugin.cpu_ram_efficient_loading = False
    try:
        yield
    finally:
        plugin.cpu_ram_efficient_loading = True
    # `fully_shard` has moved the parameters that it replaced to the GPU. The script may still refer
    # to them, so give them back their host memory.
    for replaced in on_host.keys() - set(model.parameters()):
        replaced.data = on_host[replaced]
    broadcast.finish(model)
    if hasattr(model, "tie_weights"):  # as Accelerate does after its broadcast
        model.tie_weights()  # type: ignore[operator]


def _plan_broadcast(model: nn.Module) -> Broadcast | None:
    """Return the `Broadcast` that replaces Accelerate's, or None if Accelerate's has to run.

    All ranks must call it. After None, no reference to the parameters may remain, or Accelerate's
    move to the meta device would not free their memory.
    """
    broadcast = Broadcast(list(filter(_is_in_state_dict, find_targets([model]))), handover.world())
    # `fully_shard` moves a parameter that has its values to the GPU whole. Accelerate avoids that.
    is_worth_it = broadcast.is_possible and broadcast.is_mostly_lazy
    return broadcast if is_worth_it and not _has_ties_of_its_own(model) else None


def _has_ties_of_its_own(model: Any) -> bool:
    """Return whether the model has tied parameters other than the tied word embeddings.

    Accelerate's move to the meta device breaks every tie that `tie_weights` does not restore.
    """
    tied = [
        target
        for target in find_targets([model])
        if len({id(h.module) for h in target.holdings}) > 1
    ]
    if getattr(getattr(model, "config", None), "tie_word_embeddings", False):
        embedding = getattr(model.get_input_embeddings(), "weight", None)
        tied = [target for target in tied if target.tensor is not embedding]
    return any(target.kind is TensorKind.PARAMETER for target in tied)


def _is_in_state_dict(target: Target) -> bool:
    return any(
        holding.kind is TensorKind.PARAMETER
        or (holding.kind is TensorKind.BUFFER and is_persistent(holding.module, holding.key))
        for holding in target.holdings
    )
