"""The wrappers for the steps in which `Trainer` resumes.

Without FSDP or DeepSpeed, `train` loads the weights before there is an optimizer. Everything else
happens at the end of `_prepare_for_training`: first the weights under those engines, then the
optimizer with the scheduler, and last the loss scale.
"""

import copy
from pathlib import Path
from typing import Any

from paraminit._compat import targets
from paraminit.integrations.trainers import handover
from paraminit.integrations.trainers.resuming import converted, damage, deepspeed, notices, steps
from paraminit.integrations.trainers.resuming.steps import Resume, ResumeJob
from paraminit.integrations.trainers.wrappers import Stock, around, named
from paraminit.resuming import producers
from paraminit.resuming.request import StatePart
from paraminit.weights import folders
from paraminit.weights.checkpoint import load_error


@around(targets.TRAINER_TRAIN)
def _train(stock: Stock, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Tells the steps of a resume from a script's own calls of them."""
    # A step that finds no running resume was called by the script or by a callback.
    with steps.running(_new_resume(trainer)):
        return stock(trainer, *args, **kwargs)


def prepare_trainer(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Run `Trainer._prepare_for_training`, which makes the engine and then loads into it.

    All ranks must call it.
    """
    arguments = named(stock, *args, **kwargs).arguments
    trainer, checkpoint = arguments["self"], arguments["resume_from_checkpoint"]
    # There is no current resume when `Trainer` tries again after running out of memory.
    resume = steps.current() or _new_resume(trainer)
    steps.end()
    if checkpoint is not None:
        generators = Path(checkpoint, f"rng_state_{trainer.args.process_index}.pth")
        damage.check_together(Path(checkpoint), [generators])
    with steps.running(resume):
        result = stock(*args, **kwargs)
    if checkpoint is not None:
        notices.tell_of_another_batch_size(
            trainer.args, Path(checkpoint), arguments["train_dataloader"]
        )
    return result


@around(targets.TRAINER_LOAD)
def _load_weights(stock: Stock, *args: Any, **kwargs: Any) -> None:
    """Takes the weights of any engine's checkpoint."""
    arguments = named(stock, *args, **kwargs).arguments
    trainer, folder = arguments["self"], Path(arguments["resume_from_checkpoint"])
    resume = _resume_of(trainer, arguments["model"])
    resume.has_weights = True

    def load_as_trainer() -> None:
        model = trainer.model if arguments["model"] is None else arguments["model"]
        if not (steps.is_plain(trainer.accelerator) and converted.load_if_converted(model, folder)):
            with damage.naming_files(folder):
                stock(*args, **kwargs)

    if not _is_foreign(resume, folder):
        lacks_scheduler = not (folder / notices.SCHEDULER).is_file()
        if trainer.is_fsdp_enabled and resume.certain and steps.on_any_rank(lacks_scheduler):
            resume.certain = StatePart.NONE  # `Trainer` will not ask for the optimizer either
        load_as_trainer()
    elif trainer.is_fsdp_enabled:
        _take_weights(resume, folder)
    elif StatePart.OPTIMIZER in resume.certain:
        return  # the weights wait for the optimizer's step, which may still refuse the checkpoint
    elif _has_plain_weights(folder) and not _has_files_of_fsdp(folder):
        load_as_trainer()
    else:
        _take_weights(resume, folder)


@around(targets.TRAINER_LOAD_DEEPSPEED)
def _load_engine(stock: Stock, *args: Any, **kwargs: Any) -> None:
    """Passes on a folder without DeepSpeed's files, which the stock code would refuse."""
    arguments = named(stock, *args, **kwargs).arguments
    engine, folder = arguments["deepspeed_engine"], Path(arguments["checkpoint_path"])
    if deepspeed.is_foreign(steps.current() or Resume(lambda: ResumeJob(engine)), folder, engine):
        engine.load_checkpoint(folder, load_module_strict=arguments["load_module_strict"])
    elif folder.is_dir() and not any(folder.glob("global_step*")) and _has_plain_weights(folder):
        raise load_error(folder, f"it has no save of DeepSpeed, {damage.NO_STATE}")
    else:
        stock(*args, **kwargs)


@around(targets.TRAINER_LOAD_OPTIMIZER)
def _load_optimizer(stock: Stock, trainer: Any, checkpoint: Any) -> None:
    """Takes the optimizer's and the scheduler's state from any engine's checkpoint."""
    resume = _resume_of(trainer)
    if checkpoint is None:
        stock(trainer, checkpoint)
    elif not _is_foreign(resume, folder := Path(checkpoint)):
        may_be_regrouped = trainer.is_fsdp_enabled and (folder / notices.SCHEDULER).is_file()
        fresh_state = copy.deepcopy(trainer.lr_scheduler.state_dict()) if may_be_regrouped else None
        with damage.naming_files(folder):
            stock(trainer, checkpoint)
        # The stock code has matched the scheduler's lists to the groups by position. Redo that.
        if resume.is_regrouped and fresh_state is not None:
            trainer.lr_scheduler.load_state_dict(fresh_state)
            resume.take(folder, StatePart.SCHEDULER, steps.fsdp_format(trainer.accelerator))
        notices.tell_of_a_new_optimizer(trainer, folder)
    # DeepSpeed's optimizer was restored with the weights
    elif trainer.is_deepspeed_enabled:
        resume.take_foreign(folder, StatePart.SCHEDULER)
    else:
        resume.take_foreign(folder, StatePart.OPTIMIZER | StatePart.SCHEDULER)


@around(targets.TRAINER_LOAD_SCALER)
def _load_scaler(stock: Stock, trainer: Any, checkpoint: Any) -> None:
    """Takes the loss scale of a `GradScaler` or of DeepSpeed."""
    resume = _resume_of(trainer)
    if checkpoint is None or not _is_foreign(resume, Path(checkpoint)):
        stock(trainer, checkpoint)
    else:
        resume.take_foreign(Path(checkpoint), StatePart.LOSS_SCALE)


@around(targets.TRAINER_LOAD_BEST)
def _load_best_model(stock: Stock, trainer: Any, *args: Any, **kwargs: Any) -> None:
    """Takes the weights of a best checkpoint that an earlier job saved under another engine."""
    resume, folder = _resume_of(trainer), Path(trainer.state.best_model_checkpoint)
    is_left_to_stock = steps.is_plain(trainer.accelerator) and _has_plain_weights(folder)
    if not is_left_to_stock and _is_foreign(resume, folder):
        _take_weights(resume, folder)
    elif not (is_left_to_stock and converted.load_if_converted(trainer.model, folder)):
        stock(trainer, *args, **kwargs)


def _new_resume(trainer: Any) -> Resume:
    """Return a new resume. Its parts are certain only if no subclass overrides the steps."""

    def is_stock(name: str) -> bool:
        return getattr(getattr(trainer, name), "__module__", None) == targets.TRAINER_LOAD.module

    certain = StatePart.NONE
    if all(map(is_stock, targets.TRAINER_RESUME_METHODS)):
        certain = StatePart.ALL if is_stock("_load_scaler") else ~StatePart.LOSS_SCALE
    return Resume(lambda: _job_of(trainer), trainer, certain)


def _resume_of(trainer: Any, model: Any = None) -> Resume:
    """Return the running resume if this step belongs to it, or else a new resume.

    A script or a callback may call a step itself. Such a call restores only that step's part.
    """
    resume = steps.current()
    if resume is not None and resume.owner is trainer and model in (None, trainer.model_wrapped):
        return resume
    return Resume(lambda: _job_of(trainer, model), trainer)


def _job_of(trainer: Any, model: Any = None) -> ResumeJob:
    model = trainer.model_wrapped if model is None else model
    return ResumeJob(model, trainer.optimizer, trainer.lr_scheduler, trainer.accelerator.scaler)


def _take_weights(resume: Resume, folder: Path) -> None:
    handover.fill_whole(resume.job().model, "a checkpoint is loaded into it")
    resume.take_foreign(folder, StatePart.WEIGHTS)


def _is_foreign(resume: Resume, folder: Path) -> bool:
    """Return whether the checkpoint in `folder` is foreign to the trainer's engine.

    All ranks must call it if `resume` has certain parts, and under DeepSpeed's model parallelism.
    """
    trainer, saved_by = resume.owner, resume.origins_of(folder)
    if trainer.is_deepspeed_enabled:
        engine = trainer.deepspeed
        return engine is not None and deepspeed.is_foreign(resume, folder, engine)
    if trainer.is_fsdp_enabled:
        is_foreign = steps.is_foreign_to_fsdp(saved_by, trainer.accelerator)
    elif steps.is_plain(trainer.accelerator):
        is_own = (folder / producers.TRAINER_OPTIMIZER).is_file() and not _has_files_of_fsdp(folder)
        is_foreign = bool(saved_by) and not is_own
    else:
        return False
    # Only the stock methods are certain to be called on all ranks.
    return steps.on_any_rank(is_foreign) if resume.certain else is_foreign


def _has_plain_weights(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (*folders.MODEL_NAMES, *folders.ADAPTER_NAMES))


def _has_files_of_fsdp(folder: Path) -> bool:
    """Return whether `folder` has FSDP's model files, which `Trainer` refuses without FSDP."""
    return any((folder / name).exists() for name in (producers.FULL_MODEL, producers.SHARDED_MODEL))
