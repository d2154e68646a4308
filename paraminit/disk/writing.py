"""Create a file and write it from start to end, which is all that object-store mounts allow."""

import contextlib
import errno
import os
import stat
from pathlib import Path
from typing import NamedTuple

# `append` starts the write-back of the page cache only up to a multiple of this size. A half-filled
# page would go to the disk twice, and delay the write that fills it.
_LARGEST_PAGE = 2 << 20
# Each write asks the system to free the cached pages of this many bytes before it.
_FREED_BEHIND = 256 << 20


class Access(NamedTuple):
    """The permissions, owner and group of a file or a folder."""

    mode: int
    user: int
    group: int

    @staticmethod
    def of(path: Path) -> "Access | None":
        try:
            status = os.stat(path)
        except OSError:
            return None
        return Access(stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid)

    def grant(self, target: Path | int) -> None:
        """Give a path or descriptor this access, as far as this user and the file system can.

        Only root can give a file to another user.
        """
        for user, group in ((-1, self.group), (self.user, -1)):
            with contextlib.suppress(OSError):
                os.chown(target, user, group)
        # A chmod by a user outside the group would clear the setgid bit, which passes the folder's
        # group on to new files.
        is_outsider = os.geteuid() != 0 and self.group not in (os.getegid(), *os.getgroups())
        if not (is_outsider and self.mode & stat.S_ISGID):
            with contextlib.suppress(OSError):
                os.chmod(target, self.mode)


class NewFile:
    """A file that is created here and only appended to. It is on the disk after `finish`."""

    def __init__(self, path: Path, access: Access | None = None) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        self._descriptor: int | None = os.open(path, flags, access.mode if access else 0o666)
        self.path, self.size = path, 0
        if access:
            access.grant(self._descriptor)

    def append(self, data: bytes | memoryview) -> None:
        assert self._descriptor is not None
        start, rest = self.size, memoryview(data)
        while rest:
            written = os.pwrite(self._descriptor, rest, self.size)
            rest, self.size = rest[written:], self.size + written
        end = self.size - self.size % _LARGEST_PAGE
        if end > start and hasattr(os, "posix_fadvise"):
            # This starts the write-back, so that the disk works while the next data is made. It
            # also frees the earlier pages that have reached the disk, for the next writes to reuse.
            begin = max(start - start % _LARGEST_PAGE - _FREED_BEHIND, 0)
            with contextlib.suppress(OSError):  # it is only a hint
                os.posix_fadvise(self._descriptor, begin, end - begin, os.POSIX_FADV_DONTNEED)

    def finish(self, *, flush: bool = True) -> None:
        """Flush and close the file. Network file systems may report a failed write only here."""
        assert self._descriptor is not None
        if flush:
            os.fsync(self._descriptor)
        descriptor, self._descriptor = self._descriptor, None
        os.close(descriptor)

    def close(self) -> None:
        """Close the file without flushing it or raising. Do nothing if it is closed already."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(descriptor)


def write_file(path: Path, data: bytes) -> None:
    with contextlib.closing(NewFile(path)) as file:
        file.append(data)
        file.finish()


def make_folders(path: Path, access: Access | None = None) -> list[Path]:
    """Create `path` and its missing parents. Return the created folders, outermost first."""
    if path.is_dir():
        return []
    created = make_folders(path.parent, access)
    try:
        path.mkdir()
    except FileExistsError:
        if not path.is_dir():
            raise NotADirectoryError(f"Cannot save to {path}, which is a file.") from None
        return created
    if access:
        access.grant(path)
    return [*created, path]


def make_subfolders(root: Path, name: str) -> Path:
    """Create the folders between `root` and its file `name`, and return the file's path.

    `root` itself is never created: if it is gone, another process has taken over the save.
    """
    for parent in reversed(Path(name).parents[:-1]):
        with contextlib.suppress(FileExistsError):
            (root / parent).mkdir()
            if access := Access.of(root):
                access.grant(root / parent)
    return root / name


def flush_folders(*folders: Path) -> None:
    """Call `fsync` on each folder, so that a power cut cannot reorder changes to its entries."""
    for folder in dict.fromkeys(folders):
        try:
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            # Only these errors mean lost data. Any other says that the folder cannot be opened, or
            # that its file system does not flush folders.
            if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
                raise
