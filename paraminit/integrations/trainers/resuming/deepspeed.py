"""DeepSpeed's `load_checkpoint`, which `Trainer` and Accelerate call too."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from paraminit._compat import targets, zero
from paraminit.integrations.trainers.resuming import damage, steps
from paraminit.integrations.trainers.resuming.steps import Job, Resume
from paraminit.integrations.trainers.wrappers import Stock, around, named
from paraminit.ranks import launcher
from paraminit.resuming import origins
from paraminit.resuming.origins import Origin
from paraminit.resuming.request import Part
from paraminit.weights.zero import LATEST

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
    if _is_only_for_deepspeed(engine) or not resume.origins_of(folder):
        return False
    if engine.basic_optimizer is None and parts != Part.WEIGHTS:
        return False
    if (save := origins.zero_save_in(folder)) is None:
        return True
    masters, state = parts != Part.WEIGHTS, Part.OPTIMIZER in parts
    scheduler = (engine.lr_scheduler or resume.job().scheduler) if Part.SCHEDULER in parts else None
    return not origins.deepspeed_can_load(
        save, engine, masters=masters, state=state, scheduler=scheduler
    )


def _is_only_for_deepspeed(engine: Any) -> bool:
    return engine.load_universal_checkpoint() or zero.has_own_model_parallelism(engine)


@around(targets.DEEPSPEED_LOAD)
def _load_checkpoint(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Takes a checkpoint of any engine and number of ranks."""
    given = (call := named(stock, *args, **kwargs)).arguments
    engine, parts = given["self"], parts_asked_for(given)
    resume = steps.current()
    if resume is None or resume.job().model is not engine:
        resume = Resume(lambda: Job(engine, engine.optimizer))
    folder = _folder(Path(given["load_dir"]), given["tag"], resume)
    if resume.owner is None and given["tag"] is None and origins.lacks_latest(folder):
        return stock(*args, **kwargs)  # it loads nothing, and a kill may have cut that save short
    if given["custom_load_fn"] is not None or not is_foreign(resume, folder, engine, parts):
        if _is_only_for_deepspeed(engine):
            return stock(*args, **kwargs)
        save = origins.zero_save_in(folder)
        # A script may load the weights alone on one rank, which must not wait for the others.
        if resume.owner is not None or (Part.OPTIMIZER in parts and engine.zero_optimization()):
            _check_own_files(save or folder, engine, parts)
        if given["tag"] is None and save is not None and not (folder / LATEST).is_file():
            given.update(load_dir=str(save.parent), tag=save.name)  # or it would load nothing
        return stock(*call.args, **call.kwargs)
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


def _check_own_files(save: Path, engine: Any, parts: Part) -> None:
    """Each rank reads its own files. The check is a collective, so the engine needs all ranks."""
    if engine.seq_dp_world_size != dist.get_world_size():
        return
    rank, cause = launcher.rank(), None
    files = [*save.glob("mp_rank_00_model_states.pt")]
    files += save.glob(f"*zero_pp_rank_{rank}_*model_states.pt")
    has_state = Part.OPTIMIZER in parts and engine.basic_optimizer is not None
    if has_state and engine.zero_optimization():
        files += (own := [*save.glob(f"*zero_pp_rank_{rank}_*optim_states.pt")])
        if not own and any(save.glob("*_states.pt")):
            cause = f"it has no file *_optim_states.pt of rank {rank}, {damage.NO_STATE}"
    damage.check_together(save, files, cause)


def _folder(load_dir: Path, tag: Any, resume: Resume) -> Path:
    """Accelerate always names its own tag, which no other engine or trainer writes."""
    if resume.owner is not None and tag == _ACCELERATE_TAG:
        resume.folder = load_dir
        return load_dir / tag if (load_dir / tag).is_dir() else load_dir
    return load_dir if tag is None else load_dir / str(tag)
