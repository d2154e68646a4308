"""DeepSpeed under `enable()`."""

import os
import weakref
from typing import Any

import torch
from torch import nn

from paraminit import engines
from paraminit._compat import targets
from paraminit.engines.deepspeed.config import ZeroConfig, read_config
from paraminit.engines.deepspeed.filling import fill_for_deepspeed
from paraminit.integrations.trainers import handover
from paraminit.integrations.trainers.wrappers import Stock, around, named
from paraminit.optional import is_instance

# Without us, transformers would have built these under `zero.Init`.
built_for_zero3: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_same_on_all_ranks: weakref.WeakSet[nn.Module] = weakref.WeakSet()


@around(targets.DEEPSPEED_ENGINE)
def _fill_for_engine(stock: Stock, *args: Any, **kwargs: Any) -> None:
    """Fills this rank's ZeRO-3 partitions, or under other stages the model."""
    given = named(stock, *args, **kwargs).arguments
    model, config, groups = given["model"], read_config(given["config"]), handover.world()
    # The engine leaves the dtypes of a partitioned model as they are.
    is_partitioned = config.stage == 3 and (
        any(module in built_for_zero3 for module in model.modules())
        or any(map(engines.named("deepspeed").owns, model.parameters()))
    )
    if not is_partitioned and _splits_in_other_ways(given, config):
        handover.fill_whole(model, "DeepSpeed splits it by more than ZeRO")
        return stock(*args, **kwargs)
    if handover.follow_first_rank(model, groups):
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        moves = config.stage < 3 and not given.get("dont_change_device")
        fill_for_deepspeed(
            [model],
            config,
            lambda stage, _: handover.fill_here([model], stage),
            device=_engine_device() if moves and accelerator else None,
            cast=any(config.enabled.values()) and not is_partitioned,
        )
        _same_on_all_ranks.add(model)
    else:
        why = "the ranks did different things to it"
        handover.fill_whole(model, why, is_expected=config.stage < 3)
    try:
        stock(*args, **kwargs)
    finally:
        _same_on_all_ranks.discard(model)
    handover.announce(model, groups)


@around(targets.DEEPSPEED_BROADCAST)
def _skip_broadcast(stock: Stock, engine: Any) -> None:
    """Skips the broadcast of a model that each rank has filled."""
    if engine.module not in _same_on_all_ranks:
        stock(engine)


def _engine_device() -> torch.device:
    import deepspeed

    return torch.device(deepspeed.get_accelerator().device_name(int(os.environ["LOCAL_RANK"])))


def _splits_in_other_ways(given: dict[str, Any], config: ZeroConfig) -> bool:
    return bool(
        given["mpu"] is not None
        or given.get("mesh_device") is not None
        or (config.values.get("tensor_parallel") or {}).get("autotp_size", 0) > 1
        or "expert_parallel" in config
        or any(is_instance(m, "deepspeed.moe.layer", "MoE") for m in given["model"].modules())
    )
