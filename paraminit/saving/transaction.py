"""The first rank's side of a save: lock the folder, stage the new files, and move them in.

Only the files of this save and the shards that the old index names are touched, and the folder is
never listed. `disk/journal.py` says how the files are exchanged.

Where files cannot be renamed, as on mountpoint-s3, they are written under their final names. That
is allowed only if none of them exists yet. A list of their sizes tells the next save whether they
are the remains of a killed one.
"""

import contextlib
import json
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from paraminit.disk.journal import Journal, Stage, exists, is_inside
from paraminit.disk.lock import locked
from paraminit.disk.writing import Access, NewFile, flush_folders, make_folders, write_file
from paraminit.errors import WeightsError
from paraminit.saving.files import SUFFIX
from paraminit.weights.folders import INDEX, read_index

_MARKER, _IN_PLACE = "begun", "in-place.json"
# A library's loader opens one of these first, and gives up without it.
_CONFIGS = ("config.json", "adapter_config.json")


class Destination(NamedTuple):
    """What a rank needs to know to write some of the files. Paths are relative to the folder."""

    marker: Path
    """A rank that sees this file sees the first rank's folder."""
    directory: Path
    access: dict[str, Access | None]

    def is_in(self, folder: Path) -> bool:
        return os.path.exists(folder / self.marker)

    def create(self, folder: Path, name: str) -> NewFile:
        path = folder / self.directory / name
        make_folders(path.parent, Access.of(folder))
        return NewFile(path, self.access[name])


class Transaction:
    """`sizes` names the weight files, which the ranks write. `companions` are all other files.

    The files named in `outdated` leave the folder together with the old weights.
    """

    def __init__(
        self,
        stage: Stage,
        stems: Collection[str],
        sizes: Mapping[str, int],
        companions: Mapping[str, bytes],
        outdated: Collection[str] = (),
    ) -> None:
        self._stage, self._folder, self._stems = stage, stage.folder, stems
        self._companions = dict(companions)
        self._sizes = {**sizes, **{name: len(data) for name, data in companions.items()}}
        self._outdated = [name for name in outdated if name not in self._sizes]
        self._is_in_place = False

    def begin(self) -> Destination:
        stage, old = self._stage, self._old_weights()
        if folders := [name for name in self._sizes if (self._folder / name).is_dir()]:
            raise IsADirectoryError(f"Cannot save {self._folder / folders[0]}: it is a folder.")
        make_folders(stage.new, Access.of(self._folder))
        write_file(marker := stage.path / _MARKER, b"")
        try:
            marker = marker.rename(marker.with_suffix(".renamed"))
        except OSError as error:
            self._write_in_place([*old, *self._outdated], error)
        # A new file is as private as the one that it replaces, even if that had another name.
        like_old_weights = Access.of(self._folder / old[0]) if old else None
        access = {
            name: Access.of(self._folder / name)
            or (like_old_weights if name.endswith(SUFFIX) else None)
            for name in self._sizes
        }
        directory = self._folder if self._is_in_place else stage.new
        return Destination(*(p.relative_to(self._folder) for p in (marker, directory)), access)

    def commit(self, destination: Destination) -> None:
        """Call it when all weight files are finished."""
        self._check_sizes(destination, self._sizes.keys() - self._companions.keys())
        for name in sorted(self._companions, key=self._arrival):
            with contextlib.closing(destination.create(self._folder, name)) as file:
                file.append(self._companions[name])
                file.finish()
        if self._is_in_place:
            flush_folders(*((self._folder / name).parent for name in self._sizes))
            return
        old = self._old_weights()
        others = (*self._sizes, *self._outdated)
        replaced = {*old, *(name for name in others if exists(self._folder / name))}
        weights = {*old, *self._entries(), *(n for n in self._sizes if n.endswith(SUFFIX))}
        outgoing = sorted(replaced, key=self._arrival, reverse=True)
        incoming = sorted(self._sizes, key=self._arrival)
        self._stage.commit(Journal(outgoing, incoming, sorted(weights)))

    def _write_in_place(self, old: list[str], cause: OSError) -> None:
        for name, data in list(self._companions.items()):
            if (path := self._folder / name).is_file() and path.read_bytes() == data:
                del self._companions[name], self._sizes[name]
        if taken := [*old, *(name for name in self._sizes if exists(self._folder / name))]:
            raise FileExistsError(
                f"Cannot replace {self._folder / taken[0]} safely, because files cannot be renamed "
                f"there ({cause.strerror or cause}). Save to a new folder."
            ) from cause
        write_file(self._stage.path / _IN_PLACE, json.dumps(self._sizes).encode())
        self._is_in_place = True

    def _check_sizes(self, destination: Destination, names: Collection[str]) -> None:
        for name in names:
            if _size_of(self._folder / destination.directory / name) != self._sizes[name]:
                raise OSError(
                    f"{name} was written for {self._folder}, but the first rank does not find all "
                    "of it. Another job is saving there, or the mount uploads files some time "
                    "after they are closed. Nothing was replaced."
                )

    def _entries(self) -> list[str]:
        """The names that a loader looks for: one file with all weights, or an index."""
        return [stem + ending for stem in self._stems for ending in (SUFFIX, SUFFIX + INDEX)]

    def _old_weights(self) -> list[str]:
        """The files of the earlier save that exist, shards first."""
        shards = []
        for index in (name for name in self._entries() if name.endswith(INDEX)):
            with contextlib.suppress(WeightsError):  # it is missing, or names no shards
                home = PurePosixPath(index).parent
                named = (name for name in read_index(self._folder / index) if "/" not in name)
                shards += [str(home / name) for name in named if name.endswith(SUFFIX)]
        paths = {name: self._folder / name for name in (*shards, *self._entries())}
        return [name for name, path in paths.items() if exists(path) and not path.is_dir()]

    def _arrival(self, name: str) -> tuple[bool, bool, bool, str]:
        """Shards come first. The files that make a folder load come last."""
        is_config = PurePosixPath(name).name in _CONFIGS
        return is_config, name in self._entries(), not name.endswith(SUFFIX), name


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Stage]:
    """An empty stage in the locked folder, after any interrupted save there has been cleared up."""
    with locked(folder):
        for stage in map(Stage.taken_over, Stage.all_in(folder)):
            stage.recover()
            _clear_away(stage)
        stage = Stage(folder)
        try:
            yield stage
        finally:
            with contextlib.suppress(OSError):
                _clear_away(stage)


def _clear_away(stage: Stage) -> None:
    """Delete the stage, and what its save wrote under final names if that is not whole."""
    try:
        sizes = json.loads((stage.path / _IN_PLACE).read_bytes())
    except (FileNotFoundError, ValueError):
        sizes = {}
    paths = {stage.folder / name: size for name, size in sizes.items() if is_inside(name)}
    if any(_size_of(path) != size for path, size in paths.items()):
        for path in filter(exists, paths):
            path.unlink()
    stage.discard()


def _size_of(path: Path) -> int | None:
    return path.stat().st_size if exists(path) else None
