"""Under `enable()`, a checkpoint that a kill left unfinished is never taken for the latest.

The main rank, which writes the main files, first puts a marker file into the folder. Before it ends
the save, it waits until the other ranks have written their files, and then removes the marker. Only
after that are older checkpoints deleted. The waiting uses no collective, since scripts often call
`save_state` on the main process alone.
"""

import contextlib
import os
import re
import shutil
import tempfile
import threading
import warnings
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paraminit._compat import frames, saving_targets, targets
from paraminit._compat.frames import script_depth
from paraminit.integrations.trainers.checkpoint_folders import (
    MARKER,
    TRAINER_STATE,
    is_marked,
    why_unfinished,
)
from paraminit.integrations.trainers.wrappers import Stock, around, named
from paraminit.ranks import launcher
from paraminit.saving.attendance import Attendance

FINISH_SECONDS = 1800.0
_TRAINER_FOLDER = re.compile(r"checkpoint-(\d+)")
_this_thread = threading.local()
# For each trainer, the last checkpoint that its present run has finished or resumed from.
_last_checkpoint_of: weakref.WeakKeyDictionary[Any, Path] = weakref.WeakKeyDictionary()
_warned: set[tuple[Path, str]] = set()


class _Writing:
    """This rank's part in writing one checkpoint.

    The main rank waits for every rank that has created a `_Writing` for the same folder.
    """

    def __init__(self, folder: Path, is_main: bool) -> None:
        self.folder, self._is_main = folder, is_main
        self._attendance = Attendance(folder.name)

    def mark(self) -> None:
        """Create the folder and its marker file, if this is the main rank."""
        if self._is_main:
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / MARKER).touch()

    @contextlib.contextmanager
    def last_file(self) -> Iterator[None]:
        """Report this rank as done. The `with` block writes the checkpoint's last file.

        The main rank waits for the other ranks before the block, and removes the marker after it.
        """
        self._attendance.finish()
        is_main, self._is_main = self._is_main, False
        if is_main and not self._attendance.wait_for_the_others(FINISH_SECONDS):
            raise TimeoutError(
                f"{self.folder} is unfinished: another rank has not written its files after "
                f"{FINISH_SECONDS:.0f} s. No earlier checkpoint was deleted."
            )
        yield
        if is_main:
            (self.folder / MARKER).unlink(missing_ok=True)

    def finish(self) -> None:
        """End a save that has no file left to write. This is safe to call after `last_file`."""
        with self.last_file():
            pass


@around(targets.TRAINER_PREPARE)
def _begin_run(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Notes the checkpoint that the run resumes from."""
    arguments = named(stock, *args, **kwargs).arguments
    _last_checkpoint_of.pop(arguments["self"], None)
    if arguments["resume_from_checkpoint"]:
        _last_checkpoint_of[arguments["self"]] = Path(arguments["resume_from_checkpoint"]).resolve()
    return stock(*args, **kwargs)


@around(saving_targets.TRAINER_CHECKPOINT, optional=True)
def _save_checkpoint(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Marks the folder as unfinished until every rank has written its files."""
    arguments = named(stock, *args, **kwargs).arguments
    trainer = arguments["self"]
    root = saving_targets.run_folder(trainer, arguments["trial"])
    folder = Path(root, f"checkpoint-{trainer.state.global_step}")
    writing = _this_thread.writing = _Writing(folder, trainer.args.should_save)
    try:
        # A second save of one step gets no marker. That save writes the same values again, so the
        # folder is still a finished checkpoint if the save fails.
        if _last_checkpoint_of.get(trainer) != folder.resolve():
            writing.mark()
            # A state file from an earlier run would make this run's files look finished.
            if trainer.args.should_save:
                (folder / TRAINER_STATE).unlink(missing_ok=True)
        result = stock(*args, **kwargs)
        writing.finish()
        _last_checkpoint_of[trainer] = folder.resolve()
        return result
    finally:
        _this_thread.writing = None


@around(saving_targets.TRAINER_STATE, optional=True)
def _save_trainer_state(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Writes a checkpoint's last file only when the other ranks have written theirs."""
    path = Path(named(stock, *args, **kwargs).arguments["json_path"])
    writing = getattr(_this_thread, "writing", None)
    if writing is None or path != writing.folder / TRAINER_STATE:
        return stock(*args, **kwargs)
    if frames.is_called_by_trainer_save():
        with writing.last_file():
            return stock(*args, **kwargs)
    # A subclass of `Trainer` writes the state file early. Waiting here could block the other ranks
    # in a collective. The marker is touched again, so that it is not older than the state.
    result = stock(*args, **kwargs)
    if (writing.folder / MARKER).exists():
        writing.mark()
    return result


@around(saving_targets.LAST_CHECKPOINT, optional=True, imported_by_name=True)
def _last_checkpoint(stock: Stock, *args: Any, **kwargs: Any) -> str | None:
    """Passes over unfinished checkpoints."""
    if stock(*args, **kwargs) is None:
        return None
    root = named(stock, *args, **kwargs).arguments["folder"]
    latest = _latest_finished(_numbered(Path(root), _TRAINER_FOLDER))
    return None if latest is None else os.path.join(root, latest.name)


@around(saving_targets.SORT_CHECKPOINTS, optional=True, imported_by_name=True)
def _sort_checkpoints(stock: Stock, *args: Any, **kwargs: Any) -> list[str]:
    """Keeps the latest whole checkpoint last, where rotation does not delete it."""
    ordered = stock(*args, **kwargs)
    run = [path for path in map(Path, ordered) if _TRAINER_FOLDER.fullmatch(path.name)]
    writing = getattr(_this_thread, "writing", None)
    marked = [folder for folder in ordered if is_marked(Path(folder))]
    unmarked = [folder for folder in ordered if folder not in marked]
    for folder in reversed(unmarked):
        is_just_written = writing is not None and Path(folder) == writing.folder
        with contextlib.suppress(FileNotFoundError):  # all ranks sort, while rank 0 deletes
            if is_just_written or (Path(folder) in run and not why_unfinished(Path(folder), run)):
                return [*marked, *(other for other in unmarked if other != folder), folder]
    return [*marked, *unmarked]


@around(saving_targets.SAVE_STATE, optional=True)
def _save_state(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Marks the folder as unfinished meanwhile, and deletes older checkpoints only afterwards."""
    call = named(stock, *args, **kwargs)
    accelerator = call.arguments["self"]
    project = accelerator.project_configuration
    is_main = accelerator.is_main_process
    is_main = is_main or (project.save_on_each_node and accelerator.is_local_main_process)
    if not project.automatic_checkpoint_naming:
        if call.arguments["output_dir"] is None:
            return stock(*args, **kwargs)
        writing = _Writing(Path(call.arguments["output_dir"]), is_main)
        writing.mark()
        result = stock(*args, **kwargs)
        writing.finish()
        return result
    root = os.path.join(accelerator.project_dir, "checkpoints")
    folder = os.path.join(root, f"checkpoint_{accelerator.save_iteration}")
    outdated = _make_way(Path(folder), accelerator) if accelerator.is_main_process else []
    accelerator.wait_for_everyone()
    if os.path.exists(folder):
        raise ValueError(
            f"Checkpoint directory {folder} already exists. Set "
            "accelerator.project_configuration.iteration to the number to go on with."
        )
    writing = _Writing(Path(folder), is_main)
    accelerator.wait_for_everyone()
    writing.mark()
    call.arguments["output_dir"], project.automatic_checkpoint_naming = folder, False
    try:
        result = stock(*call.args, **call.kwargs)
    finally:
        project.automatic_checkpoint_naming = True
    writing.finish()
    for old_folder in outdated:
        shutil.rmtree(old_folder)
    return result


def _make_way(new: Path, accelerator: Any) -> list[Path]:
    """Clear the path `new` if the folder there is unfinished, or `total_limit` would delete it.

    Return the folders to delete for `total_limit` once the new checkpoint is finished.
    """
    folders, limit = (
        _accelerate_checkpoints(new.parent),
        accelerator.project_configuration.total_limit,
    )
    if new in folders and why_unfinished(
        new, folders, saving_targets.count_custom_objects(accelerator)
    ):
        _put_away(new)
        folders.remove(new)
    folders.sort(key=lambda folder: not is_marked(folder))
    outdated = [] if limit is None else folders[: max(len(folders) + 1 - limit, 0)]
    # Accelerate would delete the old folder of this name now, but it may be the only finished
    # checkpoint.
    if new in outdated:
        outdated[outdated.index(new)] = aside = new.with_name(f"{new.name}_replaced")
        if aside.exists():
            shutil.rmtree(aside)
        new.rename(aside)
    return list(dict.fromkeys(outdated))


def _put_away(unfinished: Path) -> None:
    """Delete an unfinished checkpoint that has the marker, and move any other one aside.

    A folder without the marker may be a finished checkpoint of which someone kept only the weights.
    """
    if is_marked(unfinished):
        shutil.rmtree(unfinished)
        return
    aside = Path(tempfile.mkdtemp(prefix="unfinished_", dir=unfinished.parent.parent))
    unfinished.rename(aside / unfinished.name)
    warnings.warn(
        f"{unfinished} was not a whole checkpoint, and has been moved into {aside}.",
        stacklevel=script_depth(),
    )


@around(targets.LOAD_STATE)
def _load_state(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Passes over unfinished checkpoints."""
    call = named(stock, *args, **kwargs)
    accelerator = call.arguments["self"]
    is_automatic = accelerator.project_configuration.automatic_checkpoint_naming
    if is_automatic and call.arguments["input_dir"] is None:
        root = Path(accelerator.project_dir, "checkpoints")
        if folders := _accelerate_checkpoints(root):
            if (
                latest := _latest_finished(
                    folders, saving_targets.count_custom_objects(accelerator)
                )
            ) is None:
                raise FileNotFoundError(f"{root} holds no finished checkpoint to resume from.")
            call.arguments["input_dir"] = str(latest)
    return stock(*call.args, **call.kwargs)


def _accelerate_checkpoints(root: Path) -> list[Path]:
    return _numbered(root, re.compile(r"\D*(\d+).*"))


def _numbered(root: Path, pattern: re.Pattern[str]) -> list[Path]:
    """Return the folders in `root` whose names match, sorted by the number in the name."""
    matches = ((pattern.fullmatch(path.name), path) for path in root.glob("*") if path.is_dir())
    return [path for _, path in sorted((int(match[1]), path) for match, path in matches if match)]


def _latest_finished(folders: list[Path], registered: int | None = None) -> Path | None:
    """Return the last finished checkpoint in `folders`, or None. Warn of each one skipped."""
    for folder in reversed(folders):
        if (why := why_unfinished(folder, folders, registered)) is None:
            return folder
        if launcher.rank() == 0 and (folder, why) not in _warned:
            _warned.add((folder, why))
            warnings.warn(
                f"{folder} is not taken for the latest checkpoint, because {why}.",
                stacklevel=script_depth(),
            )
    return None
