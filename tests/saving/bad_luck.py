"""Small saves whose files each show which save they belong to, and ways to disturb them."""

import contextlib
import errno
import itertools
import json
import os
import signal
import sys
import threading
import traceback
from unittest import mock

import torch
from safetensors.torch import load_file
from torch import nn

import paraminit
from paraminit.disk.lock import WORK_AREA
from paraminit.saving.contents import Contents
from paraminit.saving.writer import write_folder

KEYS = ("a", "b", "c")
# The tensors take 16 bytes each.
SHARD_SIZES = {1: 48, 2: 32, 3: 16}
# A stop before one of these leaves the disk as a stop before the next call does.
_READ_ONLY = {"access", "fspath", "fstat", "getcwd", "getpid", "lstat", "readlink", "stat"}
_READ_ONLY |= {"_path_normpath", "cpu_count", "get_terminal_size", "sched_getaffinity", "urandom"}


def save_version(folder, version, files=1):
    """Every value is `version`, and the config has that number too."""

    def write_config(root):
        (root / "config.json").write_text(json.dumps({"version": version}))

    state = {key: torch.full([4], float(version)) for key in KEYS}
    write_folder(lambda: Contents({"model": state}, write_config), folder, SHARD_SIZES[files])


def version_in(folder):
    """The save that a loader finds, or None if it finds none. Fails on a mixture or a part."""
    state = {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}
    versions = {int(value) for tensor in state.values() for value in tensor}
    index, config = folder / "model.safetensors.index.json", folder / "config.json"
    if config.exists():
        versions.add(json.loads(config.read_text())["version"])
    assert len(versions) <= 1, f"a mixture of {versions}"
    if index.exists():
        shards = set(json.loads(index.read_text())["weight_map"].values())
        assert shards == {path.name for path in folder.glob("*.safetensors")}
    if not config.exists():
        return None
    assert sorted(state) == list(KEYS)
    assert index.exists() != (folder / "model.safetensors").exists()
    return versions.pop()


def loaded_version(folder):
    model = nn.ParameterDict({key: torch.zeros(4) for key in KEYS})
    paraminit.load(model, folder, strict=True)
    (version,) = {int(value) for tensor in model.values() for value in tensor}
    return version


def contents(folder):
    paths = sorted(folder.rglob("*"))
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in paths}


def is_tidy(folder):
    return not (folder / WORK_AREA).exists()


@contextlib.contextmanager
def before_call(number, action):
    """Runs `action` before that system call of any thread. Gives a list of the calls so far.

    It sees whatever the code calls, so it cannot be outdated by a change of functions.
    """
    calls, count = [], itertools.count()

    def profile(frame, event, function):
        if is_system_call(frame, event, function):
            calls.append(function.__name__)
            if next(count) == number:
                action()

    threading.setprofile(profile)
    sys.setprofile(profile)
    try:
        yield calls
    finally:
        sys.setprofile(None)
        threading.setprofile(None)


def is_system_call(frame, event, function):
    """Takes the arguments of a profiler. Calls for temporary files and finalizers do not count."""
    if event != "c_call" or function.__module__ not in ("posix", "fcntl", "io", "_io"):
        return False
    callers = (each.f_globals["__name__"] for each, _ in traceback.walk_stack(frame))
    return function.__name__ not in _READ_ONLY and {"tempfile", "weakref"}.isdisjoint(callers)


def is_killed_before_call(number, work):
    """Runs `work` in a child process. False if it ended before it made that many calls."""
    if not (child := os.fork()):
        try:
            with before_call(number, lambda: os.kill(os.getpid(), signal.SIGKILL)):
                work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


def failing(number=errno.EIO):
    def fail(*args, **kwargs):
        raise OSError(number, os.strerror(number))

    return fail


@contextlib.contextmanager
def object_store():
    """Like mountpoint-s3: no renames, links or owners, and an existing file cannot be changed."""

    def open_(path, flags, *args, **kwargs):
        if flags & (os.O_WRONLY | os.O_RDWR) and os.path.exists(path):
            failing(errno.EEXIST if flags & os.O_EXCL else errno.EPERM)()
        return stock(path, flags, *args, **kwargs)

    stock, refused = os.open, ("rename", "replace", "link", "symlink", "chmod", "chown")
    with mock.patch.multiple(os, open=open_, **dict.fromkeys(refused, failing(errno.ENOSYS))):
        yield
