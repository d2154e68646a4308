"""Tensors as they were before a forward pass, for those that it writes to.

A write shows in a tensor's version, unless it goes through `.data`, which has a version of its own.
So `.data` is watched while the pass runs.
"""

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from paraminit import tape
from paraminit._compat import torch_tensor
from paraminit._compat.torch_tensor import storages, version
from paraminit.base.patches import Patch, SharedPatches
from paraminit.recompute.offload import without_repeats

# Up to this size a copy is always kept: batch_norm updates its statistics without a trace.
SMALL = 2**14
_this_thread = threading.local()


class Earlier:
    """One tensor. `copy` has its earlier values for as long as they may be needed."""

    __slots__ = ("aliases", "copy", "is_written", "memory", "tensor", "version")

    def __init__(self, tensor: Tensor, keep: bool) -> None:
        self.tensor, self.version, self.is_written = tensor, version(tensor), False
        self.memory = torch_tensor.get_data(tensor)
        self.copy = self.memory.clone() if keep else None
        self.aliases: list[Tensor] = []

    def lend(self, alias: Tensor) -> None:
        """`alias` shows this tensor's memory, and may be written next."""
        if self.copy is None and not self.has_changed():
            self.copy = self.memory.clone()
        self.aliases.append(alias)

    def has_changed(self) -> bool:
        return version(self.tensor) != self.version or any(map(version, self.aliases))

    def settle(self, keep_small: bool) -> None:
        """After the forward pass, let go of a copy that is not needed."""
        self.is_written, self.aliases = self.has_changed(), []
        if not (self.is_written or (keep_small and self.memory.numel() <= SMALL)):
            self.copy = None

    def is_rebound(self) -> bool:
        """Whether `.data` has been assigned."""
        pairs = zip(storages([self.tensor]), storages([self.memory]), strict=False)
        return any(now is not then for now, then in pairs)


@contextlib.contextmanager
def watching_data(tensors: list[Earlier]) -> Iterator[None]:
    watched = vars(_this_thread).setdefault("watched", [])
    watched.append((tensors, {}))
    try:
        with _data_property:
            yield
    finally:
        watched.pop()


def _get_data(tensor: Tensor) -> Tensor:
    alias = torch_tensor.get_data(tensor)
    for tensors, by_storage in getattr(_this_thread, "watched", ()):
        if not by_storage:
            for earlier in tensors:
                for storage in storages([earlier.memory]):
                    by_storage.setdefault(storage, []).append(earlier)
        for storage in () if tape.is_pending(alias) else storages([alias]):
            for earlier in by_storage.get(storage, ()):
                earlier.lend(alias)
    return alias


_data_property = SharedPatches(
    lambda: [Patch(Tensor, "data", property(_get_data, torch_tensor.stock_set_data))]
)


@contextlib.contextmanager
def rewound(tensors: list[Earlier], rebound: list[Earlier]) -> Iterator[None]:
    """Put the earlier values into the tensors' own memory for a while, so that views follow."""
    # An engine may have freed the memory of a parameter that it gathered.
    tensors = [e for e in tensors if all(each.nbytes() for each in storages([e.memory]))]
    present = [earlier.memory.clone() for earlier in tensors]
    bound = [(earlier.tensor, earlier.tensor.data) for earlier in rebound]
    with torch_tensor.keeping_versions([earlier.tensor for earlier in tensors]):
        try:
            for earlier in tensors:
                _write(earlier.memory, earlier.copy)
            for earlier in rebound:
                earlier.tensor.data = earlier.memory
            yield
        finally:
            for tensor, memory in bound:
                tensor.data = memory
            for earlier, values in zip(tensors, present, strict=True):
                _write(earlier.memory, values)


def _write(memory: Tensor, values: Tensor | None) -> None:
    assert values is not None
    if memory.layout == torch.strided and 0 in memory.stride():
        memory = without_repeats(memory)
        values = values[tuple(map(slice, memory.shape))]
    memory.copy_(values)
