"""Under `enable()`, a checkpoint that a kill left unfinished is never taken for the latest.

The rank that writes the main files first puts a marker into the folder. Before it ends the save, it
waits until the other ranks have written their files, and then removes the marker. Only after that
are older checkpoints deleted. The waiting uses no collective, since scripts often call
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
_OF_TRAINER = re.compile(r"checkpoint-(\d+)")
_this_thread = threading.local()
# For each trainer, the last checkpoint that its present run has finished or resumed from.
_of_this_run: weakref.WeakKeyDictionary[Any, Path] = weakref.WeakKeyDictionary()
_told: set[tuple[Path, str]] = set()


class _Writing:
    """This rank's part in one checkpoint. Ranks that have made theirs are waited for."""

    def __init__(self, folder: Path, is_main: bool) -> None:
        self.folder, self._is_main = folder, is_main
        self._attendance = Attendance(folder.name)

    def mark(self) -> None:
        if self._is_main:
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / MARKER).touch()

    @contextlib.contextmanager
    def last_file(self) -> Iterator[None]:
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
        with self.last_file():
            pass


@around(targets.TRAINER_PREPARE)
def _begin_run(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Notes the checkpoint that the run resumes from."""
    given = named(stock, *args, **kwargs).arguments
    _of_this_run.pop(given["self"], None)
    if given["resume_from_checkpoint"]:
        _of_this_run[given["self"]] = Path(given["resume_from_checkpoint"]).resolve()
    return stock(*args, **kwargs)


@around(saving_targets.TRAINER_CHECKPOINT, optional=True)
def _save_checkpoint(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Marks the folder as unfinished until every rank has written its files."""
    given = named(stock, *args, **kwargs).arguments
    trainer = given["self"]
    root = saving_targets.run_folder(trainer, given["trial"])
    folder = Path(root, f"checkpoint-{trainer.state.global_step}")
    writing = _this_thread.writing = _Writing(folder, trainer.args.should_save)
    try:
        # A second save of one step writes the same values, so the folder stays whole if it fails.
        if _of_this_run.get(trainer) != folder.resolve():
            writing.mark()
            if trainer.args.should_save:  # an earlier run's would vouch for this one's files
                (folder / TRAINER_STATE).unlink(missing_ok=True)
        result = stock(*args, **kwargs)
        writing.finish()
        _of_this_run[trainer] = folder.resolve()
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
    if frames.is_called_by_checkpoint():
        with writing.last_file():
            return stock(*args, **kwargs)
    # A subclass writes it early. Waiting here could block the other ranks in a collective.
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
    found = _latest_whole(_numbered(Path(root), _OF_TRAINER))
    return None if found is None else os.path.join(root, found.name)


@around(saving_targets.SORT_CHECKPOINTS, optional=True, imported_by_name=True)
def _sort_checkpoints(stock: Stock, *args: Any, **kwargs: Any) -> list[str]:
    """Keeps the latest whole checkpoint last, where rotation does not delete it."""
    ordered = stock(*args, **kwargs)
    run = [path for path in map(Path, ordered) if _OF_TRAINER.fullmatch(path.name)]
    writing = getattr(_this_thread, "writing", None)
    marked = [each for each in ordered if is_marked(Path(each))]
    rest = [each for each in ordered if each not in marked]
    for each in reversed(rest):
        is_just_written = writing is not None and Path(each) == writing.folder
        with contextlib.suppress(FileNotFoundError):  # all ranks sort, while rank 0 deletes
            if is_just_written or (Path(each) in run and not why_unfinished(Path(each), run)):
                return [*marked, *(other for other in rest if other != each), each]
    return [*marked, *rest]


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
    for each in outdated:
        shutil.rmtree(each)
    return result


def _make_way(new: Path, accelerator: Any) -> list[Path]:
    """Free the new checkpoint's name if that is allowed. Returns those that it will outdate."""
    folders, limit = _of_accelerate(new.parent), accelerator.project_configuration.total_limit
    if new in folders and why_unfinished(new, folders, saving_targets.registered(accelerator)):
        _put_away(new)
        folders.remove(new)
    folders.sort(key=lambda each: not is_marked(each))
    outdated = [] if limit is None else folders[: max(len(folders) + 1 - limit, 0)]
    if new in outdated:  # Accelerate would delete it now, but it may be the only whole one
        outdated[outdated.index(new)] = aside = new.with_name(f"{new.name}_replaced")
        if aside.exists():
            shutil.rmtree(aside)
        new.rename(aside)
    return list(dict.fromkeys(outdated))


def _put_away(unfinished: Path) -> None:
    """Without the marker, it may also be a finished one of which someone kept only the weights."""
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
        if folders := _of_accelerate(root):
            if (found := _latest_whole(folders, saving_targets.registered(accelerator))) is None:
                raise FileNotFoundError(f"{root} holds no finished checkpoint to resume from.")
            call.arguments["input_dir"] = str(found)
    return stock(*call.args, **call.kwargs)


def _of_accelerate(root: Path) -> list[Path]:
    return _numbered(root, re.compile(r"\D*(\d+).*"))


def _numbered(root: Path, pattern: re.Pattern[str]) -> list[Path]:
    """The folders in `root` whose names match, by the number in the name."""
    matches = ((pattern.fullmatch(path.name), path) for path in root.glob("*") if path.is_dir())
    return [path for _, path in sorted((int(match[1]), path) for match, path in matches if match)]


def _latest_whole(folders: list[Path], registered: int | None = None) -> Path | None:
    for folder in reversed(folders):
        if (why := why_unfinished(folder, folders, registered)) is None:
            return folder
        if launcher.rank() == 0 and (folder, why) not in _told:
            _told.add((folder, why))
            warnings.warn(
                f"{folder} is not taken for the latest checkpoint, because {why}.",
                stacklevel=script_depth(),
            )
    return None
