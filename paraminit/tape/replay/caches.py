"""The two caches of computed values.

`Memo` lasts for an `InitContext` block, and serves constructors that read values as they go.
`Reuse` lasts for one fill, and caches results that several tensors need, such as a QR decomposition
that feeds many parameters.
"""

import threading
from collections.abc import Iterable
from typing import Any

import torch

from paraminit.tape.graph import Call, Literal, Node, Ref, Result, Write

MEMO_BYTES = 16 << 20
MEMO_ENTRIES = 256
LONG_HISTORY = 16
SUMMARY_RATIO = 8


class Memo:
    """Caches the latest small storages, so that a loop of updates and reads is not quadratic."""

    def __init__(self) -> None:
        self.known: dict[Node, Literal] = {}
        self._bytes = 0
        self._lock = threading.Lock()
        self._wanted: Node | None = None

    def note_effort(self, steps: Iterable[Ref]) -> None:
        """If part of a small storage took many steps to compute, ask to cache all of the storage.

        `steps` are the temporaries of a replay. `replay` answers the request when it ends.
        """
        parts = [node for node, view in steps if view.numel < node.numel and _fits(node)]
        if len(parts) > LONG_HISTORY:
            self._wanted = parts[-1]

    def take_wanted(self) -> Node | None:
        """Return and clear the node that `note_effort` asked to cache, unless it is cached."""
        node, self._wanted = self._wanted, None
        return None if node in self.known else node

    def remember(self, ref: Ref, values: torch.Tensor) -> None:
        """Cache a copy of `values` if they are all of a small storage, evicting the oldest."""
        node, view = ref
        is_whole = view.numel == node.numel and view.is_nested and values.dtype == node.dtype
        if not (is_whole and _fits(node)):
            return
        flat = torch.empty(node.numel, dtype=node.dtype, device="cpu")
        view.on(flat).copy_(values)
        with self._lock:
            if node not in self.known:
                self.known[node] = Literal(flat)
                self._bytes += flat.nbytes
            while self._bytes > MEMO_BYTES or len(self.known) > MEMO_ENTRIES:
                self._bytes -= self.known.pop(next(iter(self.known))).values.nbytes


def keep_if_summary(call: Call, tensors: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
    """Cache a call's outputs on its node, if they are small and its arguments are large.

    Resizing an embedding reads its covariance several times, and then computes new rows from it.
    """
    input_bytes = sum(tensor.nbytes for tensor in tensors)
    output_bytes = sum(tensor.nbytes for tensor in outputs)
    # Random results are not cached, since their generator positions may still be changed.
    if input_bytes >= max(MEMO_BYTES, SUMMARY_RATIO * output_bytes) and not call.is_random:
        call.outputs = outputs


def _fits(node: Node) -> bool:
    return isinstance(node, Write | Result) and node.numel * node.dtype.itemsize <= MEMO_BYTES // 4


REUSE_BYTES = 32 << 20
_ENTRY_BYTES = 1 << 10


class Reuse:
    """Caches results between the tensors of one fill.

    `kept` maps a `Call` to its outputs, and a storage's node or a region's `Ref` to a `Literal`.
    Small values stay until newer values evict them. Large values stay until other large work
    begins, so they never add to its peak memory.
    """

    def __init__(self) -> None:
        self.kept: dict[Node | Ref, Any] = {}
        self._small: dict[Node | Ref, int] = {}
        self._large: set[Node] = set()
        self.recent: set[Node] = set()  # the large values cached during the outermost replay
        self._bytes = 0
        self._seen: set[Call] = set()
        self._shared: set[Call] = set()
        self._lock = threading.Lock()  # worker threads cache regions too

    def note_needed(self, call: Call) -> None:
        """Count a use of `call`, so that `wants` can tell which calls are needed twice."""
        (self._shared if call in self._seen else self._seen).add(call)

    def wants(self, call: Call, outputs: list[torch.Tensor]) -> bool:
        """Return whether to cache an intermediate result: it is small, or was needed twice."""
        return call in self._shared or _is_small(outputs)

    def keep(self, key: Node | Ref, value: Literal | list[torch.Tensor]) -> None:
        """Cache `value`, unless it is a large region, and evict the oldest small values."""
        tensors = [value.values] if isinstance(value, Literal) else value
        with self._lock:
            self._bytes -= self._small.pop(key, 0)
            if _is_small(tensors):
                self._small[key] = _ENTRY_BYTES + sum(tensor.nbytes for tensor in tensors)
                self._bytes += self._small[key]
            elif isinstance(key, Node):
                self._large.add(key)
                self.recent.add(key)
            else:
                return
            self.kept[key] = value
            while self._bytes > REUSE_BYTES:
                oldest = next(iter(self._small))
                self._bytes -= self._small.pop(oldest)
                del self.kept[oldest]

    def drop_large(self, spare_recent: bool) -> None:
        spared = self.recent if spare_recent else set()
        for node in self._large - spared:
            self._large.remove(node)
            del self.kept[node]


def _is_small(tensors: list[torch.Tensor]) -> bool:
    on_host = all(tensor.is_cpu for tensor in tensors)
    return on_host and sum(tensor.nbytes for tensor in tensors) <= REUSE_BYTES // 4
