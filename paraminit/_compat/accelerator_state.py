"""The objects that an `Accelerator` loads a checkpoint into.

tests/compat/test_resuming.py checks each private name.
"""

from typing import Any, NamedTuple


class Prepared(NamedTuple):
    models: list[Any]
    optimizers: list[Any]
    schedulers: list[Any]


def prepared(accelerator: Any) -> Prepared:
    """Return the models, optimizers and schedulers that `accelerator.prepare` has returned."""
    return Prepared(accelerator._models, accelerator._optimizers, accelerator._schedulers)


def has_load_hooks(accelerator: Any) -> bool:
    return bool(accelerator._load_model_state_pre_hook)
