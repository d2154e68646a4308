"""The wrappers for Accelerate's two FSDP loaders, which `Trainer` calls too.

For FSDP's own formats, reading by region is only a shortcut, which is taken where its result equals
the stock result. Otherwise the attempt changes nothing, and the stock loader runs. The exception is
an optimizer whose parameters are in other groups than they were saved in. Its state is restored by
parameter name.
"""

import logging
from pathlib import Path
from typing import Any

from paraminit._compat import targets
from paraminit.integrations.trainers.resuming import damage, steps
from paraminit.integrations.trainers.resuming.steps import Resume, ResumeJob
from paraminit.integrations.trainers.wrappers import Stock, around, named
from paraminit.managed.laziness import is_lazy
from paraminit.ranks import launcher
from paraminit.resuming.as_stock import RegroupedError
from paraminit.resuming.producers import ACCELERATE_OPTIMIZER, FULL_MODEL, SavedBy
from paraminit.resuming.request import StatePart
from paraminit.resuming.saved import OtherJobError
from paraminit.resuming.weight_files import adapter_names

logger = logging.getLogger("paraminit.trainers")


@around(*targets.LOAD_FSDP_MODEL)
def _load_model(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Reads only this rank's part, from a checkpoint of any engine."""
    arguments = named(stock, *args, **kwargs).arguments
    accelerator, model, folder = (
        arguments["accelerator"],
        arguments["model"],
        Path(arguments["input_dir"]),
    )
    if arguments["model_index"] or is_lazy(model):
        return stock(*args, **kwargs)
    resume = _resume_of(ResumeJob(model))
    if StatePart.WEIGHTS in resume.done or _take_if_foreign(
        resume, folder, accelerator, StatePart.WEIGHTS
    ):
        return None
    # The stock loader requires all keys to match, unless it is asked for an adapter alone.
    resume.strict = None if arguments["adapter_only"] and adapter_names(model) else True
    choices = [StatePart.WEIGHTS | (resume.certain & StatePart.OPTIMIZER), StatePart.WEIGHTS]
    for parts in dict.fromkeys(choices):
        if _take_as_stock(resume, folder, accelerator, parts):
            return None
    _check_whole_file(folder / FULL_MODEL, accelerator)
    return stock(*args, **kwargs)


@around(*targets.LOAD_FSDP_OPTIMIZER)
def _load_optimizer(stock: Stock, *args: Any, **kwargs: Any) -> None:
    """Reads only this rank's part, and never leaves the optimizer empty."""
    arguments = named(stock, *args, **kwargs).arguments
    accelerator, folder = arguments["accelerator"], Path(arguments["input_dir"])
    job, index = ResumeJob(arguments["model"], arguments["optimizer"]), arguments["optimizer_index"]
    resume = _resume_of(job)
    if index == 0 and (
        StatePart.OPTIMIZER in resume.done
        or _take_if_foreign(resume, folder, accelerator, StatePart.OPTIMIZER)
        or _take_as_stock(resume, folder, accelerator, StatePart.OPTIMIZER)
    ):
        return
    if index == 0 and resume.is_regrouped:
        resume.take(folder, StatePart.OPTIMIZER, steps.fsdp_format(accelerator))
        return
    if index == 0:
        _check_whole_file(folder / ACCELERATE_OPTIMIZER, accelerator)
    stock(*args, **kwargs)
    # The stock loader asks a distributed checkpoint only for the state that the optimizer has
    # already, which is none. That happens under FSDP1, and in older releases under FSDP2 too.
    sharded = folder / f"optimizer_{index}"
    if steps.fsdp_format(accelerator) is SavedBy.FSDP_SHARDED and sharded.is_dir():
        if not steps.on_any_rank(any(job.optimizer.state.values())):
            resume.take(sharded, StatePart.OPTIMIZER, None)


def _check_whole_file(file: Path, accelerator: Any) -> None:
    """Raise on all ranks if the `file` of a full state dict is missing or truncated.

    All ranks must call it. The stock loader may read the file on rank 0 alone, while the other
    ranks wait.
    """
    if steps.fsdp_format(accelerator) is SavedBy.FSDP_FULL:
        is_missing = launcher.rank() == 0 and not file.is_file()
        cause = f"it has no {file.name}, {damage.NO_STATE}" if is_missing else None
        damage.check_together(file.parent, [file], cause)


def _resume_of(job: ResumeJob) -> Resume:
    """Return the running resume if it restores the same objects as `job`, or else a new one."""
    resume = steps.current()
    if resume is not None and resume.job().model is job.model:
        if job.optimizer in (None, resume.job().optimizer):
            return resume
    return Resume(lambda: job)


def _take_if_foreign(resume: Resume, folder: Path, accelerator: Any, part: StatePart) -> bool:
    """Restore `part` and return True if the checkpoint is foreign. All ranks must call it."""
    is_foreign = steps.is_foreign_to_fsdp(resume.origins_of(folder), accelerator)
    if is_foreign := steps.on_any_rank(is_foreign):
        resume.take_foreign(folder, part)
    return is_foreign


def _take_as_stock(resume: Resume, folder: Path, accelerator: Any, parts: StatePart) -> bool:
    """Try to restore `parts` by region from FSDP's own format. All ranks must call it.

    Return False, with nothing restored, if the result might differ from the stock loader's.
    """
    own_format = steps.fsdp_format(accelerator)
    if steps.on_any_rank(own_format not in resume.origins_of(folder)):
        return False
    try:
        resume.take(folder, parts, own_format, as_stock=True)
    # `take` raises on all ranks or on none
    except Exception as error:
        if steps.on_any_rank(isinstance(error, OtherJobError)):
            raise
        resume.is_regrouped |= steps.on_any_rank(isinstance(error, RegroupedError))
        logger.debug("%s is left to Accelerate. %s", folder, error)
        return False
    return True
