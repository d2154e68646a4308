"""A storage that has no memory yet, and the recording that it belongs to."""

import enum
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from paraminit import rng
from paraminit._compat import torch_ops
from paraminit._compat.frames import Site, user_site
from paraminit.base.views import View
from paraminit.errors import NotMaterializedError
from paraminit.tape.graph import CPU, Node, Ref, Write, as_whole
from paraminit.tape.replay.caches import Memo
from paraminit.tape.replay.memory import allocate_host
from paraminit.tape.replay.run import evaluate, replay
from paraminit.tape.tensor.early_fills import LARGE, note_early, warn_if_large

MAX_DEPTH = 2048
# Held while a thread reads or changes a cell or a placeholder. Recording is Python code, which runs
# on one thread at a time anyway, so a lock for each cell would gain nothing.
lock = threading.RLock()


@dataclass(eq=False)
class Tape:
    """What the placeholders of one block have in common."""

    is_open: bool = False
    memo: Memo | None = None
    # Where the default generator stood when the block began.
    entry: rng.Position | None = None
    # Where a random value first reached Python. It cannot be redrawn from another seed.
    random_read: Site | None = None
    # Counts the rejected elements of a whole draw, and says how many ranks shared the work.
    search: Callable[[rng.Rounds], tuple[list[int], int]] | None = None
    # Of the tensors that a model was waiting with, and that were computed whole after all.
    early_bytes: int = 0
    # Whether a collective fills a placeholder, where it would otherwise refuse it.
    fills_on_use: bool = False
    seconds: float = 0.0  # that the block took

    def note_random_read(self) -> None:
        self.random_read = self.random_read or user_site()

    def note_early(self, size: int, what: str) -> None:
        was_large, self.early_bytes = self.early_bytes >= LARGE, self.early_bytes + size
        if not was_large:  # warn once
            warn_if_large(self.early_bytes, what)


class CellState(enum.Enum):
    """The lifecycle of a cell, which docs/how-it-works.md draws."""

    TEMPORARY = enum.auto()  # no values, and no model waits for them
    IN_MODEL = enum.auto()  # no values until a lazy model is materialized
    FILLED = enum.auto()


@dataclass(slots=True, eq=False, repr=False)
class Cell:
    """What all views of one placeholder share: `node` until it has memory, `real` afterwards."""

    node: Node
    tape: Tape
    device: torch.device = CPU
    state: CellState = CellState.TEMPORARY
    real: torch.Tensor | None = None
    # The held cell from which this one was computed.
    parent: "Cell | None" = None
    # For a shard: the tensor it was cut from.
    whole: Node | None = None
    lease: object = None  # a `sharding.Lease`
    # It comes from `DTensor.from_local`, so each rank recorded only its own part of the tensor.
    is_part: bool = False
    # The process groups over which a plain `distribute_tensor` would have sent the first rank's.
    sent_over: tuple[Any, ...] = ()
    # The cell that torch.distributed moved to the mesh's device, to make this one.
    moved_from: "Cell | None" = None
    is_sharded: bool = False
    # Sharding put another parameter in this one's place, so asking for its gradient is an error.
    is_replaced: bool = False
    is_page_locked: bool = False
    # Its device has room for a part of it only, so a fill before sharding uses the host's memory.
    fills_early_on_host: bool = False
    # How many elements past an aligned address its memory would begin, as in a mapped file.
    misalignment: int = 0
    dtype: torch.dtype = field(init=False)
    # Whether operators are to give the CPU's bits, wherever the result will live.
    on_host: bool = field(init=False)

    def __post_init__(self) -> None:
        self.dtype, self.on_host = self.node.dtype, self.device.type == "cpu"

    @property
    def stays_lazy(self) -> bool:
        """Whether a use is recorded. If not, a use turns the placeholder into a real tensor."""
        if self.state is not CellState.TEMPORARY:
            return self.state is CellState.IN_MODEL
        return self.tape.is_open or (
            self.parent is not None and self.parent.state is CellState.IN_MODEL
        )

    def ref(self, view: View) -> Ref:
        if isinstance(self.node, Write) and self.node.depth > MAX_DEPTH:
            self.node = as_whole(self.node, "it is read after thousands of partial writes")
        return Ref(self.node, view)

    def layout(self, view: View) -> View:
        """`view` as an operator would find it in memory. BLAS results depend on the alignment."""
        return view._replace(offset=view.offset + self.misalignment)

    def read(self, view: View) -> torch.Tensor:
        """A copy of some values, on the host."""
        with lock:
            if self.real is not None:  # another thread has just filled it
                with torch_ops.plain_torch():
                    return self.real.as_strided(*view).to(CPU, copy=True)
            self.check_readable()
            return evaluate(self.ref(view), self.tape.memo, self.layout(view))

    def check_readable(self) -> None:
        if self.whole is not None:
            raise NotMaterializedError(
                f"{user_site()} needs the values of a sharded parameter that has none yet. "
                "Call paraminit.materialize(model) after sharding it."
            )
        if self.node.is_random:
            self.tape.note_random_read()

    def compute(self, device: torch.device, *, defer: bool = False) -> torch.Tensor:
        """Memory with this cell's values. The cell itself is left as it is."""
        numel = self.node.numel
        with torch_ops.plain_torch():
            if device.type == "cpu" and not self.is_page_locked:
                flat = self._allocate_on_host(numel)
            else:
                locked = self.is_page_locked and device.type == "cpu"
                flat = torch.empty(numel, dtype=self.dtype, device=device, pin_memory=locked)
            replay(Ref(self.node, View.flat(numel)), flat, defer=defer)
        return flat

    def _allocate_on_host(self, numel: int) -> torch.Tensor:
        """Aligned as the plain tensor would be, since a forward pass on the CPU depends on that."""
        flat = allocate_host(View.flat(self.misalignment + numel), self.dtype)
        if self.misalignment:
            storage = flat.untyped_storage()[self.misalignment * self.dtype.itemsize :]
            flat = flat.new_empty(0).set_(storage, 0, (numel,), (1,))
        return flat

    def install(self, real: torch.Tensor) -> None:
        self.real, self.device = real, real.device
        self.state, self.parent, self.whole = CellState.FILLED, None, None
        self.moved_from = self.lease = None
        del self.node

    def fill_now(self, why: str) -> torch.Tensor:
        """Give up on deferring this cell."""
        with lock:
            if self.real is not None:
                return self.real
            self.check_readable()
            if self.state is CellState.IN_MODEL:
                size = self.node.numel * self.dtype.itemsize
                self.tape.note_early(size, f"A lazy model is being filled for {why}")
            real = self.compute(CPU if self.fills_early_on_host else self.device)
            note_early(real, why)
            self.install(real)
            return real
