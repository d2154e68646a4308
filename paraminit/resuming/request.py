"""Describe which parts of a checkpoint to restore. `load(optimizer=)` asks for all of them."""

import contextlib
import enum
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from paraminit.errors import WeightsError
from paraminit.resuming.producers import SavedBy

_KEYWORD_OF_LOAD = re.compile(r"\b(optimizer|rename|strict|on_mismatch)=")


class StatePart(enum.Flag):
    """The parts of a checkpoint. `OPTIMIZER` is the state, group settings and master weights."""

    NONE = 0
    WEIGHTS = 1
    OPTIMIZER = 2
    SCHEDULER = 4
    LOSS_SCALE = 8
    ALL = 15


class Request(NamedTuple):
    """The options of `restore`. The defaults are those of `load(optimizer=)`.

    Attributes:
        origin: Whose files to read. With None, the folder must have only one optimizer's state,
            or a save of paraminit's own.
        scheduler: A trainer's scheduler. A DeepSpeed engine's own is found without this.
        scaler: A trainer's `GradScaler`.
        trainer_folder: Where a trainer has saved its scheduler and its scaler.
        advice: How a trainer's user starts a new optimizer. None if no trainer is asking.
        keeps_weights: Whether to ignore the saved master weights, and keep the model's values.
        as_stock: Refuse unless the result is provably that of Accelerate's own FSDP loaders.
    """

    parts: StatePart = StatePart.ALL
    origin: SavedBy | None = None
    scheduler: Any = None
    scaler: Any = None
    trainer_folder: Path | None = None
    advice: str | None = None
    keeps_weights: bool = False
    as_stock: bool = False

    @contextlib.contextmanager
    def advising(self) -> Iterator[None]:
        """Replace advice about `load`'s keywords with `advice` in a WeightsError raised inside.

        A trainer's user cannot pass those keywords.
        """
        try:
            yield
        except WeightsError as error:
            sentences = re.split(r"(?<=\.) (?=[A-Z])|\n(?=[A-Z])", str(error))
            remaining = [
                sentence for sentence in sentences if not _KEYWORD_OF_LOAD.search(sentence)
            ]
            if self.advice is not None and remaining != sentences:
                error.args = (" ".join([*remaining, self.advice]),)
            raise
