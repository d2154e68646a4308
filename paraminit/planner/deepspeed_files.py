"""Accept a DeepSpeed config where a recipe is expected."""

import os
from collections.abc import Mapping
from pathlib import Path

from paraminit.engines.deepspeed.config import read_file
from paraminit.errors import ConfigError
from paraminit.recipe.config import Config, ConfigLike

# Every DeepSpeed config has one of these top-level keys, and no recipe has any.
_DEEPSPEED_KEYS = {
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"),
    *("zero_optimization", "bf16", "fp16"),
}


def recipe_or_deepspeed(source: ConfigLike) -> Config:
    """Load a recipe. A DeepSpeed config is wrapped in one, as its `sharding.deepspeed`."""
    try:
        return Config.load(source)
    except ConfigError:
        if isinstance(source, str | os.PathLike):
            source = os.path.expanduser(source)
        if not _is_deepspeed_config(source):
            raise
    return Config.load({"sharding": {"deepspeed": source}})


def _is_deepspeed_config(source: object) -> bool:
    if isinstance(source, str):
        try:
            source = read_file(Path(source))
        except ValueError:  # The recipe's reader has the more exact message.
            return False
    keys = set(source) if isinstance(source, Mapping) else set()
    return bool(keys & _DEEPSPEED_KEYS) and "sharding" not in keys
