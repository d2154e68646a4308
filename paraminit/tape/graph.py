"""The tape: an immutable graph whose every node is the contents of one flat storage.

A write makes a new node and leaves the old one as it was. Nodes point only at what they were
made from, so a value that is overwritten unread is freed at once and never computed.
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
    """`label` and `site` say what the user asked for, and where. Plain copies have neither."""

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
        self.position: rng.Position | None = None  # of the generator, if this node draws from it

    def parents(self) -> Sequence["Node"]:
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
        self.why_early: str | None = None  # if they come from an operator that could not wait


class Drawn(Node):
    """A stretch of the random stream."""

    __slots__ = ("draw", "rejected", "searched_by")
    position: rng.Position

    def __init__(self, draw: rng.Draw, position: rng.Position, label: str, site: Site) -> None:
        super().__init__(draw.dtype, draw.numel, label, site)
        self.draw = draw
        self.position = position
        self.is_random = True
        # What a search found: how many elements are out of bounds now, and after further rounds.
        self.rejected: Mapping[rng.Bounds, Sequence[int]] = _NOT_SEARCHED
        self.searched_by = 0  # ranks

    def fill(self, start: int, out: torch.Tensor, row_stride: int | None = None) -> None:
        rng.fill(self.draw, self.position, start, out, row_stride)

    def rounds(self, bounds: rng.Bounds) -> rng.Rounds | None:
        """These values as the rounds so far of a rejection loop, if they can be seen as that."""
        return rng.Rounds(self.draw, bounds, (self.position,))


class Redrawn(Drawn):
    """`earlier` where that is within `bounds`, and elsewhere the same draw made from `position`."""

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
        nodes, todo = [], [self.source]
        while todo:
            source = todo.pop()
            if isinstance(source, RecordedSource):
                nodes.append(source.ref.node)
            todo += source.inputs
        return nodes

    @property
    def is_on_host(self) -> bool:
        return self.source.device.type == "cpu"


class TensorIndex(NamedTuple):
    """Stands for a tensor among an operator's stored arguments."""

    number: int


class Invocation(NamedTuple):
    """An operator and its arguments, with a `TensorIndex` for each tensor."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, tensors: Sequence[torch.Tensor], **more: Any) -> Any:
        kwargs = {name: _bound(value, tensors) for name, value in self.kwargs.items()}
        return self.op(*(_bound(value, tensors) for value in self.args), **(kwargs | more))


# Not nested in its caller: a recursive closure is a reference cycle, which keeps tensors alive.
def _bound(value: Any, tensors: Sequence[torch.Tensor]) -> Any:
    if isinstance(value, TensorIndex):
        return tensors[value.number]
    return [_bound(item, tensors) for item in value] if isinstance(value, list) else value


class Write(Node):
    """`before`, with `view` set to an elementwise function of `operands`, or to a copy of one.

    `view` is coalesced, and the operands have its shape, except those that the function must
    see as 0-d. `before` is None when all of it is overwritten.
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
        # `depth` estimates the cost of searching the partial writes. Strided ones cost more.
        cost = 1 if view.strides == (1,) else 8
        self.depth: int = cost + (before.depth if isinstance(before, Write) else 0)
        # All the partial writes since `base` lie within `span`, so other parts can skip them all.
        self.base, self.span = before, (view.offset, self.end)
        if isinstance(before, Write) and before.before is not None:
            low, high = before.span
            self.base, self.span = before.base, (min(low, view.offset), max(high, self.end))

    def parents(self) -> Sequence[Node]:
        nodes = [operand.node for operand in self.operands]
        return nodes if self.before is None else [self.before, *nodes]


class Argument(NamedTuple):
    """A value, and the memory layout in which an operator saw it (its bits may depend on that)."""

    ref: Ref
    layout: View
    device: torch.device = CPU


class Call(Node):
    """Work that needs whole tensors. It holds no storage itself: `Result`s point at it."""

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
        # Kept once a read has needed them, if they are small and would be costly to make again.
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
    """The same contents, computed by applying the write to its whole storage."""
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
    view: View
    function: Invocation | None

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        storage, *operands = tensors
        self.view.on(storage).copy_(self.function(operands) if self.function else operands[0])
        return [storage]
