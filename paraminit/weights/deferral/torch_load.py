"""Patch `torch.load` to return placeholders inside an `InitContext` block.

The file is unpickled on the meta device, with the caller's own options, and each tensor in the
result is exchanged for a placeholder. If that is impossible, the file is loaded into memory as
usual. Its tensors are then wrapped in placeholders where possible, so that the report gives the
cause.
"""

import contextlib
import functools
import io
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from paraminit import tape
from paraminit._compat import torch_ops, torch_tensor
from paraminit.base.patches import Patch
from paraminit.base.views import View
from paraminit.weights.checkpoint import is_dense
from paraminit.weights.deferral.block import ReadWhole, deferred, files_tape, reading_into
from paraminit.weights.files import File
from paraminit.weights.pickles import ZIP_MAGIC, Archive

_CPU = torch.device("cpu")
_LEAVES = (type(None), str, bytes, int, float, complex, np.generic, type, torch.dtype, torch.device)
_Load = Callable[..., Any]


class _CannotDefer(Exception):
    """The file cannot be deferred. The message completes "the file was read whole, because"."""


def patches() -> Iterator[Patch]:
    for module in (torch, torch.serialization):
        yield Patch(module, "load", _deferring(module.load))


def _deferring(stock: _Load) -> _Load:
    @functools.wraps(stock)
    def load(f: Any, map_location: Any = None, *args: Any, **options: Any) -> Any:
        def load_onto(where: Any, **changed: Any) -> Any:
            return stock(f, where, *args, **options | changed)

        block, path = files_tape(), _path_of(f)
        if block is None or path is None or str(map_location) == "meta":
            return load_onto(map_location)
        with reading_into(None):
            try:
                return _from_file(path, _rewinding(load_onto, f), map_location, block)
            except _CannotDefer as cause:
                why = f"{path.name} was read whole, because {cause}"
            return _from_memory(load_onto(map_location), path.name, why, block)

    return load


def _path_of(f: Any) -> Path | None:
    """Return the path of the file that `f` names or has open at its start, or else None.

    A safetensors file gives None too, since torch passes it on to the safetensors library.
    """
    if isinstance(f, io.BufferedReader | io.FileIO) and f.seekable() and not f.tell():
        name = getattr(f, "name", None)
        is_same = isinstance(name, str) and os.path.isfile(name)
        f = name if is_same and os.path.samestat(os.fstat(f.fileno()), os.stat(name)) else None  # type: ignore[arg-type]
    if not isinstance(f, str | os.PathLike) or not os.path.isfile(f):
        return None
    path = Path(os.fsdecode(f)).absolute()
    return None if path.suffix == ".safetensors" else path


def _rewinding(load: _Load, f: Any) -> _Load:
    """Wrap `load` for trial runs: without mmap, and rewinding an open file `f` afterwards."""

    def trial(where: Any) -> Any:
        try:
            return load(where, mmap=False)
        finally:
            if isinstance(f, io.IOBase):
                f.seek(0)

    return trial


def _from_file(path: Path, load: _Load, map_location: Any, block: tape.Tape) -> Any:
    """Load `path` with placeholders that read from the file, or raise `_CannotDefer`."""
    try:
        file = File(path)
        archive = Archive(file, 0, file.size) if file.head.startswith(ZIP_MAGIC) else None
        if archive is None or not archive.is_plain:
            raise _CannotDefer(
                "it is compressed or in an old format; save it again with torch.save"
            )
        loaded = [load("meta")]
        device = _device(load, map_location)
    except _CannotDefer:
        raise
    except Exception as error:  # if the file is at fault, torch will say so in its own words
        raise _CannotDefer(f"it does not load on the meta device ({error!r:.80})") from None

    def locate(tensor: torch.Tensor) -> torch.Tensor:
        if (source := archive.locate(tensor)) is None:
            raise _CannotDefer("a tensor is not stored as plain bytes")
        return deferred(tape.from_source(source, block=block), device)

    _exchange(loaded, torch_tensor.checkpoint_offset, locate)
    return loaded[0]


def _from_memory(result: Any, label: str, why: str, block: tape.Tape) -> Any:
    """Replace the tensors of a loaded `result` with placeholders, if all can be replaced."""

    def wrap(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_cpu:
            raise _CannotDefer
        return deferred(tape.from_source(ReadWhole(tensor, label, why), block=block), _CPU)

    loaded = [result]
    with contextlib.suppress(_CannotDefer):
        _exchange(loaded, torch_tensor.storage_id, wrap)
    return loaded[0]


def _device(load: _Load, map_location: Any) -> torch.device:
    """Return the one device on which `torch.load` would put the tensors."""
    if isinstance(map_location, str | torch.device):
        return torch.device(map_location)
    saved_on = set()
    with torch.serialization.skip_data():
        load(lambda storage, location: (saved_on.add(location), storage)[1])  # type: ignore[func-returns-value]
    devices = set()
    for location in saved_on:
        moved = map_location(torch.UntypedStorage(0), location) if callable(map_location) else None
        if isinstance(map_location, dict):
            location = map_location.get(location, location)
        devices.add(torch.device(location) if moved is None else moved.device)
    if len(devices) > 1:
        raise _CannotDefer('its tensors go to several devices; pass map_location="cpu"')
    return next(iter(devices), _CPU)


def _exchange(
    loaded: list[Any],
    storage_key: Callable[[torch.Tensor], object],
    defer: Callable[[torch.Tensor], torch.Tensor],
) -> None:
    """Replace all tensors in `loaded` with placeholders, or none. Shared storages stay shared.

    `storage_key` identifies a tensor's storage, and `defer` makes the placeholder for a storage.
    """
    places = list(_places(loaded, set()))
    storages = defaultdict(list)
    for tensor in {id(container[key]): container[key] for container, key in places}.values():
        storages[storage_key(tensor)].append(tensor)
    twins = {}
    for tensors in storages.values():
        storage = defer(_whole_storage(tensors))
        twins.update({id(tensor): _like(tensor, storage) for tensor in tensors})
    for container, key, twin in [
        (container, key, twins[id(container[key])]) for container, key in places
    ]:
        container[key] = twin


def _places(container: Any, seen: set[int]) -> Iterator[tuple[Any, Any]]:
    """Yield (dict or list, key) for each tensor. Raise if a tensor could be anywhere else."""
    if isinstance(container, _LEAVES) or id(container) in seen:
        return
    seen.add(id(container))
    if isinstance(container, dict | list | tuple | set):
        items = container.items() if isinstance(container, dict) else enumerate(container)
        for key, value in items:
            yield from _places(key, seen)
            if _is_plain_tensor(value) and isinstance(container, dict | list):
                yield container, key
            else:
                yield from _places(value, seen)
    elif isinstance(container, np.ndarray) and not container.dtype.hasobject:
        return
    elif not _is_plain_object(container):
        raise _CannotDefer(f"it has a {type(container).__name__} where a state dict has none")
    yield from _places(getattr(container, "__dict__", None), seen)


def _is_plain_tensor(value: Any) -> bool:
    if type(value) not in (torch.Tensor, nn.Parameter):
        return False
    has_plain_attributes = all(isinstance(item, _LEAVES) for item in vars(value).values())
    return is_dense(value) and has_plain_attributes and not (value.is_conj() or value.is_neg())


def _is_plain_object(value: Any) -> bool:
    """Return whether unpickling `value` only set its `__dict__`, as for `argparse.Namespace`."""
    cls = type(value)
    is_stock = cls.__reduce_ex__ is object.__reduce_ex__ and cls.__reduce__ is object.__reduce__
    return is_stock and not hasattr(cls, "__setstate__") and not hasattr(cls, "__slots__")


def _whole_storage(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Return a tensor that covers the shared storage of `tensors`.

    One of `tensors` is preferred to a flat view, since boxes in its shape are read efficiently.
    """
    numel = tensors[0].untyped_storage().nbytes() // tensors[0].element_size()
    covering = (t for t in tensors if t.numel() == numel and t.is_contiguous())
    with torch_ops.plain_torch():
        return next(covering, tensors[0].as_strided((numel,), (1,), 0))


def _like(tensor: torch.Tensor, storage: torch.Tensor) -> torch.Tensor:
    """Return a view of `storage` with the layout, type and attributes of `tensor`."""
    twin = storage.as_strided(*View.of(tensor)).detach()
    if isinstance(tensor, nn.Parameter):
        twin = nn.Parameter(twin, tensor.requires_grad)
    for name, value in vars(tensor).items():
        setattr(twin, name, value)
    return twin.requires_grad_(tensor.requires_grad)
