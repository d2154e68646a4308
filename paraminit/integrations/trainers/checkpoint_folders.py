"""Tell from a checkpoint's files whether its save was finished.

`Trainer` writes `trainer_state.json` last on rank 0, and each rank writes its random state last.
Accelerate ends with the random states and the script's own objects. Under `enable()` a folder also
holds a marker for as long as any rank writes to it. A folder in neither library's format, among
others like it, is taken to be whole.
"""

import json
import os
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from paraminit.errors import WeightsError
from paraminit.ranks import launcher
from paraminit.weights.files import File
from paraminit.weights.pickles import ZIP_MAGIC
from paraminit.weights.safe_unpickle import load_inert

MARKER = ".unfinished"
TRAINER_STATE = "trainer_state.json"
_MARKER_OF_TRANSFORMERS = "checkpoint-is-incomplete.txt"
_FIRST_RANDOM_STATES = "random_states_0.pkl"
_RANDOM_STATE = re.compile(r"rng_state(_\d+)?\.pth|random_states_\d+\.pkl")
_ONLY_OF_TRAINERS = re.compile(r"training_args\.bin|pytorch_model_fsdp.*")
_CHECKED = re.compile(
    r"(model|adapter_model|pytorch_model|optimizer|scheduler|scaler|training_args|rng_state"
    r"|random_states|custom_checkpoint).*\.(safetensors|bin|pt|pth|pkl)"
)
_LENGTH_BYTES = 8


def is_marked(folder: Path) -> bool:
    """A run without `enable()` may have finished the folder since, and left the marker there."""
    try:
        marked = (folder / MARKER).stat().st_mtime_ns
    except OSError:
        return False
    state = folder / TRAINER_STATE
    return not state.exists() or state.stat().st_mtime_ns <= marked


def why_unfinished(folder: Path, run: list[Path], registered: int | None = None) -> str | None:
    """`run` has the checkpoints of the same run, oldest first, with `folder` among them.

    For Accelerate's folders, `registered` is the number of objects that the script has registered.
    """
    names = set(os.listdir(folder))
    if is_marked(folder) or _MARKER_OF_TRANSFORMERS in names:
        return "its save was interrupted"
    if not names:
        return "it is empty"
    if damaged := next((name for name in sorted(names) if _is_cut_short(folder / name)), None):
        return f"{damaged} is cut short"
    if TRAINER_STATE in names:
        return _first_missing(folder, _random_states_of_trainer(folder, run))
    if _FIRST_RANDOM_STATES in names:
        return _first_missing(folder, _last_files_of_accelerate(folder, run, registered or 0))
    has_random_state = any(map(_RANDOM_STATE.fullmatch, names))
    for last in (TRAINER_STATE, _FIRST_RANDOM_STATES):
        if _any_has(run, last):
            return f"it has no {last}"
    if has_random_state and _is_on_a_later_node() and "training_args.bin" not in names:
        return None  # this node may have a disk of its own, without rank 0's files
    if registered is not None or has_random_state or any(map(_ONLY_OF_TRAINERS.fullmatch, names)):
        return "rank 0 has not written its last file"
    return None


def _is_on_a_later_node() -> bool:
    return launcher.rank() != int(os.environ.get("LOCAL_RANK", launcher.rank()))


def _any_has(folders: list[Path], name: str) -> bool:
    return any((folder / name).exists() for folder in folders)


def _first_missing(folder: Path, names: Iterable[str]) -> str | None:
    return next((f"it has no {name}" for name in names if not (folder / name).exists()), None)


def _random_states_of_trainer(folder: Path, run: list[Path]) -> list[str]:
    """A rank's file is expected only if some checkpoint has it: its node may have its own disk."""
    try:
        arguments = load_inert(File(folder / "training_args.bin")).attributes()
        ranks = int(arguments["distributed_state"].attributes()["num_processes"])
        if ranks == 1 or arguments["save_only_model"]:
            return []
    except (WeightsError, OSError, KeyError, AttributeError):
        return []
    return [name for n in range(ranks) if _any_has(run, name := f"rng_state_{n}.pth")]


def _last_files_of_accelerate(folder: Path, run: list[Path], registered: int) -> list[str]:
    """Accelerate does not note the number of ranks, so only a gap shows that one is missing."""
    ranks = len(list(folder.glob("random_states_*.pkl")))
    names = [f"random_states_{rank}.pkl" for rank in range(ranks)]
    if position := run.index(folder):
        objects = (f"custom_checkpoint_{number}.pkl" for number in range(registered))
        names += [name for name in objects if (run[position - 1] / name).exists()]
    return names


def _is_cut_short(path: Path) -> bool:
    if not (path.name == TRAINER_STATE or _CHECKED.fullmatch(path.name)) or not path.is_file():
        return False
    if path.suffix not in (".json", ".safetensors"):
        return is_cut_archive(path)
    with path.open("rb") as file:
        try:
            if path.suffix == ".safetensors":
                return _lacks_tensors(file, path.stat().st_size)
            json.load(file)
        except ValueError:
            return True
    return False


def is_cut_archive(path: Path) -> bool:
    """Whether a file of `torch.save` lacks its end."""
    with path.open("rb") as file:
        return ZIP_MAGIC.startswith(file.read(len(ZIP_MAGIC))) and not zipfile.is_zipfile(file)


def _lacks_tensors(file: BinaryIO, size: int) -> bool:
    """Only the offsets are read, so that a dtype which paraminit does not know is no damage."""
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    if (data := size - _LENGTH_BYTES - length) < 0:
        return True
    tensors = json.loads(file.read(length))
    tensors.pop("__metadata__", None)
    return any(each["data_offsets"][1] > data for each in tensors.values())
