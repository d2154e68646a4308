"""A folder that is written on the side, and then takes the place of the old one in one step."""

import ctypes
import glob
import os
import re
import secrets
import shutil
import time
from collections.abc import Collection
from pathlib import Path

from paraminit.weights.files import keep_open

_MARK = ".saving-"
_PATIENCE_SECONDS = 5  # for a network file system to show what another node has made
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_WEIGHTS = re.compile(r"(.*?)(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def begin(folder: Path) -> str:
    """On the first rank: make the staging folder. Returns its path from `folder`'s parent."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"Cannot save to {folder}, which is a file. Name a folder.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Files cannot be renamed from one mount to another.
    is_fixed = folder.exists() and (_is_mount(folder) or not os.access(folder.parent, os.W_OK))
    home, name = folder if is_fixed else folder.parent, f".{folder.name}{_MARK}"
    for killed in home.glob(f"{glob.escape(name)}*"):
        shutil.rmtree(killed, ignore_errors=True)
    (staging := home / f"{name}{secrets.token_hex(8)}").mkdir()
    return str(staging.relative_to(folder.parent))


def find(folder: Path, name: str) -> Path:
    """On every rank: the folder that `begin` made."""
    staging, deadline = folder.parent / name, time.monotonic() + _PATIENCE_SECONDS
    while not staging.is_dir() and time.monotonic() < deadline:
        time.sleep(0.1)
    if not (staging.is_dir() and staging.name.startswith(f".{folder.name}{_MARK}")):
        raise FileNotFoundError(
            f"This rank's {folder} is not the folder that the first rank sees. Each rank writes "
            "its own part of the files, so pass one folder, on a file system that all ranks share."
        )
    keep_open(folder)
    return staging


def commit(staging: Path, folder: Path, stems: Collection[str]) -> None:
    """Replace the weights called `stems` and whatever else was written. Other files are kept."""
    new = {path.relative_to(staging) for path in staging.rglob("*") if path.is_file()}
    _flush(*staging.rglob("*"), staging)
    if not folder.exists():
        staging.rename(folder)
    else:
        old = [path for stem in stems for path in _weight_files(folder, stem)]
        if staging.parent == folder or not _swapped(staging, folder, new | set(old)):
            _move_in(staging, folder, new, old)
        shutil.rmtree(staging, ignore_errors=True)
    _flush(folder, folder.parent)


def _weight_files(folder: Path, stem: str) -> list[Path]:
    paths = (path.relative_to(folder) for path in folder.glob(f"{glob.escape(stem)}*"))
    return [p for p in paths if (found := _WEIGHTS.fullmatch(p.as_posix())) and found[1] == stem]


def _swapped(staging: Path, folder: Path, replaced: set[Path]) -> bool:
    """Link the other files into `staging`, and exchange the two folders, if the system can."""
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)

    def outdated(home: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(home, name).relative_to(folder) in replaced]

    if exchange is None:
        return False
    try:
        shutil.copytree(folder, staging, True, outdated, os.link, dirs_exist_ok=True)
    except OSError:
        return False
    _flush(staging)
    paths = (_AT_FDCWD, os.fsencode(staging), _AT_FDCWD, os.fsencode(folder))
    return exchange(*paths, _RENAME_EXCHANGE) == 0


def _move_in(staging: Path, folder: Path, new: set[Path], old: list[Path]) -> None:
    """File by file. A reader starts from the index, which goes first and comes last.

    So old and new weights are never read together, and both are on the disk until the end.
    """

    def is_start(path: Path) -> bool:
        return (found := _WEIGHTS.fullmatch(path.name)) is not None and not found[2]

    aside = staging / ".previous"
    outgoing = sorted({*old, *(p for p in new if os.path.lexists(folder / p))}, key=is_start)
    moves = [(folder / path, aside / path) for path in reversed(outgoing)]
    moves += [(staging / path, folder / path) for path in sorted(new, key=is_start)]
    done = []
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            done.append((source.rename(target), source))
    except BaseException:
        for target, source in reversed(done):
            target.rename(source)
        raise


def _is_mount(folder: Path) -> bool:
    """`os.path.ismount` misses a bind mount of the same disk, as containers have."""
    table = Path("/proc/self/mountinfo")
    lines = table.read_text(errors="replace").splitlines() if table.exists() else []
    name = str(folder).replace(" ", r"\040")
    return folder.is_mount() or any(line.split()[4] == name for line in lines)


def _flush(*paths: Path) -> None:
    """Without this, a power cut could keep the rename and lose the files."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
