"""Combinations of settings that cannot work, whatever the model."""

from collections.abc import Callable
from typing import NamedTuple

from paraminit.engines.zero_config import read_config
from paraminit.recipe.config import Config


class Refusal(NamedTuple):
    key: str
    applies: Callable[[Config], object]
    why: str


def _on(engine: str, config: Config) -> bool:
    return config.sharding.engine == engine


def _on_zero3(config: Config) -> bool:
    deepspeed = config.sharding.deepspeed
    with config._blaming("sharding.deepspeed"):
        return deepspeed is not None and read_config(deepspeed).stage == 3


REFUSALS = (
    Refusal(
        "compile",
        lambda c: c.compile and _on_zero3(c),
        "ZeRO-3 gathers parameters from hooks on every layer, which leave no graph to compile in "
        "a block. Use a lower stage or the engine fsdp2, or leave this section out.",
    ),
    Refusal(
        "storage",
        lambda c: c.storage and _on("fsdp1", c),
        "FSDP1 flattens parameters into one floating dtype, so it cannot hold stored weights. "
        "Use the engine fsdp2.",
    ),
    Refusal(
        "sharding.reshard_after_forward",
        lambda c: (
            _on("fsdp1", c) and c.sharding.replicas > 1 and not c.sharding.reshard_after_forward
        ),
        "FSDP1 has no public strategy that keeps replicas gathered. Use the engine fsdp2.",
    ),
    Refusal(
        "materialize.device",
        lambda c: _on("deepspeed", c) and c.materialize.device not in (None, "auto"),
        "DeepSpeed chooses the device itself. Leave this key out.",
    ),
)


def refuse_combinations(config: Config) -> None:
    for refusal in REFUSALS:
        if refusal.applies(config):
            with config._blaming(refusal.key):
                raise ValueError(refusal.why)
