"""What one replay computed and a later one may need, such as a QR that feeds many parameters."""

import threading
from typing import Any

import torch

from paraminit.tape.nodes import Call, Literal, Node, Ref

MAX_BYTES = 32 << 20
_ENTRY_BYTES = 1 << 10


class Reuse:
    """`kept` has a call's outputs by its node, and a `Literal` for a storage or a region of one.

    Small values stay until newer ones push them out. Large ones stay until other large work begins,
    so they never add to its peak.
    """

    def __init__(self) -> None:
        self.kept: dict[Node | Ref, Any] = {}
        self._small: dict[Node | Ref, int] = {}
        self._large: set[Node] = set()
        self.recent: set[Node] = set()  # the large values that the outermost replay has kept
        self._bytes = 0
        self._seen: set[Call] = set()
        self._shared: set[Call] = set()
        self._lock = threading.Lock()  # workers keep regions

    def note_needed(self, call: Call) -> None:
        (self._shared if call in self._seen else self._seen).add(call)

    def wants(self, call: Call, outputs: list[torch.Tensor]) -> bool:
        """Whether to keep an intermediate result. A large one must have been needed twice."""
        return call in self._shared or _is_small(outputs)

    def keep(self, key: Node | Ref, value: Literal | list[torch.Tensor]) -> None:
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
            while self._bytes > MAX_BYTES:
                oldest = next(iter(self._small))
                self._bytes -= self._small.pop(oldest)
                del self.kept[oldest]

    def drop_large(self, spare_recent: bool) -> None:
        for node in self._large - (self.recent if spare_recent else set()):
            self._large.remove(node)
            del self.kept[node]


def _is_small(tensors: list[torch.Tensor]) -> bool:
    on_host = all(tensor.is_cpu for tensor in tensors)
    return on_host and sum(tensor.nbytes for tensor in tensors) <= MAX_BYTES // 4
