"""Composer algorithms for low-precision norms. Importing this module registers them."""

from typing import ClassVar

import composer.algorithms
from composer.core import Algorithm, Event, State
from composer.loggers import Logger
from torch import nn

from paraminit.norms.apply import apply_low_precision_norms

_EVENTS = (Event.INIT, Event.BEFORE_LOAD, Event.AFTER_LOAD)


class _LowPrecisionNorm(Algorithm):
    """An algorithm that gives every norm of the class `_norm` a low-precision forward."""

    _norm: ClassVar[type[nn.Module]]

    def __init__(self, apply_at: Event = Event.INIT) -> None:
        if not any(apply_at is event for event in _EVENTS):
            raise ValueError(
                f"{type(self).__name__} is applied at Event.INIT, Event.BEFORE_LOAD or "
                f"Event.AFTER_LOAD, not at {apply_at!r}."
            )
        self.apply_at = apply_at

    def __repr__(self) -> str:
        return f"{type(self).__name__}(apply_at=Event.{self.apply_at.name})"

    @staticmethod
    def required_on_load() -> bool:
        return True

    def match(self, event: Event, state: State) -> bool:
        return event is self.apply_at

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        apply_low_precision_norms(
            state.model, self._norm, state.optimizers, precision=state.precision
        )


class LowPrecisionGroupNorm(_LowPrecisionNorm):
    """Makes every GroupNorm an `LPGroupNorm` at `apply_at`: INIT, BEFORE_LOAD or AFTER_LOAD."""

    _norm = nn.GroupNorm


class LowPrecisionLayerNorm(_LowPrecisionNorm):
    """Makes every LayerNorm an `LPLayerNorm` at `apply_at`: INIT, BEFORE_LOAD or AFTER_LOAD."""

    _norm = nn.LayerNorm


# Composer rebuilds a checkpoint's required algorithms by name, from this namespace alone. If
# Composer's own classes stayed there, a resumed run would apply them as well as paraminit's, and
# they replace the parameters.
composer.algorithms.LowPrecisionGroupNorm = LowPrecisionGroupNorm
composer.algorithms.LowPrecisionLayerNorm = LowPrecisionLayerNorm
