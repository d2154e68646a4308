"""Readers for a config's values. Each accepts any spelling, and returns a typed value or raises."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from paraminit.modules.matcher import suggestion

Reader = Callable[[Any], Any]

MAX_DEPTH = 32
MAX_VALUES = 20_000
TOO_DEEP = f"It is nested more than {MAX_DEPTH} levels deep, which no config is."
TOO_MANY = f"It holds more than {MAX_VALUES:,} values, which no config does."

_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DTYPES = {
    torch.float32: ("float32", "fp32", "f32", "float"),
    torch.bfloat16: ("bfloat16", "bf16"),
    torch.float16: ("float16", "fp16", "f16", "half"),
    torch.float8_e4m3fn: ("float8_e4m3fn", "fp8", "float8", "fp8_e4m3", "float8_e4m3", "e4m3"),
    torch.float8_e5m2: ("float8_e5m2", "fp8_e5m2", "e5m2"),
}
_DTYPES[torch.float8_e4m3fn] += ("fp8_e4m3fn", "e4m3fn")


def shown(value: Any) -> str:
    """Return a short form of `value` for an error message."""
    text = "null" if value is None else repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def _folded(value: Any) -> str:
    return str(value).strip().lower().replace("-", "_")


def _not_one_of(value: Any, names: Iterable[str], spellings: Iterable[str]) -> ValueError:
    hint = suggestion(_folded(value), list(spellings)) if isinstance(value, str) else ""
    return ValueError(f"{shown(value)} is not one of {', '.join(names)}.{hint}")


def flag(value: Any) -> bool:
    if _folded(value) not in _FLAGS:
        raise _not_one_of(value, ("true", "false"), ("true", "false"))
    return _FLAGS[_folded(value)]


def is_flag(value: Any) -> bool:
    return isinstance(value, bool | str) and _folded(value) in _FLAGS


def count(value: Any) -> int:
    digits = str(value).strip().removesuffix(".0")
    if not (digits.isascii() and digits.isdecimal() and int(digits) > 0):
        raise ValueError(f"{shown(value)} is not a whole number from 1 up.")
    return int(digits)


def word(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{shown(value)} is not a name.")
    return value.strip()


def choice(*names: str) -> Reader:
    """Return a reader for one of `names`, which ignores case and treats `-` as `_`."""
    by_spelling = {_folded(name): name for name in names}

    def read(value: Any) -> str:
        if not isinstance(value, str) or _folded(value) not in by_spelling:
            raise _not_one_of(value, names, names)
        return by_spelling[_folded(value)]

    return read


def dtype(*allowed: torch.dtype) -> Reader:
    """Return a reader for one of the `allowed` dtypes."""
    by_spelling = {
        name: allowed_dtype for allowed_dtype in allowed for name in _DTYPES[allowed_dtype]
    }

    def read(value: Any) -> torch.dtype:
        name = _folded(value).removeprefix("torch.")
        if name not in by_spelling:
            raise _not_one_of(
                value, (_DTYPES[allowed_dtype][0] for allowed_dtype in allowed), by_spelling
            )
        return by_spelling[name]

    return read


def device(value: Any) -> str:
    name = word(value).lower()
    try:
        return name if name == "auto" else str(torch.device(name))
    except RuntimeError:
        names = ("auto", "cpu", "cuda")
        raise _not_one_of(value, (*names, "or another of torch's devices"), names) from None


def texts(value: Any) -> tuple[str, ...]:
    """Read one string or a list of strings, as a tuple."""
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(i, str) and i for i in items):
        raise ValueError(f"{shown(value)} is not a string or a list of strings.")
    return tuple(items)


def some_texts(value: Any) -> tuple[str, ...]:
    """Read as `texts` does, but refuse an empty list."""
    if not (items := texts(value)):
        raise ValueError("The list is empty. Name something, or leave the key out.")
    return items


def text_table(value: Any) -> dict[str, str]:
    if not isinstance(value, dict) or not all(isinstance(item, str) for item in value.values()):
        raise ValueError(f"{shown(value)} is not a table of strings.")
    return value


def plain(value: Any) -> Any:
    """Return a copy made of dicts, lists, strings, numbers, booleans and None, as files contain."""
    remaining = MAX_VALUES

    def copy(item: Any, path: tuple[str, ...]) -> Any:
        nonlocal remaining
        remaining -= 1
        if remaining < 0 or len(path) > MAX_DEPTH:
            raise ValueError(TOO_MANY if remaining < 0 else TOO_DEEP)
        if isinstance(item, Mapping):
            if bad_keys := [key for key in item if not isinstance(key, str)]:
                raise ValueError(f"{_prefix(path)}The key {shown(bad_keys[0])} is not a string.")
            return {key: copy(inner, (*path, key)) for key, inner in item.items()}
        if isinstance(item, list | tuple | range):
            return [copy(inner, (*path, str(at))) for at, inner in enumerate(item)]
        if isinstance(item, torch.dtype | torch.device):
            return str(item).removeprefix("torch.")
        if isinstance(item, os.PathLike):
            return os.fspath(item)
        if item is None or isinstance(item, str | int | float):
            return item
        raise ValueError(
            f"{_prefix(path)}A config holds plain data, not a {type(item).__name__}. "
            "Give a class by its name, and weights by their path."
        )

    return copy(value, ())


def _prefix(path: tuple[str, ...]) -> str:
    return f"{'.'.join(path)}: " if path else ""
