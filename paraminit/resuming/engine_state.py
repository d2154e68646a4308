"""Save and restore an optimizer's scheduler, its loss scale, and DeepSpeed's step counts.

A DeepSpeed engine owns all three. Under the other engines, a trainer owns the first two.
"""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from paraminit._compat import zero_optimizers
from paraminit.resuming.matching import OptimizerMatch
from paraminit.resuming.request import Request, StatePart
from paraminit.resuming.saved import SavedOptimizer
from paraminit.resuming.schedules import Schedule
from paraminit.weights.checkpoint import load_error

_PARTS = {
    "lr_scheduler": ("scheduler", StatePart.SCHEDULER),
    "loss_scale": ("loss scale", StatePart.LOSS_SCALE),
}


def state_of(engine: Any) -> dict[str, Any]:
    """Return a DeepSpeed engine's step counts, scheduler state and loss scale, or {} for None."""
    if engine is None:
        return {}
    scaler, scheduler = zero_optimizers.dynamic_scaler(engine), engine.lr_scheduler
    return {key: getattr(engine, key) for key in zero_optimizers.COUNTS} | {
        "lr_scheduler": None if scheduler is None else scheduler.state_dict(),
        "loss_scale": None if scaler is None else zero_optimizers.dynamic_scale(vars(scaler)),
    }


class EngineState:
    """Restores the scheduler, loss scale and step counts. The constructor only checks them.

    Attributes:
        restored: The names of the parts that both the checkpoint and this job have.
        warnings: A warning for each part that only one of the two has.
    """

    def __init__(
        self, saved: SavedOptimizer, engine: Any, match: OptimizerMatch, request: Request
    ) -> None:
        self._engine, self._saved = engine, dict(saved.engine)
        scheduler = getattr(engine, "lr_scheduler", None) or request.scheduler
        self._scaler = request.scaler if engine is None else zero_optimizers.dynamic_scaler(engine)
        if request.trainer_folder is not None:
            self._saved |= _in_files_of_trainer(request.trainer_folder, request.parts)
        self.restored, self.warnings = list[str](), list[str]()
        self._schedule: Schedule | None = None
        live_parts = scheduler, self._scaler
        for (key, (what, part)), live_part in zip(_PARTS.items(), live_parts, strict=True):
            if part not in request.parts:
                self._saved.pop(key, None)
            elif live_part is not None and self._saved.get(key):
                self.restored.append(f"the {what}")
            elif live_part is not None:
                self.warnings.append(f"{saved.layout} saved no {what}, so that starts anew.")
            elif self._saved.get(key):
                self.warnings.append(f"The {what} of {saved.layout} has no place here.")
        if scheduler is not None and (state := self._saved.get("lr_scheduler")):
            self._schedule = Schedule(scheduler, state, saved, match.origins_of_groups())
            self.restored[0] = self._schedule.summary

    def restore_scheduler(self, undo: contextlib.ExitStack) -> None:
        """Load the scheduler's state, and register the rollback on `undo`.

        This is separate from `commit`, since a scheduler's own code may fail.
        """
        if self._schedule is not None:
            self._schedule.restore(undo)

    def commit(self, step: int | None) -> None:
        """Apply the remaining state.

        `step` is the optimizer's step. It stands in for DeepSpeed's counts if another engine saved
        the checkpoint.
        """
        if self._schedule is not None:
            self._schedule.commit()
        scale = self._saved.get("loss_scale")
        if self._engine is None:
            if scale and self._scaler is not None:
                _put_into_grad_scaler(self._scaler, scale)
            return
        counts = {key: self._saved.get(key) for key in zero_optimizers.COUNTS}
        if counts["global_steps"] is None and step is not None:
            samples = step * self._engine.train_batch_size()
            counts = {"global_steps": step, "global_samples": samples, "skipped_steps": 0}
        for key, count in counts.items():
            if count is not None:
                setattr(self._engine, key, count)
        if scale and self._scaler is not None:
            vars(self._scaler).update(zero_optimizers.dynamic_scale(scale))
        zero_optimizers.link_state(self._engine)


def _in_files_of_trainer(folder: Path, parts: StatePart) -> dict[str, Any]:
    """Read the scheduler's state and the loss scale from a trainer's own files."""

    def read(*names: str) -> Any:
        path = next(filter(Path.is_file, (folder / name for name in names)), None)
        if path is None:
            return None
        try:
            return torch.load(path, "cpu", weights_only=True)
        except Exception as error:
            cause = f"it is cut short, or holds more than plain values and tensors ({error!r})."
            raise load_error(path, cause) from error

    states = {}
    if StatePart.SCHEDULER in parts and (state := read("scheduler.pt", "scheduler.bin")):
        states["lr_scheduler"] = state
    if StatePart.LOSS_SCALE in parts and (state := read("scaler.pt")):
        states["loss_scale"] = _as_dynamic_scale(state)
    return states


def _as_dynamic_scale(state: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a `GradScaler`'s state to DeepSpeed's form.

    A `GradScaler` counts the steps since its scale last changed, and DeepSpeed those since an
    overflow.
    """
    steps = state["_growth_tracker"]
    return {"cur_scale": state["scale"], "cur_iter": steps, "last_overflow_iter": -1}


def _put_into_grad_scaler(scaler: Any, scale: Mapping[str, Any]) -> None:
    current, steps = scaler.state_dict(), scale["cur_iter"] - scale["last_overflow_iter"] - 1
    new = {
        "scale": float(scale["cur_scale"]),
        "_growth_tracker": steps % current["growth_interval"],
    }
    scaler.load_state_dict(current | new)
