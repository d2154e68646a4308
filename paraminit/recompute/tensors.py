"""Keep the earlier values of the tensors that a forward pass writes to, and rewind to them.

A write changes a tensor's version counter, unless it goes through `.data`, which has a counter of
its own. So `Tensor.data` is patched while the pass runs, to track the aliases that it returns.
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

_this_thread = threading.local()


class Earlier:
    """One tensor as it was before a forward pass.

    `memory` is the `.data` that the tensor had, and `copy` has its earlier values for as long as
    they may be needed.
    """

    __slots__ = ("aliases", "copy", "is_written", "memory", "tensor", "version")

    def __init__(self, tensor: Tensor, keep: bool) -> None:
        self.tensor, self.version, self.is_written = tensor, version(tensor), False
        self.memory = torch_tensor.get_data(tensor)
        self.copy = self.memory.clone() if keep else None
        self.aliases: list[Tensor] = []

    def lend(self, alias: Tensor) -> None:
        """Track an `alias` of this memory. Copy the values now, as it may be written next."""
        if self.copy is None and not self.has_changed():
            self.copy = self.memory.clone()
        self.aliases.append(alias)

    def has_changed(self) -> bool:
        return version(self.tensor) != self.version or any(map(version, self.aliases))

    def settle(self, keep: bool = False) -> None:
        """After the forward pass, set `is_written`, and free an unneeded copy unless `keep`."""
        self.is_written, self.aliases = self.has_changed(), []
        if not (self.is_written or keep):
            self.copy = None

    def is_rebound(self) -> bool:
        """Return whether `.data` has been assigned, so that the tensor has other memory now."""
        pairs = zip(storages([self.tensor]), storages([self.memory]), strict=False)
        return any(now is not then for now, then in pairs)


@contextlib.contextmanager
def watching_data(tensors: list[Earlier]) -> Iterator[None]:
    """During the `with` block, tell `tensors` about each alias that `.data` gives this thread."""
    watched = vars(_this_thread).setdefault("watched", [])
    watched.append((tensors, {}))
    try:
        with _data_property:
            yield
    finally:
        watched.pop()


def _get_data(tensor: Tensor) -> Tensor:
    """Get `.data` as torch does, and report the alias to the watched tensors that share it."""
    alias = torch_tensor.get_data(tensor)
    for tensors, by_storage in getattr(_this_thread, "watched", ()):
        if not by_storage:
            for earlier in tensors:
                for storage in storages([earlier.memory]):
                    by_storage.setdefault(storage, []).append(earlier)
        if tape.is_pending(alias):
            continue
        for storage in storages([alias]):
            for earlier in by_storage.get(storage, ()):
                earlier.lend(alias)
    return alias


_data_property = SharedPatches(
    lambda: [Patch(Tensor, "data", property(_get_data, torch_tensor.stock_set_data))]
)


@contextlib.contextmanager
def rewound(tensors: list[Earlier], rebound: list[Earlier]) -> Iterator[None]:
    """Restore the earlier values during the `with` block, and the present values afterwards.

    The values of `tensors` are written into their own memory, so that views follow. The tensors in
    `rebound` get their earlier `.data` back.
    """
    # An engine may have freed the memory of a parameter that it gathered.
    tensors = [e for e in tensors if all(storage.nbytes() for storage in storages([e.memory]))]
    present = [earlier.memory.clone() for earlier in tensors]
    present_data = [(earlier.tensor, earlier.tensor.data) for earlier in rebound]
    with torch_tensor.keeping_versions([earlier.tensor for earlier in tensors]):
        try:
            for earlier in tensors:
                _write(earlier.memory, earlier.copy)
            for earlier in rebound:
                earlier.tensor.data = earlier.memory
            yield
        finally:
            for tensor, memory in present_data:
                tensor.data = memory
            for earlier, values in zip(tensors, present, strict=True):
                _write(earlier.memory, values)


def _write(memory: Tensor, values: Tensor | None) -> None:
    """Copy `values` into `memory`, which may be an expanded tensor."""
    assert values is not None
    if memory.layout == torch.strided and 0 in memory.stride():
        memory = without_repeats(memory)
        values = values[tuple(map(slice, memory.shape))]
    memory.copy_(values)
