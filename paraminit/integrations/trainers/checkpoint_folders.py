"""Tell from a checkpoint's files whether its save was finished.

`Trainer` writes `trainer_state.json` last on rank 0, and each rank writes its random state last.
Accelerate ends with the random states and the script's own objects. Under `enable()` a folder also
contains a marker file for as long as any rank writes to it. If no folder of a run is in either
library's format, the folders count as finished.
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
    """Return whether `folder` has a marker that is at least as new as its trainer state.

    An older marker is stale: a run without `enable()` has finished the folder since, and left the
    marker there.
    """
    try:
        marked = (folder / MARKER).stat().st_mtime_ns
    except OSError:
        return False
    state = folder / TRAINER_STATE
    return not state.exists() or state.stat().st_mtime_ns <= marked


def why_unfinished(folder: Path, run: list[Path], registered: int | None = None) -> str | None:
    """Return the reason why the checkpoint in `folder` is unfinished, or None if it is finished.

    `run` lists the checkpoints of the same run, oldest first, with `folder` among them. For
    Accelerate's folders, `registered` is the number of objects that the script has registered.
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
    """Return whether this rank runs on another node than rank 0."""
    return launcher.rank() != int(os.environ.get("LOCAL_RANK", launcher.rank()))


def _any_has(folders: list[Path], name: str) -> bool:
    return any((folder / name).exists() for folder in folders)


def _first_missing(folder: Path, names: Iterable[str]) -> str | None:
    """Return a reason that names the first of these files that `folder` lacks, or None."""
    return next((f"it has no {name}" for name in names if not (folder / name).exists()), None)


def _random_states_of_trainer(folder: Path, run: list[Path]) -> list[str]:
    """Return the names of the per-rank random-state files that a `Trainer` checkpoint needs.

    A rank's file is expected only if some checkpoint of the run has it, because that rank's node
    may have its own disk.
    """
    try:
        arguments = load_inert(File(folder / "training_args.bin")).attributes()
        ranks = int(arguments["distributed_state"].attributes()["num_processes"])
        if ranks == 1 or arguments["save_only_model"]:
            return []
    except (WeightsError, OSError, KeyError, AttributeError):
        return []
    names = (f"rng_state_{rank}.pth" for rank in range(ranks))
    return [name for name in names if _any_has(run, name)]


def _last_files_of_accelerate(folder: Path, run: list[Path], registered: int) -> list[str]:
    """Return the names of the files that Accelerate writes last, and that `folder` should have.

    Accelerate does not record the number of ranks, so only a gap in the numbers shows that a rank's
    file is missing. A registered object is expected if the previous checkpoint has it.
    """
    ranks = len(list(folder.glob("random_states_*.pkl")))
    names = [f"random_states_{rank}.pkl" for rank in range(ranks)]
    if position := run.index(folder):
        objects = (f"custom_checkpoint_{number}.pkl" for number in range(registered))
        names += [name for name in objects if (run[position - 1] / name).exists()]
    return names


def _is_cut_short(path: Path) -> bool:
    """Return whether `path` is a known kind of checkpoint file, and is truncated."""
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
    """Return whether a file of `torch.save` is truncated."""
    with path.open("rb") as file:
        return ZIP_MAGIC.startswith(file.read(len(ZIP_MAGIC))) and not zipfile.is_zipfile(file)


def _lacks_tensors(file: BinaryIO, size: int) -> bool:
    """Return whether a safetensors file of `size` bytes ends before its last tensor does.

    Only the offsets are read, so a dtype that paraminit does not know is not taken for damage.
    """
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    if (data_bytes := size - _LENGTH_BYTES - length) < 0:
        return True
    tensors = json.loads(file.read(length))
    tensors.pop("__metadata__", None)
    return any(entry["data_offsets"][1] > data_bytes for entry in tensors.values())
