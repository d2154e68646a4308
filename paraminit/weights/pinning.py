"""Keep a file's bytes readable for as long as a lazy tensor needs them.

Plain code is done with a file when its load returns, so scripts feel free to delete it, save over
it, or point a link elsewhere. A `Pin` therefore refers to the file itself, and not to its name:

- It keeps a descriptor open, which outlasts removing, renaming and replacing the file.
- When descriptors run short, it maps one page of the file instead. That keeps the file alive
  too, and does not count towards `ulimit -n`. If the file is removed, `mremap` makes a second
  mapping of the whole file from that page, and a `Watch` says whether the file was changed.
- Before this process rewrites the file in place, the pin moves to a nameless copy.

Only another process that rewrites the file in place can change the bytes. Each read checks that.
"""

import contextlib
import ctypes
import functools
import gc
import io
import mmap
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from paraminit.weights.overwrites import watch_overwrites
from paraminit.weights.watching import Watch

# Pins use descriptors only below this number. `select` fails on descriptors from 1,024 on, so the
# script needs free numbers well below that.
MAX_DESCRIPTOR = 512
_COPY_BYTES = 8 << 20
_MREMAP_MAYMOVE, _MAP_FAILED = 1, ctypes.c_void_p(-1).value


class FileChanged(OSError):
    """The pinned file was rewritten in place before it was read."""

    def __init__(self) -> None:
        super().__init__(
            "another process, or native code, changed the file after it was opened and before it "
            "was read. Load it again, or have the writer make a new file and rename it"
        )


class FileLost(OSError):
    """The pinned file has lost its name, and cannot be read or checked without it."""

    def __init__(self) -> None:
        super().__init__(
            "the file was removed or replaced before it was read, and the system's limits did not "
            "allow holding on to it. Raise `ulimit -n`, or leave the file in place"
        )


class Version(NamedTuple):
    """Identifies one file on this machine at one time. The first two fields identify the file."""

    device: int
    inode: int
    size: int
    modified_ns: int

    @staticmethod
    def of(status: os.stat_result) -> "Version":
        return Version(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)


class Stream(io.RawIOBase):
    """A file object for `size` bytes of a descriptor, from `start` on.

    Each stream has its own position, so threads may share the descriptor.
    """

    def __init__(self, descriptor: int, size: int, start: int = 0) -> None:
        self._descriptor, self._size, self._start, self._position = descriptor, size, start, 0

    def read_at(self, memory: memoryview, position: int) -> int:
        """Read from `position` until `memory` is full or the file ends. Return the bytes read."""
        done, wanted = 0, min(len(memory), self._size - position)
        while done < wanted:
            count = os.preadv(
                self._descriptor, [memory[done:wanted]], self._start + position + done
            )
            if not count:
                break
            done += count
        return done

    def allow_read_ahead(self, is_allowed: bool) -> None:
        if hasattr(os, "posix_fadvise"):
            advice = os.POSIX_FADV_NORMAL if is_allowed else os.POSIX_FADV_RANDOM
            os.posix_fadvise(self._descriptor, 0, 0, advice)

    def readinto(self, buffer: Any) -> int:
        done = self.read_at(memoryview(buffer).cast("B"), self._position)
        self._position += done
        return done

    def readall(self) -> bytes:
        return self.read(max(self._size - self._position, 0)) or b""

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("it is truncated or damaged")
        self._position = position
        return position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


class Pin:
    """Keeps one version of one file readable. `Pin.of` gives all its readers the same pin."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self.version = Version.of(os.fstat(file.fileno()))
        self._path, self._handle = path, _handle_for(file, path)
        weakref.finalize(self, watch_overwrites(_before_overwrite)).atexit = False  # type: ignore[misc]

    @staticmethod
    def of(path: Path) -> "Pin":
        with io.FileIO(path) as file:
            version = Version.of(os.fstat(file.fileno()))
            return _pins.get(version) or _pins.setdefault(version, Pin(path.resolve(), file))

    def open(self) -> contextlib.AbstractContextManager[Stream]:
        """Open the pinned bytes. The end of the `with` block raises if the file has changed."""
        return self._handle.open()

    def move_to_copy(self) -> None:
        """Copy the bytes to a nameless file, and read from that copy from now on."""
        # The copy goes beside the file, since the temporary folder may be too small for it.
        folder = self._path.parent if os.access(self._path.parent, os.W_OK) else None
        with self.open() as stream, tempfile.TemporaryFile(dir=folder) as copy:
            stream.allow_read_ahead(True)
            shutil.copyfileobj(stream, copy, _COPY_BYTES)
            copy.flush()
            handle = _handle_for(copy, None)
        self._handle = handle


_pins: "weakref.WeakValueDictionary[Version, Pin]" = weakref.WeakValueDictionary()


def _before_overwrite(path: Any) -> None:
    """Move each pin of the file at `path` to a copy, since the file is about to be written."""
    try:
        version = Version.of(os.stat(path))
    except (OSError, ValueError, TypeError):  # a new file, or an argument that the caller rejects
        return
    versions = {pin.version for pin in _pins_of(version)}
    # Unreachable tensors need no copy, so collect them first. Skip that for a small, unchanged
    # file, where the copy takes less time than the collection.
    if versions and (version.size > _COPY_BYTES or versions != {version}):
        gc.collect()
    for pin in _pins_of(version):
        try:
            pin.move_to_copy()
        except OSError as error:
            raise OSError(
                f"Lazy tensors still read from {path}, and it could not be copied before being "
                f"overwritten ({error.strerror or error}). Save under another name."
            ) from error
        _pins.pop(pin.version, None)


def _pins_of(file: Version) -> list[Pin]:
    """Return the pins of all versions of a file.

    Older versions count too, since their tensors may be about to be saved over the file.
    """
    pins = [ref() for ref in _pins.valuerefs()]
    return [pin for pin in pins if pin and pin.version[:2] == file[:2]]


def _handle_for(file: IO[bytes], path: Path | None) -> "_ByDescriptor | _ByMapping":
    """Keep `file` alive by a descriptor or, if descriptors are scarce, by a mapping.

    `path` leads to `file`, and is None for a nameless file.
    """
    # A new descriptor gets the lowest free number, so its number tells how many are in use.
    opened = _ByDescriptor(file)
    if opened.descriptor < min(os.sysconf("SC_OPEN_MAX") // 2, MAX_DESCRIPTOR):
        return opened
    mapped = _ByMapping(file, path)
    return mapped if mapped.address or path else opened


class _ByDescriptor:
    """Keeps a file alive with an open descriptor."""

    def __init__(self, file: IO[bytes]) -> None:
        self._version = Version.of(os.fstat(file.fileno()))
        self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor).atexit = False  # type: ignore[misc]

    @contextlib.contextmanager
    def open(self) -> Iterator[Stream]:
        with contextlib.ExitStack() as stack:
            descriptor = self.descriptor
            # Open the file anew: the read-ahead setting belongs to an open file, so threads that
            # shared one would change it for each other.
            with contextlib.suppress(OSError):
                descriptor = stack.enter_context(io.FileIO(f"/proc/self/fd/{descriptor}")).fileno()
            yield stack.enter_context(_unchanged(descriptor, self._version))


class _ByMapping:
    """Keeps a file alive by mapping one page of it, which uses no descriptor.

    `address` is None if the file could not be mapped. Then it can be reached only by its name.
    """

    def __init__(self, file: IO[bytes], path: Path | None) -> None:
        self._version, self._path = Version.of(os.fstat(file.fileno())), path
        self.address = _map_one_page(file.fileno())
        self._watch = Watch.of(file.fileno()) if self.address and path else None
        if self.address:
            unmap = weakref.finalize(self, _libc().munmap, self.address, mmap.PAGESIZE)
            unmap.atexit = False  # type: ignore[misc]

    @contextlib.contextmanager
    def open(self) -> Iterator[Stream]:
        with contextlib.ExitStack() as stack:
            if (descriptor := self._open_by_name(stack)) is not None:
                yield stack.enter_context(_unchanged(descriptor, self._version))
                return
            size = self._version.size
            address = self.address and _libc().mremap(self.address, 0, size, _MREMAP_MAYMOVE)
            if not address or address == _MAP_FAILED:
                raise FileLost
            stack.callback(_libc().munmap, address, size)
            # Reading the mapping as a file gives an error where a plain access would crash.
            memory = stack.enter_context(io.FileIO("/proc/self/mem"))
            yield Stream(memory.fileno(), size, address)
            if self._path is None:  # nobody else can reach a nameless copy
                return
            if self._watch is None:
                raise FileLost
            if not self._watch.proves_unchanged():
                raise FileChanged

    def _open_by_name(self, stack: contextlib.ExitStack) -> int | None:
        """Open the file and return the descriptor, or None if no name leads to it any more."""
        for name in self._names():
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                descriptor = stack.enter_context(io.FileIO(name)).fileno()
                if Version.of(os.fstat(descriptor))[:2] == self._version[:2]:
                    return descriptor
        return None

    def _names(self) -> Iterator[Path]:
        """Yield the name that the file had, and then the name that Linux says it has now."""
        if self._path is None:
            return
        yield self._path
        if self.address:
            end = self.address + mmap.PAGESIZE
            with contextlib.suppress(OSError):
                yield Path(os.readlink(f"/proc/self/map_files/{self.address:x}-{end:x}"))


@contextlib.contextmanager
def _unchanged(descriptor: int, version: Version) -> Iterator[Stream]:
    """Yield a stream, and raise afterwards if the file's size or modification time has changed."""
    yield Stream(descriptor, version.size)
    status = os.fstat(descriptor)
    if (status.st_size, status.st_mtime_ns) != (version.size, version.modified_ns):
        raise FileChanged


def _map_one_page(descriptor: int) -> int | None:
    """Map a file's first page and return the address, or None if that is impossible.

    Python's `mmap` would keep a descriptor of its own, so this calls the C library.
    """
    if sys.platform != "linux":
        return None
    address = _libc().mmap(None, mmap.PAGESIZE, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    return None if address == _MAP_FAILED else address


@functools.cache
def _libc() -> ctypes.CDLL:
    libc, region = ctypes.CDLL(None), (ctypes.c_void_p, ctypes.c_size_t)
    libc.mmap.argtypes = (*region, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    libc.munmap.argtypes, libc.mremap.argtypes = region, (*region, ctypes.c_size_t, ctypes.c_int)
    libc.mmap.restype = libc.mremap.restype = ctypes.c_void_p
    return libc
