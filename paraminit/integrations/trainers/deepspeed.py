"""The wrappers that fill a lazy model when a DeepSpeed engine starts.

Under ZeRO-3 each rank fills only its partitions, and under stages 0 to 2 it fills a replica. With
tensor, expert or pipeline parallelism the engine cuts the model itself, so the fill happens inside
the engine's constructor (engines/deepspeed/start.py).
"""

import contextlib
import functools
import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from paraminit._compat import targets, zero
from paraminit.engines.deepspeed import filling, placement_keys, start
from paraminit.engines.deepspeed.config import ZeroConfig, read_config
from paraminit.engines.tools import Tools
from paraminit.fill import scales
from paraminit.fill.broadcast import Broadcast, compare
from paraminit.integrations.trainers import handover
from paraminit.integrations.trainers.wrappers import Stock, around, named
from paraminit.integrations.trainers.zero3 import emulation
from paraminit.introspection import is_instance
from paraminit.managed.targets import Target, find_targets
from paraminit.ranks import peers

# The models whose parameters are proved equal on all ranks, so that the engine need not send them.
_same_on_all_ranks: weakref.WeakSet[nn.Module] = weakref.WeakSet()


@around(targets.DEEPSPEED_ENGINE)
def _fill_for_engine(stock: Stock, *args: Any, **kwargs: Any) -> None:
    """Fills this rank's slices, experts, stage or ZeRO-3 partitions, or else the model."""
    arguments = named(stock, *args, **kwargs).arguments
    model, config = arguments["model"], read_config(arguments["config"])
    is_sharding, filled_by_engine = config.stage == 3, contextlib.ExitStack()
    # The model comes from an `InitContext` block, and engines/deepspeed/start.py is filling it
    # already.
    if start.is_under_way():
        pass
    elif config.stage == 3 and emulation.is_adopted(model):
        _fill_adopted(model, config)
    elif unknown := list(placement_keys.unknown_keys(config)):
        with _on_all_ranks():
            handover.fill_whole(model, f"paraminit does not know DeepSpeed's key {unknown[0]}")
    elif _splits_in_other_ways(arguments, config):
        emulation.forget(model)
        fill = functools.partial(handover.fill_here, charge=model)
        tools = Tools(fill, compare, scales.exchange_and_fill)
        filled_by_engine.enter_context(start.filled_by_engine(model, config, tools))
        is_sharding |= placement_keys.cuts_layers(config)
    elif config.stage == 3:
        _partition(model, config)
    else:
        _fill_replica(
            model, config, None if arguments.get("dont_change_device") else _engine_device()
        )
    try:
        with filled_by_engine:
            handover.note_engine([model], is_sharding=is_sharding)
            stock(*args, **kwargs)
    finally:
        _same_on_all_ranks.discard(model)
    handover.announce(model, handover.world())


@around(targets.DEEPSPEED_BROADCAST)
def _skip_broadcast(stock: Stock, engine: Any) -> None:
    """Skips the broadcast if all parameters are proved equal."""
    if engine.module not in _same_on_all_ranks:
        stock(engine)


def _fill_adopted(model: nn.Module, config: ZeroConfig) -> None:
    """Fill a model that `zero.Init` has partitioned, or would have. All ranks must call it.

    As after `zero.Init`, the engine casts nothing, and partitions the parameters that the script
    has added since.
    """
    emulation.partition(model.parameters(), for_engine=True)
    if not _fill_partitions(model, config, cast=False):
        with _on_all_ranks():
            emulation.fill_beside_partitions(model)
    emulation.forget(model)


def _partition(model: nn.Module, config: ZeroConfig) -> None:
    """Fill the ZeRO-3 partitions of a model that was not meant for `zero.Init`.

    All ranks must call it. If that is not possible, the model is filled whole.
    """
    if not _fill_partitions(model, config, cast=any(config.enabled.values())):
        with _on_all_ranks():
            handover.fill_whole(model, "the ranks did different things to it")


def _fill_partitions(model: nn.Module, config: ZeroConfig, *, cast: bool) -> bool:
    """Fill this rank's partition of each unpartitioned parameter. All ranks must call it.

    With `cast`, the values are cast to the config's dtype. Return False, with nothing filled, if
    none of those parameters is lazy or the ranks do not have the same ones.
    """
    broadcast = Broadcast(_whole_parameters(model), handover.world())
    if not (broadcast.is_possible and broadcast.has_lazy):
        return False
    broadcast.keep_values()
    _fill(model, config, None, cast)
    broadcast.finish(model)
    return True


def _fill_replica(model: nn.Module, config: ZeroConfig, device: torch.device | None) -> None:
    """Fill the whole model for ZeRO stages 0 to 2. All ranks must call it."""
    emulation.forget(model)
    parameters = _whole_parameters(model)
    broadcast = Broadcast(
        parameters, handover.world(), fixed={target.name for target in parameters}
    )
    if not (broadcast.is_possible and broadcast.has_lazy):
        with _on_all_ranks():
            return handover.fill_the_rest(model)
    _fill(model, config, device, any(config.enabled.values()))
    if not broadcast.unproved:
        _same_on_all_ranks.add(model)


def _fill(model: nn.Module, config: ZeroConfig, device: torch.device | None, cast: bool) -> None:
    """Fill this rank's part of `model` in the layout of `config`. All ranks must call it."""
    filling.join_job()
    stage = functools.partial(filling.stage, [model], config, peers.world(), device, cast)
    with _on_all_ranks():
        handover.fill_here([model], stage)


@contextlib.contextmanager
def _on_all_ranks() -> Iterator[None]:
    """Raise on all ranks if the `with` block fails on one, so that none waits in the engine."""
    with zero.ids_restored_on_error(), peers.Peers(handover.world()).together():
        yield


def _whole_parameters(model: nn.Module) -> list[Target]:
    """Return the parameters that have no partition yet. DeepSpeed never broadcasts buffers."""
    return filling.whole_parameters(find_targets([model]))


def _engine_device() -> torch.device | None:
    """Return the device that the engine will move the model to, or None without a GPU."""
    import deepspeed

    if torch.accelerator.current_accelerator(check_available=True) is None:
        return None
    return torch.device(deepspeed.get_accelerator().device_name(int(os.environ["LOCAL_RANK"])))


def _splits_in_other_ways(arguments: dict[str, Any], config: ZeroConfig) -> bool:
    """Return whether the engine splits the model by tensors, experts, stages or a mesh."""
    return bool(
        arguments["mpu"] is not None
        or arguments.get("mesh_device") is not None
        or placement_keys.cuts_layers(config)
        or any(is_instance(m, "deepspeed.moe.layer", "MoE") for m in arguments["model"].modules())
    )
