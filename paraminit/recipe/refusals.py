"""Combinations of settings that cannot work, whatever the model."""

from collections.abc import Callable
from typing import NamedTuple

from paraminit.recipe.config import Config


class Refusal(NamedTuple):
    key: str
    applies: Callable[[Config], object]
    why: str


def _on(engine: str, config: Config) -> bool:
    return config.sharding.engine == engine


REFUSALS = (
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
