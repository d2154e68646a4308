"""The wrapper for DeepSpeed's `load_checkpoint`, which `Trainer` and Accelerate call too."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from paraminit._compat import targets, zero, zero_splits
from paraminit.integrations.trainers.resuming import damage, steps
from paraminit.integrations.trainers.resuming.steps import Resume, ResumeJob
from paraminit.integrations.trainers.wrappers import Stock, around, named
from paraminit.ranks import launcher
from paraminit.resuming import producers, zero_loader
from paraminit.resuming.producers import SavedBy
from paraminit.resuming.request import StatePart
from paraminit.weights.zero import LATEST
from paraminit.weights.zero.folder import FileKind, Folder

_ACCELERATE_TAG = "pytorch_model"
# The keys that `load_checkpoint` leaves out of the client state that it returns.
_ENGINE_KEYS = {"module", "optimizer", "lr_scheduler", "data_sampler", "random_ltd"}
_ENGINE_KEYS |= {"skipped_steps", "global_steps", "dp_world_size", "mp_world_size"}


def parts_asked_for(keywords: dict[str, Any]) -> StatePart:
    """Return the parts that the keywords of `load_checkpoint` ask to restore.

    `Accelerator.load_state` takes the same keywords.
    """
    if keywords.get("load_module_only"):
        return StatePart.WEIGHTS
    parts = StatePart.ALL
    if not keywords.get("load_optimizer_states", True):
        parts &= ~StatePart.OPTIMIZER
    if not keywords.get("load_lr_scheduler_states", True):
        parts &= ~StatePart.SCHEDULER
    return parts


def is_foreign(resume: Resume, folder: Path, engine: Any, parts: StatePart = StatePart.ALL) -> bool:
    """Return whether paraminit, and not DeepSpeed, has to restore `parts` from `folder`.

    A universal checkpoint is left to DeepSpeed. So is a folder without an optimizer's state, and an
    engine without an optimizer unless `parts` is the weights alone. Under model parallelism all
    ranks must call it, again unless `parts` is the weights alone.
    """
    if engine.load_universal_checkpoint() or not resume.origins_of(folder):
        return False
    if engine.basic_optimizer is None and parts != StatePart.WEIGHTS:
        return False
    if (save := producers.zero_save_in(folder)) is None:
        return True
    masters, state = parts != StatePart.WEIGHTS, StatePart.OPTIMIZER in parts
    scheduler = (
        (engine.lr_scheduler or resume.job().scheduler) if StatePart.SCHEDULER in parts else None
    )
    cannot_load = not zero_loader.can_load(
        save, engine, masters=masters, state=state, scheduler=scheduler
    )
    # Each model-parallel rank has compared its own parameters, and all must go the same way.
    return steps.on_any_rank(cannot_load) if masters and engine.mp_world_size > 1 else cannot_load


@around(targets.DEEPSPEED_LOAD)
def _load_checkpoint(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Takes a checkpoint of any engine and number of ranks."""
    call = named(stock, *args, **kwargs)
    arguments = call.arguments
    engine, parts = arguments["self"], parts_asked_for(arguments)
    resume = steps.current()
    if resume is None or resume.job().model is not engine:
        resume = Resume(lambda: ResumeJob(engine, engine.optimizer))
    folder = _folder(Path(arguments["load_dir"]), arguments["tag"], resume)
    if resume.owner is None and arguments["tag"] is None and producers.lacks_latest(folder):
        # The script itself is calling, and without a `latest` file DeepSpeed loads nothing. That is
        # right, because a kill may have cut the save short.
        return stock(*args, **kwargs)
    if arguments["custom_load_fn"] is not None or not is_foreign(resume, folder, engine, parts):
        if engine.load_universal_checkpoint():
            return stock(*args, **kwargs)
        save = producers.zero_save_in(folder)
        # A script may load the weights alone on one rank, which must not wait for the others.
        if resume.owner is not None or (StatePart.OPTIMIZER in parts and _needs_all_ranks(engine)):
            _check_own_files(save or folder, engine, parts)
        if arguments["tag"] is None and save is not None and not (folder / LATEST).is_file():
            # DeepSpeed would load nothing without a tag or a `latest` file, so name the save.
            arguments.update(load_dir=str(save.parent), tag=save.name)
        return stock(*call.args, **call.kwargs)
    if engine.lr_scheduler is None and resume.owner is not None:
        parts &= ~StatePart.SCHEDULER  # a trainer has a step of its own for its scheduler
    if not arguments["load_module_strict"]:
        resume.strict = False
    # Without the optimizer's state, nothing else would check the trained parameters.
    elif StatePart.OPTIMIZER not in parts:
        resume.strict = True
    save = (
        producers.zero_save_in(folder) if SavedBy.DEEPSPEED in resume.origins_of(folder) else None
    )
    resume.take_foreign(folder, parts)
    if save is None:
        return str(folder), {}
    # The client's state may hold any object, so it is unpickled as the stock code does it.
    path = Folder(save).file(FileKind.MODEL, 0, 0).path
    saved = torch.load(path, "cpu", mmap=True, weights_only=False)
    return str(path), {key: value for key, value in saved.items() if key not in _ENGINE_KEYS}


def _needs_all_ranks(engine: Any) -> bool:
    """Return whether the stock code needs all ranks in order to load the optimizer's state."""
    return engine.zero_optimization() or zero.has_own_model_parallelism(engine)


def _check_own_files(save: Path, engine: Any, parts: StatePart) -> None:
    """Raise on all ranks if a file that any rank will read is missing or truncated.

    All ranks must call it. So the check is skipped for an engine that spans only some of the ranks.
    """
    if engine.seq_dp_world_size * engine.mp_world_size != dist.get_world_size():
        return
    rank, cause = engine.seq_data_parallel_group.rank(), None
    mp_rank = f"mp_rank_{zero_splits.model_rank(engine):02}"
    files = [*save.glob(f"{mp_rank}_model_states.pt")]
    files += save.glob(f"*zero_pp_rank_{rank}_*{mp_rank}_model_states.pt")
    has_state = StatePart.OPTIMIZER in parts and engine.basic_optimizer is not None
    is_save = any(save.glob("*_states.pt"))
    if zero.has_own_model_parallelism(engine) and is_save:
        if has_state and not files:  # the weights alone fit another number of stages too
            cause = f"it has no file *{mp_rank}_model_states.pt of rank {rank}, {damage.NO_STATE}"
        if launcher.rank() == 0:
            files += [*save.glob("layer_*_states.pt"), *save.glob("expp_rank_*_states.pt")]
            cause = cause or zero_loader.missing_file(save, has_state)
    if has_state and engine.zero_optimization():
        optimizer_files = [*save.glob(f"*zero_pp_rank_{rank}_*{mp_rank}_optim_states.pt")]
        files += optimizer_files
        if not optimizer_files and is_save:
            name = mp_rank if engine.mp_world_size > 1 else ""
            cause = f"it has no file *{name}_optim_states.pt of rank {rank}, {damage.NO_STATE}"
    damage.check_together(save, files, cause)


def _folder(load_dir: Path, tag: Any, resume: Resume) -> Path:
    """Return the folder to read for `load_dir` and `tag`.

    Accelerate always passes its own tag, which no other engine or trainer writes. So for that tag a
    missing subfolder means `load_dir` itself.
    """
    if resume.owner is not None and tag == _ACCELERATE_TAG:
        resume.folder = load_dir
        return load_dir / tag if (load_dir / tag).is_dir() else load_dir
    return load_dir if tag is None else load_dir / str(tag)
