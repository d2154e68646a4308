"""Capture and restore the settings of the process that decide which bits an operator returns."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

Settings = tuple[Any, ...]
_DENORMAL = math.ulp(0.0)


class _Setting(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]


def flushes_denormals() -> bool:
    """Return whether `torch.set_flush_denormal` is on.

    torch has no getter, but the flag belongs to the processor, so Python's arithmetic shows it.
    """
    return _DENORMAL * 1.0 == 0.0


def _flag(name: str) -> _Setting:
    return _Setting(getattr(torch._C, f"_get_{name}"), getattr(torch._C, f"_set_{name}"))


def _precision(backend: str, op: str) -> _Setting:
    """Return the float32 precision setting of one kind of operator on one backend."""

    def get() -> str:
        return torch._C._get_fp32_precision_getter(backend, op).replace("none", "ieee")

    def set_(value: str) -> None:
        # Inherit the backend's precision, if that gives the wanted value.
        torch._C._set_fp32_precision_setter(backend, op, "none")
        if get() != value:
            torch._C._set_fp32_precision_setter(backend, op, value)

    return _Setting(get, set_)


def _set_deterministic(mode: bool) -> None:
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(mode, warn_only=warn_only)


_FLUSH = _Setting(flushes_denormals, torch.set_flush_denormal)
_SETTINGS = (
    _Setting(torch.get_default_dtype, torch.set_default_dtype),
    _Setting(torch.get_num_threads, torch.set_num_threads),
    # oneDNN's recurrent kernels read the grad mode themselves, below autograd.
    _Setting(torch.is_grad_enabled, torch._C._set_grad_enabled),
    _Setting(torch.are_deterministic_algorithms_enabled, _set_deterministic),
    _FLUSH,
    *map(_flag, ("mkldnn_enabled", "mkldnn_deterministic", "nnpack_enabled")),
    _flag("cpu_allow_fp16_reduced_precision_reduction"),
    *(_precision("mkldnn", op) for op in ("matmul", "conv", "rnn")),
    *(_precision("cuda", op) for op in ("matmul", "conv")),
)


def current() -> Settings:
    """Return the present values of all settings."""
    return _shared(tuple(setting.get() for setting in _SETTINGS))


@functools.lru_cache(maxsize=64)
def _shared(settings: Settings) -> Settings:
    """Return one shared tuple for equal settings, so that recorded calls need no copy each."""
    return settings


def applied(settings: Settings) -> contextlib.AbstractContextManager[None]:
    """Return a context manager that applies `settings`, which come from `current`."""
    return _changed(dict(zip(_SETTINGS, settings, strict=True)))


def keeping_denormals() -> contextlib.AbstractContextManager[None]:
    """Return a context manager that turns flushing off, also for threads that start inside it."""
    return _changed({_FLUSH: False}) if flushes_denormals() else contextlib.nullcontext()


@contextlib.contextmanager
def _changed(values: dict[_Setting, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for setting, value in values.items():
            if (previous := setting.get()) != value:
                stack.callback(setting.set, previous)
                setting.set(value)
        yield
