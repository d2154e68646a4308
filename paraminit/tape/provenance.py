"""Compare two recorded values without computing either, and find what a value is made from."""

from collections.abc import Callable, Container, Iterable, Iterator

import torch

from paraminit.base.boxes import Region
from paraminit.base.source import Source
from paraminit.base.views import Piece, View, coalesce
from paraminit.tape.graph import Blank, External, Node, Ref, Write
from paraminit.tape.history import Recording
from paraminit.tape.replay.planning import Planner
from paraminit.tape.tensor.placeholder import Placeholder, ref_of


def now() -> int:
    """The tape's clock: later than every node so far, and earlier than any that follows."""
    return Blank(torch.uint8, 0).time


def whole_value(tensor: torch.Tensor, shape: torch.Size, earlier: Recording | None) -> Ref | None:
    """A placeholder's value or, for a shard, that of the tensor of `shape` that it was cut from."""
    assert isinstance(tensor, Placeholder)
    whole = tensor._cell.whole
    if whole is None:
        return ref_of(tensor) if tensor.shape == shape else None
    if earlier and (earlier.shape, earlier.ref.node.numel) == (shape, whole.numel):
        return Ref(whole, earlier.ref.view)  # a cast keeps the strides
    return Ref(whole, View.contiguous(shape)) if whole.numel == shape.numel() else None


def changes(before: Ref, after: Ref, box: Region, own: Container[Node] = ()) -> list[Node]:
    """The steps that make `box` of `after` more than a copy or a cast of that of `before`.

    Reading a checkpoint is not counted, but moving the values of the `own` nodes is.
    """
    if before == after:
        return []
    kept = set(_parts(Ref(before.node, before.view.box(box))))
    parts = _parts(Ref(after.node, after.view.box(box)))
    new = (node for node, piece in parts if (node, piece) not in kept)
    return [node for node in new if _is_computed(node) or node in own]


def is_cast_of(before: Ref, after: Ref) -> bool:
    """Whether only copies and casts lie between the two, and every element is in its old place."""
    is_alike = before.view.shape == after.view.shape
    return is_alike and (before == after or set(_parts(before)) == set(_parts(after)))


def steps_of(value: Ref) -> list[Node]:
    """The last steps, other than copies and casts, that made the parts of a value."""
    return [node for node, _ in _parts(value)]


def changes_after_sharding(tensor: torch.Tensor) -> list[Node]:
    assert isinstance(tensor, Placeholder)
    if (whole := tensor._cell.whole) is None:
        return []
    nodes = steps_of(ref_of(tensor))
    return [node for node in nodes if node.time > whole.time and _is_computed(node)]


def ancestors(nodes: Iterable[Node], without: Iterable[Node] = ()) -> Iterator[Node]:
    """`nodes` and all that they are made from, but not by way of those in `without`."""
    seen, todo = set(without), list(nodes)
    while todo:
        if (node := todo.pop()) not in seen:
            seen.add(node)
            yield node
            todo += node.parents()


def sources_in(value: torch.Tensor | Source) -> list[Source]:
    """The sources that a placeholder, the tensor that it is a shard of, or a source would read."""
    if isinstance(value, torch.Tensor):
        assert isinstance(value, Placeholder)
        root = value._cell.whole or value._cell.node
    else:
        root = External(value)
    return [node.source for node in ancestors([root]) if isinstance(node, External)]


class SourceFinder:
    """`sources_in` for many placeholders, which visits the history that they share only once.

    It gives only the sources that are `wanted`, which should be few.
    """

    def __init__(self, wanted: Callable[[Source], object]) -> None:
        self._wanted = wanted
        self._found: dict[Node, tuple[External, ...]] = {}

    def sources_in(self, tensor: torch.Tensor) -> list[Source]:
        assert isinstance(tensor, Placeholder)
        todo = [root := tensor._cell.whole or tensor._cell.node]
        while todo:
            if (node := todo.pop()) in self._found:
                continue
            parents = node.parents()
            if unknown := [parent for parent in parents if parent not in self._found]:
                todo += [node, *unknown]
                continue
            own = [node] if isinstance(node, External) and self._wanted(node.source) else []
            inherited = (each for parent in parents for each in self._found[parent])
            self._found[node] = tuple(dict.fromkeys([*own, *inherited]))
        return [each.source for each in self._found[root]]


def _parts(ref: Ref) -> Iterator[tuple[Node, Piece]]:
    """Follow each part of a value back through copies and casts, to the step that made it."""
    target = View.contiguous(ref.view.shape)
    todo = [(ref.node, Piece(*coalesce(ref.view, target)))] if target.numel else []
    while todo:
        node, piece = todo.pop()
        for segment in Planner({}).split(node, piece, node.dtype)[0]:
            if isinstance(segment.node, Write) and segment.node.function is None:
                ((source, view),) = segment.operands
                todo.append((source, Piece(view, segment.piece.target)))
            else:
                yield segment.node, Piece(*coalesce(*segment.piece))


def _is_computed(node: Node) -> bool:
    return not isinstance(node, External)
