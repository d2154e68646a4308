"""Save a new folder where files cannot be renamed, as on mountpoint-s3.

The files are written under their final names, weights first, and none of them may exist yet. The
other files, such as the config and the index, are small, and are called companions. The stage
contains a plan that describes all files, and a copy of each companion. After a kill, the next save
or load finishes the folder if all its weights are whole. Otherwise the next save deletes what was
written. If anyone has written other files under those names since, nothing is touched.
"""

import contextlib
import hashlib
import json
import socket
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from paraminit.disk import journal
from paraminit.disk.journal import StagingFolder, exists, is_inside, taken_over_error
from paraminit.disk.writing import flush_folders, make_subfolders, write_file

_PLAN = "in-place.json"


class Weights(NamedTuple):
    """The size and header of a planned weight file, which identify it even if it is cut short."""

    size: int
    header_size: int
    header_digest: str

    @staticmethod
    def of(header: bytes, size: int) -> "Weights":
        return Weights(size, len(header), hashlib.sha256(header).hexdigest())


class SavePlan(NamedTuple):
    """The files that a save will write. All names are relative to the folder."""

    weights: Mapping[str, Weights]
    companions: list[str]
    """The files other than the weights, in the order in which they are written."""
    rivals: list[str]
    """Names that this save does not use, and under which a loader would find other weights."""


def begin(
    stage: StagingFolder,
    weights: Mapping[str, Weights],
    companions: Mapping[str, bytes],
    rivals: Collection[str],
) -> None:
    """Write the plan and a copy of each companion to the stage, before any weight is written."""
    for name, data in companions.items():
        write_file(make_subfolders(stage.new, name), data)
    plan = SavePlan(weights, list(companions), sorted(rivals))
    write_file(
        stage.path / _PLAN, json.dumps({"host": socket.gethostname(), **plan._asdict()}).encode()
    )


def finish(stage: StagingFolder) -> None:
    """Write the companions beside the finished weights, and delete the plan."""
    if (plan := _plan_of(stage)) is None:
        raise taken_over_error(stage.folder)
    _add_companions(stage, plan)
    (stage.path / _PLAN).unlink()


def undo(stage: StagingFolder) -> None:
    """Delete the files of this save, unless it has finished or another process has taken over."""
    if (plan := _plan_of(stage)) is not None:
        _delete(stage, plan)
        (stage.path / _PLAN).unlink()


def recover(stage: StagingFolder) -> None:
    """Finish a stopped save if its weights are whole, and otherwise delete its files.

    If someone has written other files under the planned names since, only the plan is deleted.
    """
    if (plan := _plan_of(stage)) is None:
        return
    stage.revoke()
    if _is_untouched(stage, plan):
        if _has_whole_weights(stage, plan):
            _add_companions(stage, plan)
        else:
            _delete(stage, plan)
    (stage.path / _PLAN).unlink(missing_ok=True)


def lacks_only_companions(stage: StagingFolder) -> bool:
    """Return whether all weights are whole, but a companion is missing or cut short."""
    if (plan := _plan_of(stage)) is None or not _has_whole_weights(stage, plan):
        return False
    return any(
        _size_of(stage.folder / name) != _size_of(stage.new / name) for name in plan.companions
    )


def may_be_running(stage: StagingFolder, is_locked: bool) -> bool:
    """Return whether the process that wrote the stage's plan may still be writing."""
    if (plan := _plan_of(stage)) is None:
        return False
    weights = [stage.folder / name for name in plan.weights]
    return journal.may_be_running(stage.path / _PLAN, [stage.path, *weights], is_locked)


def _has_whole_weights(stage: StagingFolder, plan: SavePlan) -> bool:
    return all(_size_of(stage.folder / name) == file.size for name, file in plan.weights.items())


def _size_of(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except (FileNotFoundError, NotADirectoryError):
        return None


def _plan_of(stage: StagingFolder) -> SavePlan | None:
    """Return the stage's plan, or None if the plan is missing or cut short."""
    try:
        fields = json.loads((stage.path / _PLAN).read_bytes())
    except (FileNotFoundError, ValueError):  # no file was written before the plan was whole
        return None
    plan = SavePlan(*(fields[field] for field in SavePlan._fields))
    if not all(is_inside(name) for names in plan for name in names):
        raise OSError(f"{stage.path / _PLAN} names files outside its folder. Remove it.")
    return plan._replace(weights={name: Weights(*values) for name, values in plan.weights.items()})


def _is_untouched(stage: StagingFolder, plan: SavePlan) -> bool:
    """Return whether each existing file is the planned file or its start, and no rival exists."""
    for name, weights in plan.weights.items():
        with contextlib.suppress(FileNotFoundError), open(stage.folder / name, "rb") as file:
            header = file.read(weights.header_size)
            if len(header) == weights.header_size and Weights.of(header, weights.size) != weights:
                return False
    for name in plan.companions:
        with contextlib.suppress(FileNotFoundError):
            if not (stage.new / name).read_bytes().startswith((stage.folder / name).read_bytes()):
                return False
    return not any(exists(stage.folder / name) for name in plan.rivals)


def _add_companions(stage: StagingFolder, plan: SavePlan) -> None:
    """Copy the companions from the stage to the folder, and replace any that was cut short."""
    for name in plan.companions:
        data, path = (stage.new / name).read_bytes(), make_subfolders(stage.folder, name)
        if exists(path) and path.stat().st_size < len(data):
            path.unlink()
        if not exists(path):
            write_file(path, data)
    flush_folders(*((stage.folder / name).parent for name in (*plan.weights, *plan.companions)))


def _delete(stage: StagingFolder, plan: SavePlan) -> None:
    for name in (*reversed(plan.companions), *plan.weights):
        (stage.folder / name).unlink(missing_ok=True)
