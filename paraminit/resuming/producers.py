"""Find out which engines have saved an optimizer in a folder."""

import enum
from pathlib import Path

from paraminit.errors import WeightsError
from paraminit.resuming import own_format
from paraminit.weights import zero
from paraminit.weights.checkpoint import load_error
from paraminit.weights.files import File
from paraminit.weights.safe_unpickle import load_inert
from paraminit.weights.zero.folder import Folder

# The files of `Trainer` and Accelerate, for the first model and the first optimizer.
TRAINER_OPTIMIZER, ACCELERATE_OPTIMIZER = "optimizer.pt", "optimizer.bin"
FULL_MODEL, SHARDED_MODEL = "pytorch_model_fsdp.bin", "pytorch_model_fsdp_0"
SHARDED_OPTIMIZER = "optimizer_0"


class SavedBy(enum.Enum):
    """The code that wrote a checkpoint, which decides where its files are."""

    PARAMINIT = enum.auto()
    DEEPSPEED = enum.auto()
    FSDP_FULL = enum.auto()
    FSDP_SHARDED = enum.auto()
    PLAIN = enum.auto()


def origins_of(folder: Path) -> set[SavedBy]:
    """Return who saved an optimizer in `folder`: several, if one job saved over another's."""
    has_bin = (folder / ACCELERATE_OPTIMIZER).is_file()
    is_of_fsdp = has_bin and (folder / FULL_MODEL).is_file() and not _is_numbered(folder)
    signs = {
        SavedBy.PARAMINIT: (folder / own_format.MANIFEST).is_file(),
        SavedBy.DEEPSPEED: _has_zero_optimizer(folder),
        SavedBy.FSDP_FULL: is_of_fsdp,
        SavedBy.FSDP_SHARDED: (folder / SHARDED_OPTIMIZER).is_dir(),
        SavedBy.PLAIN: (folder / TRAINER_OPTIMIZER).is_file() or (has_bin and not is_of_fsdp),
    }
    origins = {origin for origin, is_there in signs.items() if is_there}
    if (
        len(origins) > 1
        and not (folder / zero.LATEST).is_file()
        and not zero.is_zero_folder(folder)
    ):
        origins.discard(SavedBy.DEEPSPEED)  # nothing says that this subfolder belongs to the rest
    if not origins and zero_save_in(folder) is None and (saves := _zero_saves(folder)):
        raise load_error(
            folder,
            f"it has DeepSpeed's {', '.join(save.name for save in saves)}, and no file "
            f"{zero.LATEST} that names one of them. Write the name of a save into that file.",
        )
    return origins


def zero_save_in(folder: Path) -> Path | None:
    """Return the folder of DeepSpeed's save in `folder`, or None if there is none.

    That is `folder` itself, or the save that the file `latest` names. Without that file, it is the
    only save. The result is also None if the named save has been deleted.
    """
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
    """Return whether `folder` has DeepSpeed saves, but not the `latest` file written after each."""
    return not (folder / zero.LATEST).is_file() and bool(_zero_saves(folder))


def _zero_saves(folder: Path) -> list[Path]:
    return sorted({path.parent for path in folder.glob("*/*mp_rank_*_states.pt")})


def _is_numbered(folder: Path) -> bool:
    """Return whether `optimizer.bin` numbers its parameters. FSDP would name them."""
    try:
        groups = load_inert(File(folder / ACCELERATE_OPTIMIZER))["param_groups"]
        return any(isinstance(key, int) for group in groups for key in group["params"])
    except (WeightsError, LookupError, TypeError):
        return False


def _has_zero_optimizer(folder: Path) -> bool:
    """Return whether DeepSpeed's save has an optimizer. Users often keep only the weights."""
    if (save := zero_save_in(folder)) is None or not zero.is_zero_folder(save):
        return False
    if any(save.glob("*_optim_states.pt")):
        return True
    try:
        with zero.expecting_zero(save):
            return bool(Folder(save).first.get("optimizer"))
    except WeightsError:
        return False
