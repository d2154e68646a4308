"""Answer a ZeRO-3 script that asks a lazy parameter for its size or its memory.

The script is told the sizes of the empty tensor that `zero.Init` leaves. Only a lazy tensor can be
watched, so code that asks for memory, such as `numpy()`, gets the memory of a copy, and the
parameter stays lazy.
"""

import inspect
from typing import Any

import torch

from paraminit import tape
from paraminit._compat import frames, hf, torch_ops
from paraminit.integrations.trainers.zero3.empty_shape import EmptyShape
from paraminit.integrations.trainers.zero3.script_state import is_watched, seems_empty, watched
from paraminit.tape.lifecycle import is_in_lazy_model
from paraminit.tape.tensor.placeholder import read

_SIZES = ("shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "nbytes", "__len__")
_STORAGES = ("untyped_storage", "storage")
_MEMORY = ("numpy", "__array__", "__dlpack__", "data_ptr")
_EXPORTS = ("__reduce_ex__", "tolist")


def install() -> None:
    """Replace the attributes of `Placeholder` that give out sizes, values or memory."""
    for name in _SIZES:
        setattr(tape.Placeholder, name, _Size(name))
    for name in (*_STORAGES, *_MEMORY, *_EXPORTS):
        setattr(tape.Placeholder, name, _Memory(name))


class _Size:
    """A descriptor for a size attribute of placeholders. torch and paraminit get the true size."""

    def __init__(self, name: str) -> None:
        self._name, self._true = name, inspect.getattr_static(tape.Placeholder, name)

    def __get__(self, tensor: torch.Tensor | None, owner: type) -> Any:
        true = self._true.__get__(tensor, owner)
        if tensor is None:
            return true
        caller = frames.calling_module(1)
        if not seems_empty(tensor, caller):
            return true
        empty, whole = watched[tensor], tensor.shape
        empty.trial.has_shown_empty = True
        shape = EmptyShape(empty.choice_for(caller), whole)
        if self._name == "shape":
            return shape
        if self._name == "size":
            return lambda dim=None: shape if dim is None else shape[dim]
        if self._name == "__len__":
            return lambda: shape[0]
        with torch_ops.plain_torch():
            return getattr(torch.empty(empty.shape, dtype=tensor.dtype, device="meta"), self._name)


class _Memory:
    """A descriptor for a method that gives out values or memory. A watched parameter stays lazy."""

    def __init__(self, name: str) -> None:
        self._name, self._true = name, inspect.getattr_static(tape.Placeholder, name)

    def __get__(self, tensor: tape.Placeholder | None, owner: type) -> Any:
        true, caller = self._true.__get__(tensor, owner), frames.calling_module(1)
        if tensor is None or tensor not in watched:
            return true
        if self._name == "__dlpack__":  # `torch.from_dlpack` asks on behalf of the script
            caller = None
        if self._name == "data_ptr" and (
            hf.only_compares_addresses(caller) or not is_watched(tensor, caller)
        ):
            return true
        if self._name not in _STORAGES and not frames.is_hashing_for_datasets():
            watched[tensor].trial.has_exported = True
        if self._name in _EXPORTS or not (is_watched(tensor, caller) and is_in_lazy_model(tensor)):
            return true
        # Libraries ask for storages in order to find ties, and find none under `zero.Init`.
        if self._name in _STORAGES:
            return getattr(torch.empty(0, dtype=tensor.dtype, device=tensor.device), self._name)

        def of_a_copy(*args: Any, **kwargs: Any) -> Any:
            if self._name == "__dlpack__":  # the copy is on the host, which has no streams
                kwargs = {k: v for k, v in kwargs.items() if k not in ("stream", "dl_device")}
            empty = watched[tensor]
            lend = empty.lend_for_address if self._name == "data_ptr" else empty.lend
            return getattr(lend(read(tensor)), self._name)(*args, **kwargs)

        return of_a_copy
