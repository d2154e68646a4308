"""`Cell`, a storage that has no memory yet, and `Tape`, the recording that it belongs to."""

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

# A storage whose `Write.depth` is greater than this is replayed whole; see `Cell.ref`.
MAX_DEPTH = 2048
# A thread acquires this lock to read or change any cell or placeholder. Recording is Python code,
# which runs on one thread at a time anyway, so a lock for each cell would gain nothing.
lock = threading.RLock()


@dataclass(eq=False)
class Tape:
    """The state that the placeholders of one `InitContext` block share."""

    is_open: bool = False
    memo: Memo | None = None
    # The default generator's position when the block began.
    entry: rng.Position | None = None
    # The line at which a random value first reached Python. After such a read, the draws cannot be
    # redone from another seed.
    random_read: Site | None = None
    # A function that counts the rejected elements of a whole draw, and also returns how many ranks
    # shared the work.
    search: Callable[[rng.Rounds], tuple[list[int], int]] | None = None
    # The total size of the tensors of lazy models that had to be computed whole and early.
    early_bytes: int = 0
    # Whether a collective on a placeholder fills it. Otherwise the collective raises.
    fills_on_use: bool = False
    seconds: float = 0.0  # how long the block took

    def note_random_read(self) -> None:
        self.random_read = self.random_read or user_site()

    def note_early(self, size: int, what: str) -> None:
        """Add `size` to `early_bytes`, and warn when the total first becomes large."""
        was_large, self.early_bytes = self.early_bytes >= LARGE, self.early_bytes + size
        if not was_large:  # warn once
            warn_if_large(self.early_bytes, what)


class CellState(enum.Enum):
    """The lifecycle of a cell, which docs/maintainers/design.md draws."""

    TEMPORARY = enum.auto()  # no values, and no model waits for them
    IN_MODEL = enum.auto()  # no values until a lazy model is materialized
    FILLED = enum.auto()


@dataclass(slots=True, eq=False, repr=False)
class Cell:
    """The storage that the views of a placeholder share.

    Its contents are `node` until it is filled, and the flat tensor `real` afterwards.
    """

    node: Node
    tape: Tape
    device: torch.device = CPU
    state: CellState = CellState.TEMPORARY
    real: torch.Tensor | None = None
    # The cell of a lazy model from which this cell was computed.
    parent: "Cell | None" = None
    # For a shard: the value of the whole tensor that it was cut from.
    whole: Node | None = None
    lease: object = None  # for a lazy shard: the `sharding.Lease` that keeps DTensor patched
    # Whether it came from `DTensor.from_local`, so that each rank recorded only its own part.
    is_part: bool = False
    # The process groups over which a stock `distribute_tensor` would have sent rank 0's values.
    sent_over: tuple[Any, ...] = ()
    # The original cell, if torch.distributed made this cell by a move to the mesh's device.
    moved_from: "Cell | None" = None
    is_sharded: bool = False  # whether shards were cut from this cell; a shard has `whole` instead
    # Whether sharding replaced this parameter, so that asking for its gradient is an error.
    is_replaced: bool = False
    is_page_locked: bool = False
    # Whether an early fill uses host memory, because the device has room for a shard only.
    fills_early_on_host: bool = False
    # How many elements past an aligned address the plain tensor would begin, as in a mapped file.
    misalignment: int = 0
    dtype: torch.dtype = field(init=False)
    # Whether operators must give the CPU's bits, even if the cell is filled on another device.
    needs_cpu_values: bool = field(init=False)

    def __post_init__(self) -> None:
        self.dtype, self.needs_cpu_values = self.node.dtype, self.device.type == "cpu"

    @property
    def stays_lazy(self) -> bool:
        """Whether operations on this cell are recorded. If not, its first use fills it."""
        if self.state is not CellState.TEMPORARY:
            return self.state is CellState.IN_MODEL
        return self.tape.is_open or (
            self.parent is not None and self.parent.state is CellState.IN_MODEL
        )

    def ref(self, view: View) -> Ref:
        """Return the current value of `view`. A very long chain of writes is made a `Call`."""
        if isinstance(self.node, Write) and self.node.depth > MAX_DEPTH:
            self.node = as_whole(self.node, "it is read after thousands of partial writes")
        return Ref(self.node, view)

    def layout(self, view: View) -> View:
        """Return `view` with the alignment it would have in memory, on which BLAS bits depend."""
        return view._replace(offset=view.offset + self.misalignment)

    def read(self, view: View) -> torch.Tensor:
        """Return a host copy of the values in `view`, without filling the cell."""
        with lock:
            if self.real is not None:  # another thread has just filled it
                with torch_ops.plain_torch():
                    return self.real.as_strided(*view).to(CPU, copy=True)
            self.check_readable()
            return evaluate(self.ref(view), self.tape.memo, self.layout(view))

    def check_readable(self) -> None:
        """Raise if this cell is a shard. Otherwise, tell the tape if random values are read."""
        if self.whole is not None:
            raise NotMaterializedError(
                f"{user_site()} needs the values of a sharded parameter that has none yet. "
                "Call paraminit.materialize(model) after sharding it."
            )
        if self.node.is_random:
            self.tape.note_random_read()

    def compute(self, device: torch.device, *, defer: bool = False) -> torch.Tensor:
        """Return new flat memory with this cell's values. The cell itself does not change."""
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
        """Allocate with the plain tensor's alignment, which can affect a CPU forward pass."""
        flat = allocate_host(View.flat(self.misalignment + numel), self.dtype)
        if self.misalignment:
            storage = flat.untyped_storage()[self.misalignment * self.dtype.itemsize :]
            flat = flat.new_empty(0).set_(storage, 0, (numel,), (1,))
        return flat

    def install(self, real: torch.Tensor) -> None:
        """Make the flat tensor `real` this cell's memory, and drop the recording."""
        self.real, self.device = real, real.device
        self.state, self.parent, self.whole = CellState.FILLED, None, None
        self.moved_from = self.lease = None
        del self.node

    def fill_now(self, why: str) -> torch.Tensor:
        """Fill this cell if it is pending, and return its memory. `why` goes in the report."""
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
