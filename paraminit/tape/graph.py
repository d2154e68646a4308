"""The tape: an immutable graph in which each node is the contents of one flat storage.

A write makes a new node and leaves the old node as it was. Nodes point only at their inputs, so a
value that is overwritten unread is freed at once and never computed.

The leaves are `Blank`, `Literal`, `Drawn` and `External`. A `Write` is a copy or an elementwise
operation, and can be replayed for any region. Every other operator becomes a `Call`, with a
`Result` for each output, and is replayed on whole tensors. A tensor's value is a `Ref`: a node and
a strided view of it.
"""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from paraminit import rng
from paraminit._compat import torch_settings
from paraminit._compat.frames import Site
from paraminit.base.source import Source
from paraminit.base.views import View

CPU = torch.device("cpu")
_clock = itertools.count()
_NOT_SEARCHED: Mapping[rng.Bounds, Sequence[int]] = {}


class Node:
    """The contents of one flat storage at one moment.

    Attributes:
        label: The operation that the user asked for, for reports. Plain copies have none.
        site: The line of the user's code that asked for it. Plain copies have none.
        time: A counter that orders the nodes as they were recorded.
        is_random: Whether this node or any of its ancestors draws random numbers.
    """

    __slots__ = ("dtype", "is_random", "label", "numel", "position", "site", "time")

    def __init__(
        self, dtype: torch.dtype, numel: int, label: str = "", site: Site | None = None
    ) -> None:
        self.dtype = dtype
        self.numel = numel
        self.label = label
        self.site = site
        self.time = next(_clock)
        self.is_random = False
        self.position: rng.Position | None = None  # the generator's state, if this node draws

    def parents(self) -> Sequence["Node"]:
        """Return the nodes that this node is computed from."""
        return ()


class Ref(NamedTuple):
    """A tensor's value at one moment."""

    node: Node
    view: View


class RecordedSource(Source):
    """A source whose values are a part of this graph."""

    ref: Ref
    is_thread_safe = False  # reading it starts a replay, which belongs to the calling thread


class Blank(Node):
    """Memory that nothing has written."""

    __slots__ = ()


class Literal(Node):
    """Values that are already in memory."""

    __slots__ = ("values", "why_early")

    def __init__(self, values: torch.Tensor, label: str = "", site: Site | None = None) -> None:
        super().__init__(values.dtype, values.numel(), label, site)
        self.values = values
        # Set if the values come from an operator that could not be deferred: its name and line.
        self.why_early: str | None = None


class Drawn(Node):
    """The values of one random fill, `draw`, with the generator starting at `position`."""

    __slots__ = ("draw", "rejected", "searched_by")
    position: rng.Position

    def __init__(self, draw: rng.Draw, position: rng.Position, label: str, site: Site) -> None:
        super().__init__(draw.dtype, draw.numel, label, site)
        self.draw = draw
        self.position = position
        self.is_random = True
        # The cached result of a search (rules/rejection.py): how many elements are out of bounds
        # now, and after each further round.
        self.rejected: Mapping[rng.Bounds, Sequence[int]] = _NOT_SEARCHED
        self.searched_by = 0  # how many ranks shared that search

    def fill(self, start: int, out: torch.Tensor, row_stride: int | None = None) -> None:
        """Write the elements from `start` on into `out`, as `rng.fill` does."""
        rng.fill(self.draw, self.position, start, out, row_stride)

    def rounds(self, bounds: rng.Bounds) -> rng.Rounds | None:
        """Return these values as the rounds of a rejection loop with `bounds`, if possible."""
        return rng.Rounds(self.draw, bounds, (self.position,))


class Redrawn(Drawn):
    """One more round of a rejection loop.

    An element keeps its value from `earlier` if that is within `bounds`. Otherwise it takes its
    value from the same draw, repeated with the generator at `position`.
    """

    __slots__ = ("bounds", "earlier")

    def __init__(
        self, earlier: Drawn, position: rng.Position, bounds: rng.Bounds, site: Site
    ) -> None:
        label = f"redrawn outside [{bounds.low:g}, {bounds.high:g}]"
        super().__init__(earlier.draw, position, label, site)
        self.earlier = earlier
        self.bounds = bounds

    def parents(self) -> Sequence[Node]:
        return (self.earlier,)

    def fill(self, start: int, out: torch.Tensor, row_stride: int | None = None) -> None:
        self._rounds().fill(start, out, row_stride)

    def rounds(self, bounds: rng.Bounds) -> rng.Rounds | None:
        return self._rounds() if bounds == self.bounds else None

    def _rounds(self) -> rng.Rounds:
        nodes: list[Drawn] = [self]
        while isinstance(node := nodes[-1], Redrawn):
            nodes.append(node.earlier)
        return rng.Rounds(self.draw, self.bounds, tuple(node.position for node in nodes[::-1]))


class External(Node):
    """The values of a source, in row-major order."""

    __slots__ = ("source",)

    def __init__(self, source: Source) -> None:
        super().__init__(source.dtype, View.contiguous(source.shape).numel)
        self.source = source
        self.is_random = any(node.is_random for node in self.parents())

    def parents(self) -> Sequence[Node]:
        nodes, stack = [], [self.source]
        while stack:
            source = stack.pop()
            if isinstance(source, RecordedSource):
                nodes.append(source.ref.node)
            stack += source.inputs
        return nodes

    @property
    def is_on_host(self) -> bool:
        return self.source.device.type == "cpu"


class TensorIndex(NamedTuple):
    """Stands for a tensor among an operator's recorded arguments."""

    number: int


class Invocation(NamedTuple):
    """An operator and its arguments, with a `TensorIndex` for each tensor."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, tensors: Sequence[torch.Tensor], **more: Any) -> Any:
        kwargs = {name: _insert_tensors(value, tensors) for name, value in self.kwargs.items()}
        return self.op(*(_insert_tensors(value, tensors) for value in self.args), **(kwargs | more))


# This is not nested in its caller, because a recursive closure is a reference cycle, which would
# keep the tensors alive.
def _insert_tensors(value: Any, tensors: Sequence[torch.Tensor]) -> Any:
    if isinstance(value, TensorIndex):
        return tensors[value.number]
    return [_insert_tensors(item, tensors) for item in value] if isinstance(value, list) else value


class Write(Node):
    """The contents of `before`, with the elements in `view` overwritten.

    The new elements are an elementwise `function` of `operands`. If `function` is None, they are a
    copy of the only operand. `view` is coalesced, and the operands have its shape, except for
    operands that the function must see as 0-d. `before` is None when the whole storage is
    overwritten. The constructor takes the storage's current node as `like`.
    """

    __slots__ = ("base", "before", "depth", "end", "function", "operands", "span", "view")
    base: Node | None
    before: Node | None
    span: tuple[int, int]
    view: View

    def __init__(
        self,
        like: Node,
        view: View,
        function: Invocation | None,
        operands: tuple[Ref, ...],
        label: str = "",
        site: Site | None = None,
    ) -> None:
        super().__init__(like.dtype, like.numel, label, site)
        before: Node | None = like
        if view.numel == like.numel:
            before = None
        elif isinstance(like, Write) and like.view == view:
            before = like.before
        self.before = before
        self.view = view
        self.end = view.end
        self.function = function
        self.operands = operands
        self.is_random = any(node.is_random for node in self.parents())
        # `depth` estimates the cost of searching the chain of partial writes. A strided write costs
        # more than a contiguous one.
        cost = 1 if view.strides == (1,) else 8
        self.depth: int = cost + (before.depth if isinstance(before, Write) else 0)
        # All the partial writes since `base` lie within `span`, so the replay of a region outside
        # `span` can skip straight to `base`.
        self.base, self.span = before, (view.offset, self.end)
        if isinstance(before, Write) and before.before is not None:
            low, high = before.span
            self.base, self.span = before.base, (min(low, view.offset), max(high, self.end))

    def parents(self) -> Sequence[Node]:
        nodes = [operand.node for operand in self.operands]
        return nodes if self.before is None else [self.before, *nodes]


class Argument(NamedTuple):
    """An operator's input, with the layout it had in memory, which can affect the result's bits."""

    ref: Ref
    layout: View
    device: torch.device = CPU


class Call(Node):
    """An operator call that is replayed on whole tensors.

    This node stands for no storage itself: each output is a `Result` that points at it. `layouts`
    are the outputs' layouts, and `reason` tells the report why whole tensors are needed. `settings`
    are torch's global settings at the time of recording, which the replay restores.
    """

    __slots__ = ("arguments", "device", "function", "layouts", "outputs", "reason", "settings")

    def __init__(
        self,
        function: Callable[..., Sequence[torch.Tensor]],
        arguments: Sequence[Argument],
        layouts: Sequence[View],
        reason: str,
        label: str = "",
        site: Site | None = None,
        position: rng.Position | None = None,
        device: torch.device = CPU,
    ) -> None:
        super().__init__(torch.uint8, 0, label, site)
        self.device = device
        self.function = function
        self.arguments = arguments
        self.layouts = layouts
        # The outputs are cached here after a read, if they are small and costly to compute.
        self.outputs: list[torch.Tensor] | None = None
        self.reason = reason
        self.position = position
        self.settings = torch_settings.current()
        self.is_random = position is not None or any(node.is_random for node in self.parents())

    def parents(self) -> Sequence[Node]:
        return [argument.ref.node for argument in self.arguments]


class Result(Node):
    """One output of a call."""

    __slots__ = ("call", "index")

    def __init__(self, call: Call, index: int, dtype: torch.dtype) -> None:
        super().__init__(dtype, call.layouts[index].end)
        self.call = call
        self.index = index
        self.is_random = call.is_random

    def parents(self) -> Sequence[Node]:
        return (self.call,)


def as_whole(write: Write, reason: str) -> Result:
    """Return a node with the same contents as `write`, but computed on the whole storage."""
    flat = View.flat(write.numel)
    before = Literal(torch.zeros(1, dtype=write.dtype, device="cpu"))
    start = Ref(write.before, flat) if write.before else Ref(before, View(flat.shape, (0,)))
    arguments = [Argument(start, flat)]
    arguments += [Argument(ref, View.contiguous(ref.view.shape)) for ref in write.operands]
    call = Call(
        Apply(write.view, write.function), arguments, [flat], reason, write.label, write.site
    )
    result = Result(call, 0, write.dtype)
    call.time = result.time = write.time  # replay runs in order of time
    return result


@dataclasses.dataclass(frozen=True, slots=True)
class Apply:
    """The function of an `as_whole` call: apply a write in place to the first of the tensors."""

    view: View
    function: Invocation | None

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        storage, *operands = tensors
        self.view.on(storage).copy_(self.function(operands) if self.function else operands[0])
        return [storage]
