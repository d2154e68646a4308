"""Warnings, on rank 0, about surprising things that `Trainer` does silently when it resumes."""

import json
import math
import warnings
from pathlib import Path
from typing import Any

from paraminit._compat.frames import script_depth
from paraminit.errors import WeightsError
from paraminit.ranks import launcher
from paraminit.weights.files import File
from paraminit.weights.safe_unpickle import load_inert

SCHEDULER = "scheduler.pt"


def tell_of_a_new_optimizer(trainer: Any, folder: Path) -> None:
    """Warn if `Trainer` starts a new optimizer in place of the saved one.

    `Trainer` loads the optimizer only if the optimizer's and the scheduler's files are both there.
    """
    if launcher.rank() != 0 or trainer.is_deepspeed_enabled:
        return
    if not any(folder.glob("*optimizer*")):
        lacking = "optimizer's state"
    elif not (folder / SCHEDULER).is_file():
        lacking = SCHEDULER
    else:
        return
    warnings.warn(
        f"{folder.name} has no {lacking}, so Trainer starts a new optimizer and a new schedule.",
        stacklevel=script_depth(),
    )


def tell_of_another_batch_size(arguments: Any, folder: Path, loader: Any) -> None:
    """Warn if the checkpoint was saved with another global batch size than this run has.

    `Trainer` finds its place in the data by counting batches of the present size.
    """
    ranks = len(list(folder.glob("rng_state*.pth")))
    if launcher.rank() != 0 or arguments.ignore_data_skip or not ranks:
        return
    accumulated = arguments.gradient_accumulation_steps
    now = arguments.world_size * arguments.per_device_train_batch_size * accumulated
    try:
        if (folder / "training_args.bin").is_file():
            saved = load_inert(File(folder / "training_args.bin")).attributes()
            per_rank = saved["per_device_train_batch_size"] * saved["gradient_accumulation_steps"]
            before = ranks * per_rank
        else:
            before = _batch_by_epochs(folder, ranks, now, math.ceil(len(loader) / accumulated))
    except (WeightsError, OSError, KeyError, TypeError, ZeroDivisionError):
        return
    if before != now:
        warnings.warn(
            f"{folder.name} was saved with a global batch of {before}, and this run has {now}. It "
            f"goes on as if every step so far had taken {now} samples, so some of the data is "
            f"{'skipped' if now > before else 'seen again'}. To keep the order, set "
            "per_device_train_batch_size and gradient_accumulation_steps to give the same total.",
            stacklevel=script_depth(),
        )


def _batch_by_epochs(folder: Path, ranks: int, batch: int, steps_per_epoch: int) -> int:
    """Estimate the saved run's global batch size from its number of steps per epoch.

    A sharded checkpoint lacks the training arguments. `batch` and `steps_per_epoch` are this run's.
    """
    state = json.loads((folder / "trainer_state.json").read_text(encoding="utf-8"))
    saved_steps_per_epoch = round(state["global_step"] / state["epoch"])
    if saved_steps_per_epoch == steps_per_epoch:
        return batch
    micro_batch = ranks * state["train_batch_size"]
    return micro_batch * max(
        1, round(batch * steps_per_epoch / saved_steps_per_epoch / micro_batch)
    )
