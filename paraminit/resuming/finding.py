"""Find the optimizer's state in a checkpoint, by the conventions of the code that saved it."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paraminit.disk.recovery import recover_before_load
from paraminit.resuming import own_format, producers, state_dicts
from paraminit.resuming.producers import SavedBy
from paraminit.resuming.saved import SavedOptimizer
from paraminit.resuming.zero import in_zero_folder
from paraminit.weights import Weights, folders
from paraminit.weights.checkpoint import load_error

_FILES = {
    SavedBy.PLAIN: (producers.TRAINER_OPTIMIZER, producers.ACCELERATE_OPTIMIZER),
    SavedBy.FSDP_FULL: (producers.ACCELERATE_OPTIMIZER,),
}
_FOLDERS = (producers.SHARDED_OPTIMIZER, "optimizer")  # the second is the usual name in a script


def split_last(weights: Weights) -> tuple[list[Any], Path]:
    """Split `weights` into its earlier checkpoints and the last one's path.

    The optimizer's state is read from the last checkpoint only.
    """
    *earlier, last = weights if isinstance(weights, list | tuple) and weights else [weights]
    if not isinstance(last, str | os.PathLike):
        raise TypeError(
            f"With optimizer=, load() takes a file or a folder, not {type(last).__name__}."
        )
    recover_before_load(path := Path(last).expanduser())
    if not os.fspath(last) or not path.exists():
        raise FileNotFoundError(f"Cannot load {last}: there is no such file or folder.")
    # Resolve a link such as `latest` once. It may be pointed at another save between reading the
    # weights and reading the state.
    return earlier, path.resolve() if path.is_dir() else path


def open_optimizer(path: Path, origin: SavedBy | None) -> SavedOptimizer:
    """Open the optimizer state at `path`. Raise if there is none, or more than one."""
    optimizers = list(filter(None, _optimizers_in(path, origin)))
    if not optimizers:
        raise load_error(
            path,
            "it holds no optimizer state. To load the weights and start a new optimizer, leave "
            "out optimizer=.",
        )
    if len(optimizers) > 1:
        both = " and ".join(saved.layout for saved in optimizers[:2])
        raise load_error(path, f"it holds two optimizers' states, {both}. Move one away.")
    optimizers[0].is_of_trainer = (path / "trainer_state.json").is_file()
    return optimizers[0]


def _optimizers_in(path: Path, origin: SavedBy | None) -> Iterator[SavedOptimizer | None]:
    """Yield the saved optimizer, or None, for each place where `origin` may have put one."""
    if not path.is_dir():
        yield state_dicts.in_file(path) if path.suffix in folders.PICKLE_SUFFIXES else None
        return
    if origin in (None, SavedBy.PARAMINIT) and (path / own_format.MANIFEST).is_file():
        yield own_format.in_own_folder(path)  # its id proves that it goes with the weights
        return
    files = (path / name for name in _FILES.get(origin or SavedBy.PLAIN, ()))
    yield from (state_dicts.in_file(file) for file in files if file.is_file())
    if origin in (None, SavedBy.FSDP_SHARDED):
        for folder in (path, *(path / name for name in _FOLDERS)):
            yield state_dicts.in_distributed(folder) if folder.is_dir() else None
    if origin in (None, SavedBy.DEEPSPEED) and (save := producers.zero_save_in(path)):
        yield in_zero_folder(save)
