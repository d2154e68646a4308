"""The lock that lets one process at a time change a folder's save.

The lock is a `flock` on a file in the folder's work area, so the system releases it when its owner
is killed. The owner deletes the file at the end, to leave nothing in the folder. A waiting process
may then acquire the lock of a deleted file, so it checks afterwards that the file still has its
name.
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
# This is less than NCCL's default timeout, which would kill the ranks that wait for this rank.
PATIENCE_SECONDS = 300
_POLL_SECONDS = 0.05
_MAX_MISSES = 20
logger = logging.getLogger("paraminit")
_acquired: set[tuple[Path, int]] = set()


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[bool]:
    """Acquire the folder's lock for the `with` block, and yield whether locking worked.

    This yields False if the file system has no locks. Even with True, the lock may exclude only
    processes on this machine. A missing `folder` is created, and removed again if it stays empty.
    """
    if (owner := (folder, threading.get_ident())) in _acquired:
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
        _acquired.add(owner)
        stack.callback(_acquired.remove, owner)
        yield is_locked


def _wait_for_lock(area: Path, created: list[Path]) -> tuple[int | None, bool]:
    """Retry `_lock` until the lock is free. Append the folders that this makes to `created`."""
    deadline, has_warned, misses = time.monotonic() + PATIENCE_SECONDS, False, 0
    while True:
        try:
            created += make_folders(area.parent)
            if area.is_symlink():
                raise OSError(f"{area} is a link, where paraminit needs a folder. Remove it.")
            make_folders(area, Access.of(area.parent))
            return _lock(area / "lock")
        except FileNotFoundError:  # the last owner has just removed the work area
            if (misses := misses + 1) > _MAX_MISSES:
                raise
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"Another process has been saving to {area.parent} for {PATIENCE_SECONDS} "
                    "seconds. Give each job a folder of its own."
                ) from None
            if not has_warned:
                logger.warning(f"Waiting for another process to finish saving to {area.parent}.")
            has_warned, misses = True, 0
        time.sleep(_POLL_SECONDS)
        interrupts.check()


def _lock(path: Path) -> tuple[int | None, bool]:
    """Try once to lock `path`. Return its descriptor, or None, and whether it is locked.

    Raise `BlockingIOError` if another process has the lock.
    """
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
