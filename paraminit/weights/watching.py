"""Notice a write to a file without keeping a descriptor of it, through Linux's inotify.

A file that has been removed, and that only a mapping holds, can no longer be asked for its time of
modification. A watch that was set earlier still tells whether anyone has written to it. All watches
of a process share one descriptor.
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
# The watch's number comes first. An event about a file has no name behind it.
_EVENT = struct.Struct("iIII")
_EVENTS_WERE_LOST = -1


class Watch:
    def __init__(self, queue: "_Queue", number: int) -> None:
        self._queue, self._number, self.has_fired = queue, number, False

    @staticmethod
    def of(descriptor: int) -> "Watch | None":
        """None if the system has no watches, or none left."""
        return _queue_of(os.getpid()).add(descriptor)

    def proves_unchanged(self) -> bool:
        # A forked process must not take the events that its parent is waiting for.
        if self._queue.process != os.getpid():
            return self._queue.has(self._number)
        self._queue.read_events()
        return not self.has_fired


class _Queue:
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
        """A watch ends when it fires. This reads the list of all watches, so it is slower."""
        return f" wd:{number:x} " in Path(f"/proc/self/fdinfo/{self._descriptor}").read_text()

    def read_events(self) -> None:
        with self._lock, contextlib.suppress(BlockingIOError):
            while events := os.read(self._descriptor, 256 * _EVENT.size):
                for number, *_ in _EVENT.iter_unpack(events):
                    for each in list(self._watches) if number == _EVENTS_WERE_LOST else [number]:
                        if watch := self._watches.get(each):
                            watch.has_fired = True

    def _remove(self, number: int) -> None:
        if self.process == os.getpid():
            self._libc.inotify_rm_watch(self._descriptor, number)
            self.read_events()  # removing is an event too, and the queue is limited


_queue_of = functools.cache(_Queue)
