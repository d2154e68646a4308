"""Compile the native kernel once per machine, cache it in the user's cache folder, and load it."""

import contextlib
import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from filelock import FileLock

_SOURCES = Path(__file__).parent / "kernel"
_FLAGS = ["-std=c++17", "-O3", "-shared", "-fPIC", "-pthread", "-ffp-contract=off", "-w"]
_PATIENCE_SECONDS = 120


class BuildError(Exception):
    """The kernel cannot be built or loaded on this machine. The message says why."""


def load_library() -> ctypes.CDLL:
    """Load the cached kernel, and build it first if the cache has no intact copy."""
    if os.name != "posix" or sys.byteorder != "little":
        raise BuildError("the native kernel needs a little-endian POSIX system")
    cpu = _cpu_features()
    flags = _FLAGS + (["-march=native"] if cpu else [])
    try:
        key = _cache_key(cpu, flags)
        # There may be no home folder, or one that is read-only or full.
        with contextlib.suppress(OSError, RuntimeError):
            return _load_cached(_cache_folder(), key, flags)
        with tempfile.TemporaryDirectory(prefix="paraminit-") as folder:
            return _store_and_load(Path(folder), key, _compile(flags))
    except OSError as error:
        raise BuildError(f"the native kernel could not be stored or loaded: {error}") from error


def _cache_folder() -> Path:
    if chosen := os.environ.get("PARAMINIT_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "paraminit"


def _cpu_features() -> str:
    """Return the flags of an x86 CPU, or "" for other machines, which get a portable build.

    The flags are part of the cache key, since different machines may share a home folder.
    """
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        if platform.machine() == "x86_64":
            return next((line for line in lines if line.startswith("flags")), "")
    return ""


def _cache_key(cpu: str, flags: list[str]) -> str:
    sources = [path.read_text() for path in sorted(_SOURCES.glob("*.[ch]*"))]
    system = [sys.platform, platform.machine(), cpu, os.environ.get("CXX")]
    return _digest(repr([sources, system, flags, torch.__version__]).encode())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _load_cached(folder: Path, key: str, flags: list[str]) -> ctypes.CDLL:
    if library := _find(folder, key):
        return library
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()  # fail before compiling if it is read-only
    with contextlib.ExitStack() as stack:
        # One rank compiles for all. A failing lock only costs time, as files appear atomically.
        with contextlib.suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(folder / f"{key}.lock", timeout=_PATIENCE_SECONDS))
        return _find(folder, key) or _store_and_load(folder, key, _compile(flags))


def _find(folder: Path, key: str) -> ctypes.CDLL | None:
    # A file's name has a hash of its contents, because loading a truncated library kills the
    # process.
    for path in folder.glob(f"{key}-*.so"):
        with contextlib.suppress(OSError):
            if path.stem == f"{key}-{_digest(path.read_bytes())}":
                return ctypes.CDLL(str(path))
    return None


def _compiler() -> list[str]:
    chosen = os.environ.get("CXX", "").strip()
    names = [chosen] if chosen else ["c++", "g++", "clang++"]
    for name in names:
        with contextlib.suppress(ValueError):  # unbalanced quotes
            if shutil.which((command := shlex.split(name))[0]):
                return command
    raise BuildError(f"no C++ compiler was found (tried {', '.join(names)}; CXX names another)")


def _compile(flags: list[str]) -> bytes:
    compiler = _compiler()
    headers = Path(torch.__file__).parent / "include"
    with tempfile.TemporaryDirectory(prefix="paraminit-") as scratch:
        built = Path(scratch) / "kernel.so"
        command = [*compiler, *flags, f"-I{headers}", str(_SOURCES / "kernel.cpp"), f"-o{built}"]
        try:
            done = subprocess.run(command, capture_output=True, timeout=_PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            raise BuildError(f"{compiler[0]} did not finish in {_PATIENCE_SECONDS} s") from None
        if done.returncode:
            complaint = done.stderr.decode(errors="replace").strip()[-400:]
            raise BuildError(f"{compiler[0]} failed with status {done.returncode}: {complaint}")
        return built.read_bytes()


def _store_and_load(folder: Path, key: str, binary: bytes) -> ctypes.CDLL:
    path = folder / f"{key}-{_digest(binary)}.so"
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        partial = Path(scratch) / path.name
        partial.write_bytes(binary)
        partial.replace(path)
    return ctypes.CDLL(str(path))
