"""Have `from_pretrained` and `load_file` finish or undo an interrupted save before they look."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from paraminit._compat.targets import CONFIG_READERS
from paraminit.base.patches import Patch
from paraminit.disk.recovery import recover_before_load


def patches() -> Iterator[Patch]:
    if library := sys.modules.get("safetensors.torch"):
        yield Patch(library, "safe_open", _recovering_file(library.safe_open))
    for target in CONFIG_READERS:
        *path, name = target.name.split(".")
        owner: Any = sys.modules.get(target.module)
        owner = functools.reduce(lambda inner, part: getattr(inner, part, None), path, owner)
        if (found := vars(owner).get(name) if owner else None) is not None:
            is_method = isinstance(found, classmethod)
            patched = _recovering(found.__func__ if is_method else found, target.parameters[0])
            yield Patch(owner, name, classmethod(patched) if is_method else patched)


def recover_folder(name: object, options: Mapping[str, Any]) -> None:
    """`name` and the `subfolder` option are those of a `from_pretrained` call."""
    if isinstance(name, str | os.PathLike):
        # A named adapter lies in a subfolder of its save.
        for folder in {Path(name).parent, Path(name), Path(name, options.get("subfolder") or "")}:
            recover_before_load(folder)


def _recovering_file(stock: Callable[..., Any]) -> Callable[..., Any]:
    def safe_open(filename: Any, *args: Any, **kwargs: Any) -> Any:
        recover_before_load(Path(os.fsdecode(filename)).parent)
        return stock(filename, *args, **kwargs)

    return safe_open


def _recovering(stock: Callable[..., Any], parameter: str) -> Callable[..., Any]:
    @functools.wraps(stock)
    def read_config(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(inspect.signature(stock).parameters, args, strict=False)) | kwargs
        recover_folder(given.get(parameter), given)
        return stock(*args, **kwargs)

    return read_config
