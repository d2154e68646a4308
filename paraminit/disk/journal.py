"""Exchange a folder's old files for new ones, in steps that can be resumed after a kill.

A save is written into `new/` of its own stage, `<folder>/.paraminit-save/<name>/`. When all of it
is on the disk, a journal lists the moves to come, and the files move in two phases:

1. Each old file moves from the folder to the stage's `old/`.
2. Each new file moves from `new/` to the folder.

So the folder never has files of two saves. Loaders start from the config or the index, which
leave first and arrive last, so a folder that is half way does not load.

Which moves were made can be told from where the files are. Recovery undoes a save that stopped in
phase 1, and finishes one that stopped in phase 2. Either way it only moves files to names that
should be free, so it notices what someone has written there since, and never overwrites that.

When all new files are in place, `old/` is renamed to `trash/`, and then the journal is deleted.
A stage without a journal therefore has nothing of value. A save of a single file needs none of
this, since one rename replaces it.
"""

import contextlib
import filecmp
import json
import os
import re
import secrets
import shutil
import socket
import time
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from paraminit.disk.lock import WORK_AREA
from paraminit.disk.writing import Access, flush_folders, make_subfolders, write_file

# A save whose files have not moved for this long is assumed to have been killed.
QUIET_SECONDS = 60
_JOURNAL = "journal.json"
_STAGE_NAME = re.compile(r"[0-9a-f]{16}")


class Journal(NamedTuple):
    """The old files that leave a folder, and the new files that arrive, relative to the folder."""

    outgoing: list[str]
    incoming: list[str]
    weights: list[str]
    """Every name that a loader could take for these weights, whether or not it is used."""


class StagingFolder:
    """The stage of one save: its journal, and the new and old files outside the folder."""

    def __init__(self, folder: Path, name: str | None = None) -> None:
        self.folder, self.path = folder, folder / WORK_AREA / (name or secrets.token_hex(8))
        self.new, self.old = self.path / "new", self.path / "old"
        self.marker = self.path / "marker"
        """This file exists while the save may go on.

        A rank that can see the marker shares the first rank's folder.
        """

    @staticmethod
    def all_in(folder: Path) -> list["StagingFolder"]:
        """Return the stages in the work area of `folder`."""
        try:
            with os.scandir(folder / WORK_AREA) as entries:
                names = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [
            StagingFolder(folder, name) for name in sorted(names) if _STAGE_NAME.fullmatch(name)
        ]

    @staticmethod
    def take_over_all_in(
        folder: Path, spared: "StagingFolder | None" = None
    ) -> Iterator["StagingFolder"]:
        """Take over each stage of `folder` except `spared`, and yield it under its new name.

        The stages are listed again after each one, since another process may be renaming them too.
        """
        seen = {spared.path} if spared else set()
        while stages := [stage for stage in StagingFolder.all_in(folder) if stage.path not in seen]:
            taken = stages[0].taken_over()
            seen |= {stages[0].path, taken.path}
            yield taken

    def create(self) -> None:
        """Create the stage's folders, with the owner and permissions of the save's folder."""
        access = Access.of(self.folder)
        for path in (self.path, self.new, self.old):
            path.mkdir()
            if access:
                access.grant(path)

    def revoke(self) -> None:
        """Make the save fail if it is still running. This is for stages that cannot be renamed."""
        self.marker.unlink(missing_ok=True)

    def commit(self, journal: Journal) -> None:
        """Write the journal and move the files. If that fails, put the old files back."""
        if len(journal.incoming) == 1 and journal.outgoing == journal.incoming:
            self._replace(journal.incoming[0])
            return
        is_phase_2 = False
        try:
            text = json.dumps({"format": 1, "host": socket.gethostname(), **journal._asdict()})
            write_file(self.path / _JOURNAL, text.encode())
            flush_folders(*_parents(self.new, journal.incoming), self.path, self.path.parent)
            self._move(journal.outgoing, self.folder, self.old)
            is_phase_2 = True
            self._move(journal.incoming, self.new, self.folder)
        except BaseException as error:
            try:
                if self.path.is_dir():  # otherwise another process has taken over
                    arrived = self._arrived(journal) if is_phase_2 else []
                    self._move(arrived[::-1], self.folder, self.new)
                    self._undo_phase_1(journal)
            except OSError:
                raise OSError(
                    f"Saving to {self.folder} failed ({error}), and so did putting the earlier "
                    f"files back. Do not delete {self.path}: the next paraminit save or load "
                    "completes the folder from it."
                ) from error
            raise

    def recover(self) -> None:
        """Finish or undo the moves of a stopped save. The caller has acquired the folder's lock."""
        if (journal := self.journal()) is None:
            return
        if all(exists(self.old / name) for name in journal.outgoing):
            for name in journal.incoming:
                if self._is_also_in(self.new, name):
                    os.unlink(self.new / name)
        if not (arrived := self._arrived(journal)):
            self._undo_phase_1(journal)
        elif waiting := [name for name in journal.incoming if exists(self.new / name)]:
            self._check_weights(journal, arrived, self.new)
            self._move_unless_taken(waiting, self.new)

    def discard(self) -> None:
        """Delete the stage, unless recovery needs it. If deleting fails, the next save retries."""
        with contextlib.suppress(OSError):
            if (journal := self.journal()) is not None:
                if self.is_half_way(journal):
                    return
                if journal.incoming[-1] in self._arrived(journal) and exists(self.old):
                    self._drop_old_files()
            if any(files for _, _, files in os.walk(self.old)):
                return
            self._delete_journal()
            shutil.rmtree(self.path)

    def taken_over(self) -> "StagingFolder":
        """Rename this stage and return the renamed stage, or `self` if it cannot be renamed.

        If the file system's locks work only within one machine, the save that made the stage may
        still be running. After the rename its paths lead nowhere, so that save fails, and cannot
        move another file.
        """
        renamed = StagingFolder(self.folder)
        try:
            os.rename(self.path, renamed.path)
        except OSError:
            return self
        return renamed

    def journal(self) -> Journal | None:
        """Read the journal. Return None if it was never completed: then no file has moved."""
        try:
            fields = json.loads((self.path / _JOURNAL).read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        journal = Journal(*(fields[field] for field in Journal._fields))
        if not all(is_inside(name) for names in journal for name in names):
            raise OSError(f"{self.path / _JOURNAL} names files outside its folder. Remove it.")
        return journal

    def may_be_running(self, is_locked: bool) -> bool:
        return may_be_running(self.path / _JOURNAL, [self.path, self.new, self.old], is_locked)

    def is_half_way(self, journal: Journal) -> bool:
        """Return whether the moves have begun and not ended, so that the folder is incomplete."""
        if self._arrived(journal):
            return any(exists(self.new / name) for name in journal.incoming)
        return any(exists(self.old / name) for name in journal.outgoing)

    def _replace(self, name: str) -> None:
        os.rename(self.new / name, self.folder / name)
        with contextlib.suppress(OSError):  # it is too late to fail, and either file is whole
            flush_folders((self.folder / name).parent)

    def _drop_old_files(self) -> None:
        """Rename `old/` to `trash/`, so that recovery will not restore its files.

        Deleting them takes long, and a kill meanwhile would leave a part of the old save in `old/`.
        """
        try:
            os.rename(self.old, self.path / "trash")
        except OSError:  # some mounts rename files only
            shutil.rmtree(self.old)

    def _arrived(self, journal: Journal) -> list[str]:
        """Return the new files that have left the stage and are in the folder."""
        left_the_stage = (name for name in journal.incoming if not exists(self.new / name))
        return [name for name in left_the_stage if exists(self.folder / name)]

    def _undo_phase_1(self, journal: Journal) -> None:
        """Move the old files back into the folder, and delete the journal."""
        if moved := [name for name in reversed(journal.outgoing) if exists(self.old / name)]:
            self._check_weights(journal, set(journal.outgoing).difference(moved), self.old)
            self._move_unless_taken(moved, self.old)
        self._delete_journal()

    def _delete_journal(self) -> None:
        """Delete the journal. Do so before deleting `new/`, or its files seem to have arrived."""
        if exists(self.path / _JOURNAL):
            (self.path / _JOURNAL).unlink(missing_ok=True)
            flush_folders(self.path)

    def _move_unless_taken(self, names: list[str], source: Path) -> None:
        """Move files from `source` into the folder, or delete those whose name is taken there.

        A config or tokenizer that was written to the folder after the kill is newer, so it stays.
        """
        for name in names:
            if exists(self.folder / name):
                os.unlink(source / name)
            else:
                self._move([name], source, self.folder)

    def _check_weights(self, journal: Journal, expected: Collection[str], source: Path) -> None:
        """Raise if the folder has other weights than the `expected` ones."""
        for name in set(journal.weights).difference(expected):
            if exists(self.folder / name) and not self._is_also_in(source, name):
                raise FileExistsError(
                    f"A save to {self.folder} was interrupted, and {name} has been written there "
                    f"since. To keep that, delete {self.path}. To get the interrupted save's "
                    "weights instead, remove the newer weight files."
                )

    def _is_also_in(self, source: Path, name: str) -> bool:
        """Return whether the folder and `source` have equal copies of the file `name`.

        Object stores rename by copying, so a kill can leave a file in both places.
        """
        paths = self.folder / name, source / name
        return all(map(os.path.isfile, paths)) and filecmp.cmp(*paths, shallow=False)

    def _move(self, names: list[str], source: Path, target: Path) -> None:
        for name in names:
            os.rename(source / name, make_subfolders(target, name))
        flush_folders(*_parents(target, names), *_parents(source, names))


def may_be_running(record: Path, changing: list[Path], is_locked: bool) -> bool:
    """Return whether the save that wrote the JSON file `record` may still be writing to `changing`.

    If the caller has acquired the lock, a save on the same machine has ended. Any other save counts
    as running until the paths have not changed for `QUIET_SECONDS`.
    """
    try:
        host = json.loads(record.read_bytes()).get("host")
        changed = max(os.stat(path).st_mtime for path in changing)
    except FileNotFoundError:
        return False
    is_over = is_locked and host == socket.gethostname()
    return not is_over and time.time() - changed < QUIET_SECONDS


def taken_over_error(folder: Path) -> FileNotFoundError:
    return FileNotFoundError(f"Another process has taken over the save to {folder}")


def exists(path: Path) -> bool:
    """Return whether `path` exists. Unlike `os.path.lexists`, raise if the disk fails."""
    try:
        os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def is_inside(name: str) -> bool:
    """Return whether `name` is a relative path that cannot lead out of its folder."""
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def _parents(root: Path, names: list[str]) -> list[Path]:
    return [root / parent for name in names for parent in PurePosixPath(name).parents]
