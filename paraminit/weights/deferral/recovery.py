"""Make `from_pretrained` and `load_file` finish or undo an interrupted save before they read."""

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
    """Yield patches for `safe_open` and for the config readers of the imported libraries."""
    if library := sys.modules.get("safetensors.torch"):
        yield Patch(library, "safe_open", _recovering_file(library.safe_open))
    for target in CONFIG_READERS:
        *path, name = target.name.split(".")
        owner: Any = sys.modules.get(target.module)
        owner = functools.reduce(lambda inner, part: getattr(inner, part, None), path, owner)
        if (reader := vars(owner).get(name) if owner else None) is not None:
            is_method = isinstance(reader, classmethod)
            patched = _recovering(reader.__func__ if is_method else reader, target.parameters[0])
            yield Patch(owner, name, classmethod(patched) if is_method else patched)


def recover_folder(name: object, options: Mapping[str, Any]) -> None:
    """Recover any interrupted save that a `from_pretrained(name, **options)` call would read."""
    if isinstance(name, str | os.PathLike):
        # A named adapter lies in a subfolder of its save.
        for folder in {Path(name).parent, Path(name), Path(name, options.get("subfolder") or "")}:
            recover_before_load(folder)


def _recovering_file(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `safe_open` so that it first recovers the file's folder."""

    def safe_open(filename: Any, *args: Any, **kwargs: Any) -> Any:
        recover_before_load(Path(os.fsdecode(filename)).parent)
        return stock(filename, *args, **kwargs)

    return safe_open


def _recovering(stock: Callable[..., Any], parameter: str) -> Callable[..., Any]:
    """Wrap a config reader so that it first recovers the folder in its argument `parameter`."""

    @functools.wraps(stock)
    def read_config(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(inspect.signature(stock).parameters, args, strict=False)) | kwargs
        recover_folder(arguments.get(parameter), arguments)
        return stock(*args, **kwargs)

    return read_config
