"""What an `Accelerator` saves and loads. tests/integrations/trainers/test_resuming.py uses each."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

_LISTS = ("_models", "_optimizers", "_schedulers")


class Prepared(NamedTuple):
    models: list[Any]
    optimizers: list[Any]
    schedulers: list[Any]


def prepared(accelerator: Any) -> Prepared:
    return Prepared(*(getattr(accelerator, name) for name in _LISTS))


@contextlib.contextmanager
def without_prepared(accelerator: Any) -> Iterator[None]:
    """In the block, `load_state` restores only samplers, generators and registered objects."""
    hidden = {name: getattr(accelerator, name) for name in (*_LISTS, "scaler")}
    vars(accelerator).update({name: [] for name in _LISTS}, scaler=None)
    try:
        yield
    finally:
        vars(accelerator).update(hidden)
