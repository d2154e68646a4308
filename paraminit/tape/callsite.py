"""Which line of the user's code asked for an operation."""

import functools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

_PLUMBING = frozenset({"torch", "paraminit", "copy", "contextlib"})


class Site(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def library_frames() -> Iterator[FrameType]:
    """The frames of torch and paraminit between here and the code that called them."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _is_plumbing(frame):
        yield frame
        frame = frame.f_back


def user_site() -> Site:
    frame = sys._getframe(1)
    while frame.f_back is not None and (_is_plumbing(frame) or _is_initialiser(frame)):
        frame = frame.f_back
    return Site(frame.f_code.co_filename, frame.f_lineno)


def called_by_torch_distributed() -> bool:
    modules = (frame.f_globals["__name__"] for frame in library_frames())
    return any(module.startswith("torch.distributed.") for module in modules)


def _is_plumbing(frame: FrameType) -> bool:
    return _is_plumbing_module(frame.f_globals.get("__name__"))


@functools.cache
def _is_plumbing_module(name: object) -> bool:
    return str(name).partition(".")[0] in _PLUMBING


def _is_initialiser(frame: FrameType) -> bool:
    """Libraries wrap `normal_` and its kin under such names; their caller is the one to show."""
    name = frame.f_code.co_name
    return name[-1] == "_" and name[-2:] != "__"
