"""What goes with an optimizer: a scheduler, the loss scale, and DeepSpeed's counts of steps.

A DeepSpeed engine holds all of these. Under the other engines a trainer holds the first two.
"""

import contextlib
import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from paraminit._compat import zero_optimizers
from paraminit.errors import WeightsError
from paraminit.resuming.request import Part, Request
from paraminit.resuming.saved import SavedOptimizer
from paraminit.weights.checkpoint import refuse

_PARTS = {
    "lr_scheduler": ("scheduler", Part.SCHEDULER),
    "loss_scale": ("loss scale", Part.LOSS_SCALE),
}


def state_of(engine: Any) -> dict[str, Any]:
    if engine is None:
        return {}
    scaler, scheduler = zero_optimizers.dynamic_scaler(engine), engine.lr_scheduler
    return {key: getattr(engine, key) for key in zero_optimizers.COUNTS} | {
        "lr_scheduler": None if scheduler is None else scheduler.state_dict(),
        "loss_scale": None if scaler is None else zero_optimizers.dynamic_scale(vars(scaler)),
    }


class EngineState:
    """Making one checks the saved state, and changes nothing.

    Attributes:
        restored: The names of the parts that both sides have.
        warnings: One for each part that only one side has.
    """

    def __init__(self, saved: SavedOptimizer, engine: Any, request: Request) -> None:
        self._engine, self._saved = engine, dict(saved.engine)
        self._scheduler = getattr(engine, "lr_scheduler", None) or request.scheduler
        self._scaler = request.scaler if engine is None else zero_optimizers.dynamic_scaler(engine)
        if request.trainer_folder is not None:
            self._saved |= _in_files_of_trainer(request.trainer_folder, request.parts)
        self.restored, self.warnings = list[str](), list[str]()
        own_parts = self._scheduler, self._scaler
        for (key, (what, part)), own in zip(_PARTS.items(), own_parts, strict=True):
            if part not in request.parts:
                self._saved.pop(key, None)
            elif own is not None and self._saved.get(key):
                self.restored.append(f"the {what}")
            elif own is not None:
                self.warnings.append(f"{saved.layout} saved no {what}, so that starts anew.")
            elif self._saved.get(key):
                self.warnings.append(f"The {what} of {saved.layout} has no place here.")
        if self._scheduler is not None and (theirs := self._saved.get("lr_scheduler")):
            lacking = self._scheduler.state_dict().keys() - theirs.keys()
            if public := sorted(key for key in lacking if not key.startswith("_")):
                cause = f"its scheduler is of another kind than this one, and has no {public[0]}."
                raise refuse(saved.label, f"{cause} Resume with the scheduler that saved it.")

    def restore_scheduler(self, undo: contextlib.ExitStack) -> None:
        """Apart from `commit`, since a scheduler's own code may fail."""
        if self._scheduler is None or not (state := self._saved.get("lr_scheduler")):
            return
        own = copy.deepcopy(self._scheduler.state_dict())
        undo.callback(self._scheduler.load_state_dict, own)
        self._scheduler.load_state_dict({k: _regrouped(v, own.get(k)) for k, v in state.items()})

    def commit(self, step: int | None) -> None:
        """`step` is the optimizer's, which is all that another engine has counted."""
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


def _in_files_of_trainer(folder: Path, parts: Part) -> dict[str, Any]:
    def read(*names: str) -> Any:
        paths = (folder / name for name in names if (folder / name).is_file())
        return next((torch.load(path, "cpu", weights_only=True) for path in paths), None)

    found = {}
    if Part.SCHEDULER in parts and (state := read("scheduler.pt", "scheduler.bin")):
        found["lr_scheduler"] = state
    if Part.LOSS_SCALE in parts and (state := read("scaler.pt")):
        found["loss_scale"] = _as_dynamic_scale(state)
    return found


def _regrouped(saved: Any, own: Any) -> Any:
    """A scheduler has lists with an item for each group, and engines drop or split groups."""
    if not (isinstance(saved, list) and isinstance(own, list)) or len(saved) == len(own):
        return saved
    if not saved or any(item != saved[0] for item in saved):
        raise WeightsError(
            f"The saved scheduler has {saved} for its groups, and this one has {len(own)} groups. "
            "Resume with the groups that saved it."
        )
    return saved[:1] * len(own)


def _as_dynamic_scale(state: Mapping[str, Any]) -> dict[str, Any]:
    """A `GradScaler` counts the steps since it last changed, and DeepSpeed since an overflow."""
    steps = state["_growth_tracker"]
    return {"cur_scale": state["scale"], "cur_iter": steps, "last_overflow_iter": -1}


def _put_into_grad_scaler(scaler: Any, scale: Mapping[str, Any]) -> None:
    own, steps = scaler.state_dict(), scale["cur_iter"] - scale["last_overflow_iter"] - 1
    new = {"scale": float(scale["cur_scale"]), "_growth_tracker": steps % own["growth_interval"]}
    scaler.load_state_dict(own | new)
