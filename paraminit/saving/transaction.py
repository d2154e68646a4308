"""The first rank's side of a save: lock the folder, stage the new files, and move them in.

Only the files of this save, the earlier save's weights files and the `outdated` files are touched,
and the folder is never listed. `disk/journal.py` says how the files are exchanged.

Where files cannot be renamed, a folder without an earlier save is written by `disk/in_place.py`.
"""

import contextlib
import os
import stat
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from paraminit.disk import in_place
from paraminit.disk.journal import Journal, StagingFolder, exists, taken_over_error
from paraminit.disk.lock import locked
from paraminit.disk.recovery import recover
from paraminit.disk.writing import Access, NewFile, make_subfolders, write_file
from paraminit.errors import WeightsError
from paraminit.saving.files import SUFFIX, TensorFile
from paraminit.weights.folders import INDEX, read_index

# A library's loader opens one of these first, and gives up without it.
_CONFIGS = ("config.json", "adapter_config.json")


class Destination(NamedTuple):
    """Tells the writers where and how to create their files. Paths are relative to the folder."""

    marker: Path
    """A rank that sees this file sees the first rank's folder."""
    directory: Path
    access: dict[str, Access | None]

    def is_in(self, folder: Path) -> bool:
        """Return whether `folder`, as this rank sees it, is the first rank's folder."""
        return os.path.exists(folder / self.marker)

    def create(self, folder: Path, name: str) -> NewFile:
        return NewFile(make_subfolders(folder / self.directory, name), self.access[name])


class Transaction:
    """Replaces a folder's earlier save with a new save, completely or not at all.

    The ranks write the weights `files` between `begin` and `commit`. `companions` has the bytes of
    all other files. The files named in `outdated` are removed together with the old weights.
    """

    def __init__(
        self,
        stage: StagingFolder,
        stems: Collection[str],
        files: Collection[TensorFile],
        companions: Mapping[str, bytes],
        outdated: Collection[str] = (),
    ) -> None:
        self._stage, self._folder, self._stems = stage, stage.folder, stems
        self._files = {file.name: file for file in files}
        self._companions = {
            name: companions[name] for name in sorted(companions, key=self._arrival_order)
        }
        self._names = [*self._files, *companions]
        self._outdated = [name for name in outdated if name not in self._names]
        self._is_in_place = False

    def begin(self) -> Destination:
        """Check that the old files may be replaced, and return where the ranks should write."""
        stage, old = self._stage, self._old_weights()
        for name in (*old, *self._names, *self._outdated):
            _check_may_replace(self._folder / name)
        for home in {(self._folder / name).parent for name in self._names}:
            if home.is_dir() and home.stat().st_dev != self._folder.stat().st_dev:
                raise OSError(
                    f"Cannot save to {home} together with {self._folder}, because it is on another "
                    "volume. Save to a folder that lies on one volume."
                )
        write_file(probe := stage.marker.with_suffix(".new"), b"")
        try:
            probe.rename(stage.marker)
        except FileNotFoundError:
            raise
        except OSError as error:
            write_file(stage.marker, b"")
            self._begin_in_place([*old, *self._outdated], error)
        # A new file is as private as the one that it replaces, even if that had another name.
        like_old_weights = _access_after(self._folder / old[0]) if old else None
        access = {
            name: _access_after(self._folder / name)
            or (like_old_weights if name in self._files else None)
            for name in self._names
        }
        paths = stage.marker, self._folder if self._is_in_place else stage.new
        marker, directory = (path.relative_to(self._folder) for path in paths)
        return Destination(marker, directory, access)

    def commit(self, destination: Destination) -> None:
        """Write the companions, and move the new files in. All weights files must be finished."""
        self._check_files(destination)
        if self._is_in_place:
            in_place.finish(self._stage)
            return
        for name, data in self._companions.items():
            with contextlib.closing(destination.create(self._folder, name)) as file:
                file.append(data)
                file.finish()
        old = self._old_weights()
        others = (*self._names, *self._outdated)
        replaced = {*old, *(name for name in others if exists(self._folder / name))}
        outgoing = sorted(replaced, key=self._arrival_order, reverse=True)
        incoming = sorted(self._names, key=self._arrival_order)
        weights = sorted({*old, *self._entries(), *self._files})
        self._stage.commit(Journal(outgoing, incoming, weights))

    def _begin_in_place(self, old: list[str], cause: OSError) -> None:
        """Prepare to write into a folder without renames. Raise if a file is in the way."""
        companions = {
            name: data
            for name, data in self._companions.items()
            if not ((path := self._folder / name).is_file() and path.read_bytes() == data)
        }
        if taken := [*old, *(n for n in (*self._files, *companions) if exists(self._folder / n))]:
            raise FileExistsError(
                f"Cannot replace {self._folder / taken[0]} safely, because files cannot be renamed "
                f"there ({cause.strerror or cause}). Save to a new folder."
            ) from cause
        weights = {
            n: in_place.Weights.of(file.header, file.size) for n, file in self._files.items()
        }
        in_place.begin(self._stage, weights, companions, set(self._entries()) - set(self._names))
        self._is_in_place = True

    def _check_files(self, destination: Destination) -> None:
        if not destination.is_in(self._folder):
            raise taken_over_error(self._folder)
        for name, file in self._files.items():
            path = self._folder / destination.directory / name
            if not exists(path) or path.stat().st_size != file.size:
                raise OSError(
                    f"{name} was written for {self._folder}, but the first rank does not find all "
                    "of it. The mount may upload files some time after they are closed. Nothing "
                    "was replaced."
                )

    def _entries(self) -> list[str]:
        """Return the names that a loader looks for: one file with all weights, or an index."""
        return [stem + ending for stem in self._stems for ending in (SUFFIX, SUFFIX + INDEX)]

    def _old_weights(self) -> list[str]:
        """Return the earlier save's weights files that still exist, shard files first."""
        shards = []
        for index in self._entries():
            if not index.endswith(INDEX):
                continue
            home = PurePosixPath(index).parent
            shards += [str(home / name) for name in _shards_named_by(self._folder / index)]
        paths = {name: self._folder / name for name in (*shards, *self._entries())}
        return [name for name, path in paths.items() if exists(path) and not path.is_dir()]

    def _arrival_order(self, name: str) -> tuple[bool, bool, bool, str]:
        """Return a sort key: shard files first, and the files that make a folder load last."""
        is_config = PurePosixPath(name).name in _CONFIGS
        return is_config, name in self._entries(), not name.endswith(SUFFIX), name


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[StagingFolder]:
    """Lock `folder`, recover any interrupted save in it, and yield an empty staging folder."""
    with locked(folder):
        _clear_up(folder)  # first, since a killed save's files may fill the disk
        stage = StagingFolder(folder)
        try:
            stage.create()
            # Without locks, another save may be starting too. Both saves look again after creating
            # their stages, so at least one finds the other's stage and takes it over.
            _clear_up(folder, spared=stage)
            yield stage
        finally:
            with contextlib.suppress(OSError):
                if exists(stage.marker):
                    in_place.undo(stage)
                stage.discard()


def _clear_up(folder: Path, spared: StagingFolder | None = None) -> None:
    for stage in StagingFolder.take_over_all_in(folder, spared):
        recover(stage)


def _shards_named_by(index: Path) -> list[str]:
    try:
        names = read_index(index) if exists(index) else {}
    except WeightsError as error:
        if isinstance(error.__cause__, OSError):
            raise error.__cause__ from None
        return []  # a damaged index is replaced, and the files that it may have meant stay
    return [name for name in names if "/" not in name and name.endswith(SUFFIX)]


def _check_may_replace(path: Path) -> None:
    """Raise if `path` could not be overwritten. A rename alone would ignore write protection."""
    if path.is_dir():
        raise IsADirectoryError(f"Cannot save {path}: it is a folder.")
    if exists(path) and not (os.lstat(path).st_mode & 0o222 or os.access(path, os.W_OK)):
        raise PermissionError(f"Cannot replace {path}: it is write-protected.")


def _access_after(path: Path) -> Access | None:
    """Return the permissions for the file that replaces `path`, or None if there is no such file.

    A link may lead to a read-only cache, so its replacement is made writable by its owner.
    """
    access = Access.of(path)
    if access and path.is_symlink():
        return access._replace(mode=access.mode | stat.S_IWUSR)
    return access
