"""Which engines have saved an optimizer in a folder, and whether DeepSpeed can resume from it."""

import enum
from pathlib import Path
from typing import Any

from paraminit._compat import schedulers, zero_optimizers
from paraminit.errors import WeightsError
from paraminit.resuming import own_format
from paraminit.weights import zero
from paraminit.weights.checkpoint import refuse
from paraminit.weights.files import File
from paraminit.weights.inert import load_inert

# The files of `Trainer` and Accelerate, for the first model and the first optimizer.
TRAINER_OPTIMIZER, ACCELERATE_OPTIMIZER = "optimizer.pt", "optimizer.bin"
FULL_MODEL, SHARDED_MODEL = "pytorch_model_fsdp.bin", "pytorch_model_fsdp_0"
SHARDED_OPTIMIZER = "optimizer_0"


class Origin(enum.Enum):
    PARAMINIT = enum.auto()
    DEEPSPEED = enum.auto()
    FSDP_FULL = enum.auto()
    FSDP_SHARDED = enum.auto()
    PLAIN = enum.auto()


def origins_of(folder: Path) -> set[Origin]:
    """There are several if one job has saved over another's checkpoint."""
    has_bin = (folder / ACCELERATE_OPTIMIZER).is_file()
    is_of_fsdp = has_bin and (folder / FULL_MODEL).is_file() and not _is_numbered(folder)
    signs = {
        Origin.PARAMINIT: (folder / own_format.MANIFEST).is_file(),
        Origin.DEEPSPEED: _has_zero_optimizer(folder),
        Origin.FSDP_FULL: is_of_fsdp,
        Origin.FSDP_SHARDED: (folder / SHARDED_OPTIMIZER).is_dir(),
        Origin.PLAIN: (folder / TRAINER_OPTIMIZER).is_file() or (has_bin and not is_of_fsdp),
    }
    found = {origin for origin, is_there in signs.items() if is_there}
    if len(found) > 1 and not (folder / zero.LATEST).is_file() and not zero.is_zero_folder(folder):
        found.discard(Origin.DEEPSPEED)  # nothing says that this subfolder belongs to the rest
    if not found and zero_save_in(folder) is None and (saves := _zero_saves(folder)):
        raise refuse(
            folder,
            f"it has DeepSpeed's {', '.join(save.name for save in saves)}, and no file "
            f"{zero.LATEST} that names one of them. Write the name of a save into that file.",
        )
    return found


def zero_save_in(folder: Path) -> Path | None:
    """The one that `latest` names, or without that file the only one. None if it is deleted."""
    if zero.is_zero_folder(folder):
        return folder
    if not (folder / zero.LATEST).is_file():
        saves = _zero_saves(folder)
        return saves[0] if len(saves) == 1 else None
    try:
        return zero.latest_save(folder)
    except WeightsError:
        return None


def lacks_latest(folder: Path) -> bool:
    """Whether it holds saves of DeepSpeed without the file that DeepSpeed writes after each."""
    return not (folder / zero.LATEST).is_file() and bool(_zero_saves(folder))


def _zero_saves(folder: Path) -> list[Path]:
    return sorted({path.parent for path in folder.glob("*/*mp_rank_*_states.pt")})


def deepspeed_can_load(
    save_folder: Path, engine: Any, *, masters: bool, state: bool, scheduler: Any
) -> bool:
    """Whether the engine reads this save, if asked for the `masters` and the optimizer's `state`.

    `scheduler` is the one that is to be restored, if any.
    True also where the files cannot be told, so that DeepSpeed says what is wrong with them.
    """
    try:
        with zero.expecting_zero(save_folder):
            save = zero.ZeroSave(save_folder)
            of_stage_0, ranks = save.model.get("optimizer"), save.model["dp_world_size"]
    except WeightsError:
        return True
    if scheduler is not None:
        was_configured = schedulers.is_of_deepspeed(save.model.get("lr_scheduler"))
        own = scheduler.state_dict()
        if was_configured and schedulers.is_of_stateless_lambdas(own):
            return False  # DeepSpeed would start this schedule anew
        if not was_configured and schedulers.is_of_deepspeed(own):
            return False
    if save.is_stage_3 != engine.zero_optimization_partition_weights():
        return False
    if engine.zero_optimization():
        is_same_cut = save.has_optimizer_files and ranks == engine.seq_dp_world_size
        if is_same_cut and masters and _is_reordered(save.model.get("param_shapes"), engine):
            return False
        return is_same_cut or not (masters or save.is_stage_3)
    if not state:
        return True
    # Each rank has everything. Only the wrapper of half precision has master weights.
    return bool(of_stage_0) and ("param_groups" in of_stage_0) != zero_optimizers.is_wrapped(engine)


def _is_reordered(saved_groups: Any, engine: Any) -> bool:
    """DeepSpeed loads its flat tensors by position, whichever parameters they were saved for."""
    if not isinstance(saved_groups, list) or engine.basic_optimizer is None:
        return False
    saved, own = [list(each) for each in saved_groups], zero_optimizers.names_by_group(engine)
    return saved != own and set().union(*saved) == set().union(*own)


def _is_numbered(folder: Path) -> bool:
    """A plain optimizer numbers its parameters, and FSDP names them."""
    try:
        groups = load_inert(File(folder / ACCELERATE_OPTIMIZER))["param_groups"]
        return any(isinstance(key, int) for group in groups for key in group["params"])
    except (WeightsError, LookupError, TypeError):
        return False


def _has_zero_optimizer(folder: Path) -> bool:
    """People delete a save's optimizer files, and keep its weights."""
    if (save := zero_save_in(folder)) is None or not zero.is_zero_folder(save):
        return False
    if any(save.glob("*_optim_states.pt")):
        return True
    try:
        with zero.expecting_zero(save):
            return bool(zero.ZeroSave(save).model.get("optimizer"))
    except WeightsError:
        return False
