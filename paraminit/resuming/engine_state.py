"""What a DeepSpeed engine keeps beside its optimizer: counts, a scheduler and the loss scale."""

import contextlib
import copy
from typing import Any

from paraminit._compat import zero_optimizers
from paraminit.resuming.saved import SavedOptimizer
from paraminit.weights.checkpoint import refuse


def state_of(engine: Any) -> dict[str, Any]:
    if engine is None:
        return {}
    scaler, scheduler = zero_optimizers.dynamic_scaler(engine), engine.lr_scheduler
    return {key: getattr(engine, key) for key in zero_optimizers.COUNTS} | {
        "lr_scheduler": None if scheduler is None else scheduler.state_dict(),
        "loss_scale": None if scaler is None else zero_optimizers.dynamic_scale(vars(scaler)),
    }


def check(saved: SavedOptimizer, engine: Any) -> list[str]:
    """Returns a warning for each part that only one side has."""
    own, problems = state_of(engine), []
    if own.get("lr_scheduler") and (theirs := saved.engine.get("lr_scheduler")):
        if lacking := [key for key in own["lr_scheduler"].keys() - theirs.keys() if key[0] != "_"]:
            kind = type(engine.lr_scheduler).__name__
            raise refuse(saved.label, f"its scheduler is no {kind}, since it has no {lacking[0]}.")
    for key, what in (("lr_scheduler", "scheduler"), ("loss_scale", "loss scale")):
        if own.get(key) and not saved.engine.get(key):
            problems.append(f"{saved.layout} saved no {what}, so the engine's starts anew.")
        elif saved.engine.get(key) and not own.get(key):
            problems.append(f"The {what} of {saved.layout} has no place here, and was left out.")
    return problems


def restore_scheduler(saved: SavedOptimizer, engine: Any, undo: contextlib.ExitStack) -> None:
    """Apart from the rest, since a scheduler's own code may fail."""
    scheduler = getattr(engine, "lr_scheduler", None)
    if scheduler is not None and (state := saved.engine.get("lr_scheduler")):
        undo.callback(scheduler.load_state_dict, copy.deepcopy(scheduler.state_dict()))
        scheduler.load_state_dict(state)


def restore(saved: SavedOptimizer, engine: Any, step: int | None) -> None:
    """Another engine counted only the optimizer's `step`."""
    if engine is None:
        return
    counts = {key: saved.engine.get(key) for key in zero_optimizers.COUNTS}
    if counts["global_steps"] is None and step is not None:
        samples = step * engine.train_batch_size()
        counts = {"global_steps": step, "global_samples": samples, "skipped_steps": 0}
    for key, count in counts.items():
        if count is not None:
            setattr(engine, key, count)
    if (scaler := zero_optimizers.dynamic_scaler(engine)) and saved.engine.get("loss_scale"):
        vars(scaler).update(zero_optimizers.dynamic_scale(saved.engine["loss_scale"]))
    zero_optimizers.link_state(engine)
