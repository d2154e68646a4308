"""Notice a write to a file without keeping a descriptor of it, through Linux's inotify.

A file that has been removed, and that only a mapping keeps alive, can no longer be asked for its
modification time. A watch that was set earlier still tells whether anyone has written to the file.
All watches of a process share one descriptor.
"""

import contextlib
import ctypes
import functools
import os
import struct
import threading
import weakref
from pathlib import Path

_IN_MODIFY, _IN_CLOSE_WRITE, _IN_ONESHOT = 0x2, 0x8, 0x80000000
# A write through a mapping is reported only when the writer closes the file.
_EVENTS = _IN_MODIFY | _IN_CLOSE_WRITE | _IN_ONESHOT
# This is `struct inotify_event`, which starts with the watch's number. An event about a watched
# file is not followed by a name, so all events have this size.
_EVENT = struct.Struct("iIII")
_EVENTS_WERE_LOST = -1


class Watch:
    """An inotify watch on one file, which fires at the first write."""

    def __init__(self, queue: "_Queue", number: int) -> None:
        self._queue, self._number, self.has_fired = queue, number, False

    @staticmethod
    def of(descriptor: int) -> "Watch | None":
        """Watch an open file. Return None if the system has no inotify, or no watches left."""
        return _queue_of(os.getpid()).add(descriptor)

    def proves_unchanged(self) -> bool:
        """Return whether it is certain that the file was not written to while watched."""
        # A forked process must not take the events that its parent is waiting for.
        if self._queue.process != os.getpid():
            return self._queue.has(self._number)
        self._queue.read_events()
        return not self.has_fired


class _Queue:
    """The inotify descriptor of one process, and the watches that report to it."""

    def __init__(self, process: int) -> None:
        self.process, self._libc, self._lock = process, ctypes.CDLL(None), threading.RLock()
        self._watches: weakref.WeakValueDictionary[int, Watch] = weakref.WeakValueDictionary()
        self._descriptor = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)

    def add(self, descriptor: int) -> Watch | None:
        path, mask = f"/proc/self/fd/{descriptor}".encode(), ctypes.c_uint32(_EVENTS)
        with self._lock:
            if (number := self._libc.inotify_add_watch(self._descriptor, path, mask)) < 0:
                return None
            # A file that is watched already keeps its number.
            if (watch := self._watches.get(number)) is None:
                watch = self._watches[number] = Watch(self, number)
                weakref.finalize(watch, self._remove, number).atexit = False  # type: ignore[misc]
            return watch

    def has(self, number: int) -> bool:
        """Return whether a watch still exists, which means that it has not fired.

        This consumes no event, but reads the list of all watches, so it is slower than
        `read_events`.
        """
        return f" wd:{number:x} " in Path(f"/proc/self/fdinfo/{self._descriptor}").read_text()

    def read_events(self) -> None:
        """Mark the watches that have fired. If the queue has overflowed, mark all watches."""
        with self._lock, contextlib.suppress(BlockingIOError):
            while events := os.read(self._descriptor, 256 * _EVENT.size):
                for number, *_ in _EVENT.iter_unpack(events):
                    fired = list(self._watches) if number == _EVENTS_WERE_LOST else [number]
                    for watch_number in fired:
                        if watch := self._watches.get(watch_number):
                            watch.has_fired = True

    def _remove(self, number: int) -> None:
        if self.process == os.getpid():
            self._libc.inotify_rm_watch(self._descriptor, number)
            self.read_events()  # removing is an event too, and the queue is limited


_queue_of = functools.cache(_Queue)
