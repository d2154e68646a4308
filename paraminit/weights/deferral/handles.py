"""`safetensors.safe_open` in a block.

Libraries bind that name at import, so the methods of the class are replaced, and not the name. The
library still opens the file, and answers every question but the one for values. A handle belongs
to the block of the thread that opened it, whichever thread reads from it.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from paraminit import tape
from paraminit.errors import WeightsError
from paraminit.weights.deferral.block import current_block
from paraminit.weights.files import File
from paraminit.weights.safetensors import open_safetensors

_TORCH = ("pt", "torch", "pytorch")


class _Opened(NamedTuple):
    block: tape.Tape
    sources: dict[str, tape.Source]
    device: torch.device

    def defers(self, name: str) -> bool:
        return self.block.is_open and name in self.sources

    def tensor(self, name: str) -> torch.Tensor:
        return tape.from_source(self.sources[name], block=self.block)


class _Slice:
    """What `get_slice` returns: a tensor's shape and dtype, and any part of it."""

    def __init__(self, stock: Any, opened: _Opened, name: str) -> None:
        self._stock, self._opened, self._name = stock, opened, name
        self.get_shape, self.get_dtype = stock.get_shape, stock.get_dtype

    def __getitem__(self, index: Any) -> torch.Tensor:
        if not self._opened.defers(self._name):
            return self._stock[index]
        return self._opened.tensor(self._name)[index].to(self._opened.device)


def patches() -> Iterator[tape.Patch]:
    try:
        from safetensors import safe_open
    except ImportError:
        return
    stock = dict(vars(safe_open))
    # By id, since a handle takes neither attributes nor weak references. An id that is used again
    # passes through `__init__` first.
    handles: dict[int, _Opened] = {}

    def __init__(self: Any, filename: Any, framework: str, device: Any = None, **_: Any) -> None:
        handles.pop(id(self), None)
        if (block := current_block()) and framework in _TORCH:
            sources = _sources(Path(os.fsdecode(filename)).absolute())
            handles[id(self)] = _Opened(
                block, sources, torch.device("cpu" if device is None else device)
            )

    def get_slice(self: Any, name: str) -> Any:
        part, opened = stock["get_slice"](self, name), handles.get(id(self))
        return _Slice(part, opened, name) if opened else part

    def get_tensor(self: Any, name: str) -> Any:
        opened = handles.get(id(self))
        if not (opened and opened.defers(name)):
            return stock["get_tensor"](self, name)
        stock["get_slice"](self, name)  # raises if the handle is closed
        return opened.tensor(name).to(opened.device)

    def get_tensors(self: Any) -> Any:
        if id(self) not in handles:
            return stock["get_tensors"](self)
        return {name: get_tensor(self, name) for name in self.offset_keys()}

    yield tape.Patch(safe_open, "__init__", __init__)
    for method in (get_slice, get_tensor, get_tensors):
        if method.__name__ in stock:
            yield tape.Patch(safe_open, method.__name__, method)


def _sources(path: Path) -> dict[str, tape.Source]:
    try:
        return open_safetensors(File(path)).tensors
    except WeightsError:
        return {}  # a dtype that cannot be read by region, so the library reads the file
