"""A storage that has no memory yet, and the recording that it belongs to."""

import torch

from paraminit import rng
from paraminit._compat import torch_ops
from paraminit._compat.frames import Site, user_site
from paraminit.errors import NotMaterializedError
from paraminit.tape.geometry import View
from paraminit.tape.memo import Memo
from paraminit.tape.nodes import Invocation, Node, Ref, Write, as_whole
from paraminit.tape.replay import evaluate, replay

MAX_DEPTH = 2048
CPU = torch.device("cpu")
_WHY_EARLY = "_paraminit_why_early"


class Tape:
    """What the placeholders of one block have in common."""

    def __init__(self) -> None:
        self.is_open = False
        self.memo: Memo | None = None
        # Where a random value first reached Python. It cannot be redrawn from another seed.
        self.random_read: Site | None = None

    def note_random_read(self) -> None:
        self.random_read = self.random_read or user_site()


class Cell:
    """What all views of one placeholder share: `node` until it has memory, `real` afterwards."""

    __slots__ = (
        "device",
        "dtype",
        "is_held",
        "is_page_locked",
        "is_sharded",
        "is_stale",
        "node",
        "on_host",
        "parent",
        "real",
        "tape",
        "whole",
    )

    def __init__(self, node: Node, tape: Tape, device: torch.device = CPU) -> None:
        self.node = node
        self.dtype = node.dtype
        self.tape = tape
        self.device = device
        self.real: torch.Tensor | None = None
        self.is_page_locked = False
        # Whether operators are to give the CPU's bits, wherever the result will live.
        self.on_host = device.type == "cpu"
        # A lazy model holds this cell, or `parent`, from which this one was computed.
        self.is_held = False
        self.parent: Cell | None = None
        # For one rank's part of a tensor: the tensor it was cut from.
        self.whole: Node | None = None
        self.is_sharded = False
        self.is_stale = False

    @property
    def is_loose(self) -> bool:
        """Whether no `materialize` is coming for this cell, so that any use must fill it."""
        if self.is_held or self.tape.is_open:
            return False
        return self.parent is None or not self.parent.is_held

    def ref(self, view: View) -> Ref:
        if isinstance(self.node, Write) and self.node.depth > MAX_DEPTH:
            self.node = as_whole(self.node, "it is read after thousands of partial writes")
        return Ref(self.node, view)

    def write(
        self,
        view: View,
        function: Invocation | None,
        operands: tuple[Ref, ...],
        label: str = "",
        site: Site | None = None,
    ) -> None:
        """`view` and `operands` must be coalesced together."""
        source, part = operands[0]
        flat = View.flat(self.node.numel)
        is_same = source.dtype == self.dtype and source.numel == self.node.numel
        if function is None and is_same and view == part == flat:
            self.node = source
        else:
            self.node = Write(self.node, view, function, operands, label, site)

    def read(self, view: View) -> torch.Tensor:
        """A copy of some values, on the host."""
        self.check_readable()
        return evaluate(self.ref(view), self.tape.memo)

    def check_readable(self) -> None:
        if self.whole is not None:
            raise NotMaterializedError(
                f"{user_site()} needs the values of a sharded parameter that has none yet. "
                "Call paraminit.materialize(model) after sharding it."
            )
        if self.node.is_random:
            self.tape.note_random_read()

    def compute(self, device: torch.device) -> torch.Tensor:
        """Memory with this cell's values. The cell itself is left as it is."""
        numel = self.node.numel
        with torch_ops.plain_torch():
            if device.type == "cpu" and not self.is_page_locked:
                storage = rng.allocate(numel * self.dtype.itemsize)
                flat = torch.empty(0, dtype=self.dtype, device=CPU).set_(storage)
            else:
                locked = self.is_page_locked and device.type == "cpu"
                flat = torch.empty(numel, dtype=self.dtype, device=device, pin_memory=locked)
            replay(Ref(self.node, View.flat(numel)), flat)
        return flat

    def install(self, real: torch.Tensor) -> None:
        self.real, self.device = real, real.device
        self.is_held, self.parent, self.whole = False, None, None
        del self.node

    def fill_now(self, why: str) -> torch.Tensor:
        """Give up on deferring this cell."""
        if self.real is not None:
            return self.real
        self.check_readable()
        real = self.compute(self.device)
        with torch_ops.no_torch_function():
            setattr(real.untyped_storage(), _WHY_EARLY, f"{why} at {user_site()}")
        self.install(real)
        return real


def why_early(tensor: torch.Tensor) -> str | None:
    """What made a placeholder take whole memory before `materialize`, if this tensor was one."""
    if tensor.layout != torch.strided or torch.nn.parameter.is_lazy(tensor):
        return None
    return getattr(tensor.untyped_storage(), _WHY_EARLY, None)
