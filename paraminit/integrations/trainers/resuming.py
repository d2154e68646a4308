"""Under `enable()`, a trainer resumes from a checkpoint of another engine or number of ranks.

A checkpoint in the engine's own format and layout is left to the stock code. For any other, the
stock code is kept from the model, the optimizer, the scheduler and the loss scale, and those are
restored as `paraminit.load(optimizer=)` does it. The rest stays the stock code's.
"""

import re
import warnings
from pathlib import Path
from typing import Any

import torch

from paraminit._compat import accelerator_state, targets
from paraminit._compat.frames import script_depth
from paraminit.errors import WeightsError
from paraminit.integrations.trainers import handover
from paraminit.integrations.trainers.wrappers import Stock, around, named
from paraminit.ranks import launcher
from paraminit.resuming import origins
from paraminit.resuming.engine_state import OfTrainer
from paraminit.resuming.origins import Origin
from paraminit.resuming.restore import restore
from paraminit.weights.files import File
from paraminit.weights.inert import load_inert

_FSDP_FORMATS = {"FULL_STATE_DICT": Origin.FSDP_FULL, "SHARDED_STATE_DICT": Origin.FSDP_SHARDED}
# With any of these changed, `load_checkpoint` is asked for less than a resume.
_WHOLE_RESUME = {
    "load_optimizer_states": True,
    "load_lr_scheduler_states": True,
    "load_module_only": False,
    "custom_load_fn": None,
}
# What `load_checkpoint` leaves out of the client's state.
_OF_THE_ENGINE = {"module", "optimizer", "lr_scheduler", "data_sampler", "random_ltd"}
_OF_THE_ENGINE |= {"skipped_steps", "global_steps", "dp_world_size", "mp_world_size"}


@around(targets.TRAINER_LOAD)
def _load_weights(stock: Stock, *args: Any, **kwargs: Any) -> None:
    """Leaves another engine's checkpoint until the optimizer is there too."""
    given = named(stock, *args, **kwargs).arguments
    trainer, folder = given["self"], Path(given["resume_from_checkpoint"])
    # `train` calls this early, and without a model, if it shards nothing. Scripts call it too.
    is_early = (
        trainer.is_in_train and given.get("model") is None and not trainer.is_deepspeed_enabled
    )
    if not (is_early and _is_foreign(folder, trainer.accelerator, None)):
        stock(*args, **kwargs)


def prepare_trainer(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Runs `Trainer._prepare_for_training`, which makes the engine and then loads into it."""
    call = named(stock, *args, **kwargs)
    trainer, given = call.arguments["self"], call.arguments["resume_from_checkpoint"]
    if given is None:
        return stock(*args, **kwargs)
    folder = Path(given)
    if trainer.is_deepspeed_enabled and Origin.DEEPSPEED in origins.origins_of(folder):
        result = stock(*args, **kwargs)  # only the engine can tell, in its `load_checkpoint`
    elif not _is_foreign(folder, trainer.accelerator, None):
        result = stock(*args, **kwargs)
    else:
        call.arguments["resume_from_checkpoint"] = None
        result = stock(*call.args, **call.kwargs)
        model, scaler = trainer.model_wrapped, trainer.accelerator.scaler
        _resume(model, trainer.optimizer, folder, trainer.lr_scheduler, scaler)
    _tell_of_another_batch_size(trainer.args, folder)
    return result


@around(targets.LOAD_STATE)
def _load_state(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Takes a checkpoint of any engine and number of ranks."""
    given = named(stock, *args, **kwargs).arguments
    accelerator = given["self"]
    models, optimizers, schedulers = accelerator_state.prepared(accelerator)
    folder = _folder_to_load(accelerator, given["input_dir"])
    # Files are paired with several models and optimizers by position, which engines do not share.
    if folder is None or len(models) != 1 or len(optimizers) != 1 or len(schedulers) > 1:
        return stock(*args, **kwargs)
    if not _is_foreign(folder, accelerator, models[0]):
        return stock(*args, **kwargs)
    _resume(models[0], optimizers[0], folder, next(iter(schedulers), None), accelerator.scaler)
    with accelerator_state.without_prepared(accelerator):
        return stock(*args, **kwargs)


@around(targets.DEEPSPEED_LOAD)
def _load_checkpoint(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Takes a checkpoint of any engine and number of ranks."""
    given = named(stock, *args, **kwargs).arguments
    engine, folder = given["self"], Path(given["load_dir"])
    folder = folder if given["tag"] is None else folder / str(given["tag"])
    is_whole_resume = all(given.get(key, usual) == usual for key, usual in _WHOLE_RESUME.items())
    if not (is_whole_resume and origins.is_foreign_to_deepspeed(folder, engine)):
        return stock(*args, **kwargs)
    trainer = OfTrainer() if engine.lr_scheduler is None else _of_trainer(folder, None, None)
    path, client_state = folder, {}
    if Origin.DEEPSPEED in origins.origins_of(folder):
        folder = origins.zero_save_in(folder)
        path = min(folder.glob("*_model_states.pt"))
        # The client's state may hold any object, so it is unpickled as the stock code does it.
        saved = torch.load(path, "cpu", mmap=True, weights_only=False)
        client_state = {key: value for key, value in saved.items() if key not in _OF_THE_ENGINE}
    strict = None if given["load_module_strict"] else False
    _log(restore(engine, folder, engine.optimizer, strict, trainer).notes[0])
    return str(path), client_state


def _is_foreign(folder: Path, accelerator: Any, model: Any) -> bool:
    """Without the `model`, an engine's own checkpoint does not count, whatever its layout."""
    if accelerator.distributed_type == "DEEPSPEED":
        if model is None:
            return origins.is_foreign_to_torch(folder, Origin.DEEPSPEED)
        return origins.is_foreign_to_deepspeed(folder, model)
    if accelerator.distributed_type == "FSDP":
        kind = accelerator.state.fsdp_plugin.state_dict_type.name
        return origins.is_foreign_to_torch(folder, _FSDP_FORMATS.get(kind))
    is_plain = accelerator.distributed_type not in ("MEGATRON_LM", "XLA")
    return is_plain and origins.is_foreign_to_torch(folder, Origin.PLAIN)


def _resume(model: Any, optimizer: Any, folder: Path, scheduler: Any, scaler: Any) -> None:
    _log(restore(model, folder, optimizer, None, _of_trainer(folder, scheduler, scaler)).notes[0])


def _of_trainer(folder: Path, scheduler: Any, scaler: Any) -> OfTrainer:
    def read(*names: str) -> Any:
        paths = (folder / name for name in names if (folder / name).is_file())
        return next((torch.load(path, "cpu", weights_only=True) for path in paths), None)

    scaler = scaler if scaler is not None and scaler.is_enabled() else None
    return OfTrainer(scheduler, scaler, read("scheduler.pt", "scheduler.bin"), read("scaler.pt"))


def _log(line: str) -> None:
    handover.log(line, launcher.rank())


def _folder_to_load(accelerator: Any, given: Any) -> Path | None:
    if given is not None:
        return Path(given).expanduser()
    if not accelerator.project_configuration.automatic_checkpoint_naming:
        return None
    saves = Path(accelerator.project_dir, "checkpoints").glob("*")
    numbered = [(int(at[0]), path) for path in saves if (at := re.search(r"\d+", path.name))]
    return max(numbered)[1] if numbered else None


def _tell_of_another_batch_size(arguments: Any, folder: Path) -> None:
    """`Trainer` finds its place in the data by counting batches of the present size."""
    ranks = len(list(folder.glob("rng_state*.pth")))
    if launcher.rank() != 0 or arguments.ignore_data_skip or not ranks:
        return
    try:
        saved = load_inert(File(folder / "training_args.bin")).attributes()
        before = ranks * saved["per_device_train_batch_size"] * saved["gradient_accumulation_steps"]
    except (WeightsError, OSError, KeyError):
        return
    each = arguments.per_device_train_batch_size * arguments.gradient_accumulation_steps
    if before != (now := arguments.world_size * each):
        warnings.warn(
            f"{folder.name} was saved with a global batch of {before}, and this run has {now}. It "
            f"goes on as if every step so far had taken {now} samples, so some of the data is "
            f"{'skipped' if now > before else 'seen again'}. To keep the order, set "
            "per_device_train_batch_size and gradient_accumulation_steps to give the same total.",
            stacklevel=script_depth(),
        )
