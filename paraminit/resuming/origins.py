"""Whether a checkpoint is in the format and layout that an engine's own code can resume from."""

import enum
from pathlib import Path
from typing import Any

from paraminit._compat import zero, zero_optimizers
from paraminit.errors import WeightsError
from paraminit.resuming import own_format
from paraminit.weights import zero as zero_files


class Origin(enum.Enum):
    PARAMINIT = enum.auto()
    DEEPSPEED = enum.auto()
    FSDP_FULL = enum.auto()
    FSDP_SHARDED = enum.auto()
    PLAIN = enum.auto()


def origins_of(folder: Path) -> set[Origin]:
    """What has saved an optimizer's state there, by the names of the files."""
    has_file = any((folder / name).is_file() for name in ("optimizer.pt", "optimizer.bin"))
    is_of_fsdp = (folder / "pytorch_model_fsdp.bin").is_file()
    signs = {
        Origin.PARAMINIT: (folder / own_format.MANIFEST).is_file(),
        Origin.DEEPSPEED: (folder / zero_files.LATEST).is_file()
        or zero_files.is_zero_folder(folder),
        Origin.FSDP_FULL: has_file and is_of_fsdp,
        Origin.FSDP_SHARDED: (folder / "optimizer_0").is_dir(),
        Origin.PLAIN: has_file and not is_of_fsdp,
    }
    return {origin for origin, is_there in signs.items() if is_there}


def is_foreign_to_torch(folder: Path, own: Origin | None) -> bool:
    """Torch's engines read their own format on any number of ranks. None is a format by rank."""
    return own is not None and bool(origins := origins_of(folder)) and own not in origins


def is_foreign_to_deepspeed(folder: Path, engine: Any) -> bool:
    """False also where only DeepSpeed can resume, or can say what is wrong."""
    if not (origins := origins_of(folder)) or engine.basic_optimizer is None:
        return False
    if engine.load_universal_checkpoint() or zero.has_own_model_parallelism(engine):
        return False
    if Origin.DEEPSPEED not in origins:
        return True
    try:
        with zero_files.expecting_zero(folder):
            save = zero_files.ZeroSave(zero_save_in(folder))
            own, ranks = save.model.get("optimizer"), save.model["dp_world_size"]
    except WeightsError:
        return False
    if not engine.zero_optimization():  # each rank has everything, with or without master weights
        is_wrapped = zero_optimizers.is_wrapped(engine)
        return save.has_optimizer_files or bool(own and ("param_groups" in own) == is_wrapped)
    if not save.has_optimizer_files:
        return bool(own)
    is_stage_3 = engine.zero_optimization_partition_weights()
    return save.is_stage_3 != is_stage_3 or ranks != engine.seq_dp_world_size


def zero_save_in(folder: Path) -> Path:
    return folder if zero_files.is_zero_folder(folder) else zero_files.latest_save(folder)
