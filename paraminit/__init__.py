"""Build any PyTorch model lazily, shard it, and get exactly the weights of a plain build.

`__init__.pyi` lists the public names, and the module that defines each one.
"""

import importlib
import re
from pathlib import Path

from paraminit import _released

# Each public name in the stub is imported on first use, so `--help` needs no torch.
_STUB = Path(__file__).with_suffix(".pyi").read_text(encoding="utf-8")
_HOMES = {name: home for home, name in re.findall(r"from (\S+) import \(?\s*(\w+)", _STUB)}
__all__ = sorted(_HOMES)
_released.install()


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'paraminit' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_HOMES[name], __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
