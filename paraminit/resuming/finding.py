"""Find the optimizer's state in a checkpoint, by the conventions of whatever saved it."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paraminit.disk.recovery import recover_before_load
from paraminit.resuming import own_format, state_dicts
from paraminit.resuming.saved import SavedOptimizer
from paraminit.resuming.zero import in_zero_folder
from paraminit.weights import Weights, folders, zero
from paraminit.weights.checkpoint import refuse

# What `Trainer` and Accelerate call the first optimizer, and the usual name in a script.
_FILES = ("optimizer.pt", "optimizer.bin")
_FOLDERS = ("optimizer_0", "optimizer")


def open_checkpoint(weights: Weights) -> tuple[list[Any], SavedOptimizer]:
    """The weights to load, and the optimizer's state. Of a list, the last item has that."""
    *earlier, last = weights if isinstance(weights, list | tuple) and weights else [weights]
    if not isinstance(last, str | os.PathLike):
        raise TypeError(
            f"With optimizer=, load() takes a file or a folder, not {type(last).__name__}."
        )
    recover_before_load(path := Path(last).expanduser())
    if not os.fspath(last) or not path.exists():
        raise FileNotFoundError(f"Cannot load {last}: there is no such file or folder.")
    # A link such as `latest` may be pointed elsewhere between the weights and the state.
    path = path.resolve() if path.is_dir() else path
    found = list(filter(None, _optimizers_in(path)))
    if not found:
        raise refuse(
            last,
            "it holds no optimizer state. To load the weights and start a new optimizer, leave "
            "out optimizer=.",
        )
    if len(found) > 1:
        both = " and ".join(each.layout for each in found[:2])
        raise refuse(last, f"it holds two optimizers' states, {both}. Move one away.")
    found[0].is_of_trainer = (path / "trainer_state.json").is_file()
    has_two_parts = (path / "model").is_dir() and (path / "optimizer").is_dir()
    is_ours = (path / own_format.MANIFEST).is_file()
    return [*earlier, path / "model" if has_two_parts and not is_ours else path], found[0]


def _optimizers_in(path: Path) -> Iterator[SavedOptimizer | None]:
    if not path.is_dir():
        yield state_dicts.in_file(path) if path.suffix in folders.PICKLE_SUFFIXES else None
        return
    if (path / own_format.MANIFEST).is_file():
        yield own_format.in_own_folder(path)  # which proves that it goes with the weights
        return
    yield from (state_dicts.in_file(path / name) for name in _FILES if (path / name).is_file())
    for folder in (path, *(path / name for name in _FOLDERS)):
        yield state_dicts.in_distributed(folder) if folder.is_dir() else None
    if zero.is_zero_folder(path):
        yield in_zero_folder(path)
    elif (path / zero.LATEST).is_file():
        yield in_zero_folder(zero.latest_save(path))
