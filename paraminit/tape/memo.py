"""A small cache for constructors that read values as they go."""

import threading
from collections.abc import Iterable

import torch

from paraminit.tape.nodes import Call, Literal, Node, Ref, Result, Write

MAX_BYTES = 16 << 20
MAX_ENTRIES = 256
LONG_HISTORY = 16
SUMMARY_RATIO = 8


class Memo:
    """The storages computed last, so that a loop of update and read is not quadratic."""

    def __init__(self) -> None:
        self.known: dict[Node, Literal] = {}
        self._bytes = 0
        self._lock = threading.Lock()
        self._wanted: Node | None = None

    def note_effort(self, steps: Iterable[Ref]) -> None:
        """If part of a small storage took many steps to compute, ask to cache all of it."""
        parts = [node for node, view in steps if view.numel < node.numel and _fits(node)]
        if len(parts) > LONG_HISTORY:
            self._wanted = parts[-1]

    def take_wanted(self) -> Node | None:
        node, self._wanted = self._wanted, None
        return None if node in self.known else node

    def remember(self, ref: Ref, values: torch.Tensor) -> None:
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
            while self._bytes > MAX_BYTES or len(self.known) > MAX_ENTRIES:
                self._bytes -= self.known.pop(next(iter(self.known))).values.nbytes


def keep_if_summary(call: Call, tensors: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
    """Have a call hold on to small outputs of large arguments, for as long as the tape needs it.

    Resizing an embedding reads its covariance several times, and then computes new rows from it.
    """
    given, made = (sum(tensor.nbytes for tensor in each) for each in (tensors, outputs))
    if given >= max(MAX_BYTES, SUMMARY_RATIO * made) and not call.is_random:  # seeds may change
        call.outputs = outputs


def _fits(node: Node) -> bool:
    return isinstance(node, Write | Result) and node.numel * node.dtype.itemsize <= MAX_BYTES // 4
