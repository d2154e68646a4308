"""Patch the safetensors library to return placeholders inside an `InitContext` block.

Libraries import `safe_open` by name, so the methods of that class are replaced, and not the name.
The library still opens the file and answers all queries, except those for values. A handle belongs
to the `InitContext` block of the thread that opened it, whichever thread reads from it.
"""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from paraminit import tape
from paraminit._compat import hf, torch_ops
from paraminit.base.patches import Patch
from paraminit.base.source import Source
from paraminit.base.views import View
from paraminit.errors import WeightsError
from paraminit.weights.deferral import shards
from paraminit.weights.deferral.block import ReadWhole, deferred, files_tape
from paraminit.weights.files import File
from paraminit.weights.safetensors import open_safetensors

_TORCH = ("pt", "torch", "pytorch")
_FROM_BYTES = "its file was read into memory, as disable_mmap=True and safetensors.torch.load do"
_Tensors = dict[str, torch.Tensor]


def patches() -> Iterator[Patch]:
    try:
        import safetensors.torch
    except ImportError:
        return
    yield from _handle_patches(safetensors.safe_open)
    yield from _function_patches(safetensors.torch)


class _Opened(NamedTuple):
    """The state that paraminit keeps for a `safe_open` handle."""

    block: tape.Tape
    sources: dict[str, Any]
    device: torch.device
    is_mapped: bool

    def defers(self, name: str) -> bool:
        """Return whether the tensor `name` can be deferred. After the tape closes, none can."""
        return self.block.is_open and name in self.sources

    def placeholder(self, name: str) -> torch.Tensor:
        """Return a placeholder for `name`, aligned as the library's mapped tensor would be."""
        source = self.sources[name]
        tensor = tape.from_source(source, block=self.block)
        return tape.misalign(tensor, source.start) if self.is_mapped else tensor


class _Slice:
    """The result of `get_slice`: it has a tensor's shape and dtype, and indexing defers a part."""

    def __init__(self, stock: Any, opened: _Opened, name: str) -> None:
        self._stock, self._opened, self._name = stock, opened, name
        self.get_shape, self.get_dtype = stock.get_shape, stock.get_dtype

    def __getitem__(self, index: Any) -> torch.Tensor:
        if not self._opened.defers(self._name):
            return self._stock[index]
        return self._opened.placeholder(self._name)[index].to(self._opened.device)


def _handle_patches(safe_open: type) -> Iterator[Patch]:
    """Yield patches for the methods of the class `safe_open`."""
    stock = dict(vars(safe_open))
    # Handles are keyed by id, since they take neither attributes nor weak references. A new handle
    # that reuses an id passes through `__init__`, which drops the stale entry.
    handles: dict[int, _Opened] = {}

    def __init__(
        self: Any, filename: Any, framework: str, device: Any = None, **options: Any
    ) -> None:
        handles.pop(id(self), None)
        if (block := files_tape()) and framework in _TORCH:
            shards.note_opened(block, Path(os.fsdecode(filename)).absolute())
            device = torch.device("cpu" if device is None else device)
            is_mapped = options.get("backend", "mmap") == "mmap"
            handles[id(self)] = _Opened(block, _sources(filename), device, is_mapped)

    def get_slice(self: Any, name: str) -> Any:
        part, opened = stock["get_slice"](self, name), handles.get(id(self))
        return _Slice(part, opened, name) if opened else part

    def get_tensor(self: Any, name: str) -> Any:
        opened = handles.get(id(self))
        if not (opened and opened.defers(name)):
            return stock["get_tensor"](self, name)
        stock["get_slice"](self, name)  # raises if the handle is closed
        return deferred(opened.placeholder(name), opened.device)

    def get_tensors(self: Any) -> Any:
        if id(self) not in handles:
            return stock["get_tensors"](self)
        return {name: get_tensor(self, name) for name in self.offset_keys()}

    yield Patch(safe_open, "__init__", __init__)
    for method in (get_slice, get_tensor, get_tensors):
        if method.__name__ in stock:
            yield Patch(safe_open, method.__name__, method)


def _sources(filename: Any) -> dict[str, Source]:
    try:
        return open_safetensors(File(Path(os.fsdecode(filename)).absolute())).tensors
    except WeightsError:
        return {}  # it has a dtype that cannot be read by region, so the library reads it


def _function_patches(library: Any) -> Iterator[Patch]:
    """Yield patches for the functions of `safetensors.torch` that parse bytes and find ties."""
    stock = dict(vars(library))

    def from_bytes(*args: Any) -> _Tensors:
        tensors = stock[hf.TENSORS_FROM_BYTES](*args)
        block = files_tape()
        if not block:
            return tensors
        for name, tensor in tensors.items():
            if not tape.is_pending(tensor):
                source = ReadWhole(tensor, "safetensors", _FROM_BYTES)
                tensors[name] = deferred(tape.from_source(source, block=block), tensor.device)
        return tensors

    def find_ties(state: _Tensors, **options: Any) -> Any:
        return stock[hf.FIND_TIES](_with_addresses(state) if files_tape() else state, **options)

    yield Patch(library, hf.TENSORS_FROM_BYTES, from_bytes)
    yield Patch(library, hf.FIND_TIES, find_ties)


def _with_addresses(state: _Tensors) -> _Tensors:
    """Return a state dict in which `load_model` can find ties without filling a placeholder.

    `load_model` compares addresses, and asking for one would fill a placeholder. So placeholders
    that share a storage are replaced with views of memory that is never touched. The other
    placeholders are left out.
    """
    real = {name: tensor for name, tensor in state.items() if not tape.is_pending(tensor)}
    storages = defaultdict(dict)  # type: ignore[var-annotated]
    for name in state.keys() - real.keys():
        storages[tape.storage_of(state[name]), state[name].dtype][name] = View.of(state[name])
    with torch_ops.plain_torch():
        for ((_, numel), dtype), views in storages.items():
            if len(views) > 1:
                memory = torch.empty(numel, dtype=dtype, device="cpu")
                real.update({name: view.on(memory) for name, view in views.items()})
    return real
