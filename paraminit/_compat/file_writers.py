"""The functions that overwrite a file from native code, unseen by Python's audit hooks.

weights/overwrites.py wraps these functions, in order to notice such writes too.
"""

from collections.abc import Iterator
from typing import Any

import torch

# From this release on, safetensors writes a new file and renames it.
_SAFETENSORS_RENAMES = (0, 8)


def native_writers() -> Iterator[tuple[Any, str]]:
    """Yield the owner and the name of each function that overwrites the path that it is given."""
    yield torch.serialization._open_zipfile_writer_file, "__init__"
    if scripted := getattr(torch.jit, "RecursiveScriptModule", None):
        yield scripted, "save"
    try:
        import safetensors.torch
    except ImportError:
        return
    if tuple(map(int, safetensors.__version__.split(".")[:2])) < _SAFETENSORS_RENAMES:
        yield safetensors.torch, "serialize_file"
