"""DeepSpeed's `load_checkpoint`, which `Trainer` and Accelerate call too."""

from pathlib import Path
from typing import Any

import torch

from paraminit._compat import targets, zero
from paraminit.integrations.trainers.resuming import steps
from paraminit.integrations.trainers.resuming.steps import Job, Resume
from paraminit.integrations.trainers.wrappers import Stock, around, named
from paraminit.resuming import origins
from paraminit.resuming.origins import Origin
from paraminit.resuming.request import Part

_ACCELERATE_TAG = "pytorch_model"
# What `load_checkpoint` leaves out of the client's state.
_OF_THE_ENGINE = {"module", "optimizer", "lr_scheduler", "data_sampler", "random_ltd"}
_OF_THE_ENGINE |= {"skipped_steps", "global_steps", "dp_world_size", "mp_world_size"}


def parts_asked_for(keywords: dict[str, Any]) -> Part:
    """By the keywords of `load_checkpoint`, which `Accelerator.load_state` takes too."""
    if keywords.get("load_module_only"):
        return Part.WEIGHTS
    parts = Part.ALL
    if not keywords.get("load_optimizer_states", True):
        parts &= ~Part.OPTIMIZER
    if not keywords.get("load_lr_scheduler_states", True):
        parts &= ~Part.SCHEDULER
    return parts


def is_foreign(resume: Resume, folder: Path, engine: Any, parts: Part = Part.ALL) -> bool:
    """False also where only DeepSpeed can resume, or can say what is wrong."""
    if not resume.origins_of(folder):
        return False
    if engine.load_universal_checkpoint() or zero.has_own_model_parallelism(engine):
        return False
    if engine.basic_optimizer is None and parts != Part.WEIGHTS:
        return False
    if (save := origins.zero_save_in(folder)) is None:
        return True
    masters, state = parts != Part.WEIGHTS, Part.OPTIMIZER in parts
    return not origins.deepspeed_can_load(save, engine, masters=masters, state=state)


@around(targets.DEEPSPEED_LOAD)
def _load_checkpoint(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Takes a checkpoint of any engine and number of ranks."""
    given = named(stock, *args, **kwargs).arguments
    engine, parts = given["self"], parts_asked_for(given)
    resume = steps.current()
    if resume is None or resume.job().model is not engine:
        resume = Resume(lambda: Job(engine, engine.optimizer))
    folder = _folder(Path(given["load_dir"]), given["tag"], resume)
    if given["custom_load_fn"] is not None or not is_foreign(resume, folder, engine, parts):
        return stock(*args, **kwargs)
    if engine.lr_scheduler is None and resume.owner is not None:
        parts &= ~Part.SCHEDULER  # a trainer has a step of its own for its scheduler
    if not given["load_module_strict"]:
        resume.strict = False
    elif Part.OPTIMIZER not in parts:  # so no check of the trained parameters comes with that
        resume.strict = True
    save = origins.zero_save_in(folder) if Origin.DEEPSPEED in resume.origins_of(folder) else None
    resume.take_foreign(folder, parts)
    if save is None:
        return str(folder), {}
    # The client's state may hold any object, so it is unpickled as the stock code does it.
    path = min(save.glob("*_model_states.pt"))
    saved = torch.load(path, "cpu", mmap=True, weights_only=False)
    return str(path), {key: value for key, value in saved.items() if key not in _OF_THE_ENGINE}


def _folder(load_dir: Path, tag: Any, resume: Resume) -> Path:
    """Accelerate always names its own tag, which no other engine or trainer writes."""
    if resume.owner is not None and tag == _ACCELERATE_TAG:
        resume.folder = load_dir
        return load_dir / tag if (load_dir / tag).is_dir() else load_dir
    return load_dir if tag is None else load_dir / str(tag)
