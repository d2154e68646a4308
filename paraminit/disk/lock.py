"""The lock that lets one process at a time change a folder's save.

It is a `flock` on a file in the folder's work area, so the system releases it when its holder is
killed. The holder deletes the file at the end, to leave nothing in the folder. A waiting process
may then get the lock of a deleted file, so it checks afterwards that the file still has its name.
"""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from paraminit.base import interrupts
from paraminit.disk.writing import Access, make_folders

WORK_AREA = ".paraminit-save"
# Less than NCCL's default timeout, after which the ranks that wait for this one would be killed.
PATIENCE_SECONDS = 300
_POLL_SECONDS = 0.05
_MAX_MISSES = 20
logger = logging.getLogger("paraminit")
_held: set[tuple[Path, int]] = set()


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[bool]:
    """Creates `folder` if it is missing, and removes it if it stays empty.

    Gives False if the file system has no locks. True may still mean one for this machine alone.
    """
    if (holder := (folder, threading.get_ident())) in _held:
        raise RuntimeError(
            f"This thread is saving to {folder} already. In a signal handler, set a flag or save "
            "to another folder."
        )
    area, created = folder / WORK_AREA, list[Path]()
    with contextlib.ExitStack() as stack:
        stack.callback(_remove_if_empty, area, created)
        descriptor, is_locked = _wait_for_lock(area, created)
        if descriptor is not None:
            stack.callback(_release, area / "lock", descriptor)
        _held.add(holder)
        stack.callback(_held.remove, holder)
        yield is_locked


def _wait_for_lock(area: Path, created: list[Path]) -> tuple[int | None, bool]:
    deadline, has_said_so, misses = time.monotonic() + PATIENCE_SECONDS, False, 0
    while True:
        try:
            created += make_folders(area.parent)
            if area.is_symlink():
                raise OSError(f"{area} is a link, where paraminit needs a folder. Remove it.")
            make_folders(area, Access.of(area.parent))
            return _lock(area / "lock")
        except FileNotFoundError:  # the last holder has just removed the work area
            if (misses := misses + 1) > _MAX_MISSES:
                raise
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"Another process has been saving to {area.parent} for {PATIENCE_SECONDS} "
                    "seconds. Give each job a folder of its own."
                ) from None
            if not has_said_so:
                logger.warning(f"Waiting for another process to finish saving to {area.parent}.")
            has_said_so, misses = True, 0
        time.sleep(_POLL_SECONDS)
        interrupts.check()


def _lock(path: Path) -> tuple[int | None, bool]:
    """The open file, and whether it is locked. Raises `BlockingIOError` if the lock is taken."""
    import fcntl

    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    except FileNotFoundError:
        raise
    except OSError:  # an object-store mount cannot open an existing file for writing
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
        except OSError:
            return None, False
    try:
        if access := Access.of(path.parent):
            access._replace(mode=access.mode & 0o666).grant(descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.path.samestat(os.fstat(descriptor), os.stat(path)):
            raise BlockingIOError
    except (BlockingIOError, FileNotFoundError, KeyboardInterrupt):
        os.close(descriptor)
        raise
    except OSError:  # Lustre has no locks unless it is mounted with them
        return descriptor, False
    return descriptor, True


def _release(path: Path, descriptor: int) -> None:
    try:
        os.unlink(path)
        is_removed = True
    except OSError:  # some mounts cannot remove a file while it is open
        is_removed = False
    with contextlib.suppress(OSError):
        os.close(descriptor)
        if not is_removed:
            os.unlink(path)


def _remove_if_empty(area: Path, created: list[Path]) -> None:
    for folder in (area, *reversed(created)):
        with contextlib.suppress(OSError):
            folder.rmdir()
