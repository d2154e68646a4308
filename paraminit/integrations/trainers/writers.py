"""Let a library's own saving code stream placeholders into its files.

Such code looks at each tensor's address to find ties, and ends in `save_file` or `torch.save`.
Inside `with streamed(...)`, the search for ties gets made-up addresses, and the two writers read a
chunk at a time. Any other use of a placeholder is recorded, or fills the placeholder, so the code
always sees the right values.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from paraminit import tape
from paraminit._compat import frames, saving_targets
from paraminit.base.patches import Patch, SharedPatches
from paraminit.integrations.trainers.wrappers import Stock, around, named
from paraminit.saving import one_writer

_this_thread = threading.local()


@contextlib.contextmanager
def streamed(threads: int) -> Iterator[None]:
    """Stream the placeholders that this thread saves in the `with` block, on `threads` threads."""
    outer, _this_thread.is_streaming = _is_streaming(), True
    try:
        with _patches, tape.replaying(threads):
            yield
    finally:
        _this_thread.is_streaming = outer


def _is_streaming() -> bool:
    return getattr(_this_thread, "is_streaming", False)


@around(saving_targets.SAVE_SAFETENSORS, optional=True, imported_by_name=True)
def _save_file(stock: Stock, *args: Any, **kwargs: Any) -> None:
    """Writes lazy tensors a chunk at a time."""
    arguments = named(stock, *args, **kwargs).arguments
    tensors, metadata = arguments["tensors"], arguments["metadata"]
    if _is_streaming() and one_writer.can_write_safetensors(tensors, metadata):
        if any(map(tape.is_pending, tensors.values())):
            return one_writer.write_safetensors(tensors, Path(arguments["filename"]), metadata)
    return stock(*args, **kwargs)


def _torch_save(stock: Stock, *args: Any, **kwargs: Any) -> None:
    """Act as `torch.save`, but stream the placeholders in a dict that is saved to a path."""
    if _is_streaming() and len(args) == 2 and not kwargs:
        value, path = args
        if isinstance(value, dict) and isinstance(path, str | os.PathLike):
            if one_writer.write_archive(stock, value, Path(path)):
                return
    stock(*args, **kwargs)


class _Storage:
    """A stand-in for a placeholder's storage.

    Two of its addresses are equal exactly if the real ones would be. They are negative, so they
    never equal the address of any memory.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self._identity, numel = tape.storage_of(tensor)
        self._nbytes = numel * tensor.dtype.itemsize

    def data_ptr(self) -> int:
        return -(id(self._identity) << 64)

    def nbytes(self) -> int:
        return self._nbytes


def _make_patches() -> Iterator[Patch]:
    stock_storage, stock_address = tape.Placeholder.untyped_storage, tape.Placeholder.data_ptr

    def untyped_storage(tensor: Any) -> Any:
        if _is_streaming() and frames.is_called_by_address_reader():
            if tape.is_pending(tensor):
                return _Storage(tensor)
        return stock_storage(tensor)

    def data_ptr(tensor: Any) -> int:
        if _is_streaming() and frames.is_called_by_address_reader():
            if tape.is_pending(tensor):
                return _Storage(tensor).data_ptr() + tensor.storage_offset() * tensor.itemsize
        return stock_address(tensor)

    yield Patch(tape.Placeholder, "untyped_storage", untyped_storage)
    yield Patch(tape.Placeholder, "data_ptr", data_ptr)
    yield Patch(torch, "save", functools.partial(_torch_save, torch.save))


_patches = SharedPatches(_make_patches)
