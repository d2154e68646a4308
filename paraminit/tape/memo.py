"""A small cache for constructors that read values as they go."""

import threading

import torch

from paraminit.tape.nodes import Literal, Node, Ref, Result, Write

MAX_BYTES = 16 << 20
MAX_ENTRIES = 256


class Memo:
    """The storages computed last, so that a loop of update and read is not quadratic."""

    def __init__(self) -> None:
        self.known: dict[Node, Literal] = {}
        self._bytes = 0
        self._lock = threading.Lock()

    def remember(self, ref: Ref, values: torch.Tensor) -> None:
        node, view = ref
        if not isinstance(node, Write | Result) or values.dtype != node.dtype:
            return
        if view.numel != node.numel or not view.is_nested or values.nbytes > MAX_BYTES // 4:
            return
        flat = torch.empty(node.numel, dtype=node.dtype, device="cpu")
        view.on(flat).copy_(values)
        with self._lock:
            if node not in self.known:
                self.known[node] = Literal(flat)
                self._bytes += flat.nbytes
            while self._bytes > MAX_BYTES or len(self.known) > MAX_ENTRIES:
                self._bytes -= self.known.pop(next(iter(self.known))).values.nbytes
