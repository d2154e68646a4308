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
    """Return a time that is later than every node so far, and earlier than any future node."""
    return Blank(torch.uint8, 0).time


def whole_value(tensor: torch.Tensor, shape: torch.Size, earlier: Recording | None) -> Ref | None:
    """Return a placeholder's value or, for a shard, the value of the tensor it was cut from.

    Returns None if that value does not fit `shape`. `earlier` is an older recording of the whole
    tensor, from which the strides are taken.
    """
    assert isinstance(tensor, Placeholder)
    whole = tensor._cell.whole
    if whole is None:
        return ref_of(tensor) if tensor.shape == shape else None
    if earlier and (earlier.shape, earlier.ref.node.numel) == (shape, whole.numel):
        return Ref(whole, earlier.ref.view)  # a cast keeps the strides
    return Ref(whole, View.contiguous(shape)) if whole.numel == shape.numel() else None


def changes(before: Ref, after: Ref, box: Region, own: Container[Node] = ()) -> list[Node]:
    """Return the nodes that give `box` of `after` other values than `before` has there.

    Copies and casts do not count. Nor does a read of a source, such as a checkpoint, unless its
    node is in `own` and its values now lie at other elements than in `before`.
    """
    if before == after:
        return []
    old_parts = set(_parts(Ref(before.node, before.view.box(box))))
    parts = _parts(Ref(after.node, after.view.box(box)))
    new = (node for node, piece in parts if (node, piece) not in old_parts)
    return [node for node in new if _is_computed(node) or node in own]


def is_cast_of(before: Ref, after: Ref) -> bool:
    """Return whether the values differ only by copies and casts that move no element."""
    is_alike = before.view.shape == after.view.shape
    return is_alike and (before == after or set(_parts(before)) == set(_parts(after)))


def steps_of(value: Ref) -> list[Node]:
    """Return the last steps, other than copies and casts, that made the parts of a value."""
    return [node for node, _ in _parts(value)]


def changes_after_sharding(tensor: torch.Tensor) -> list[Node]:
    """Return the steps of a shard's value that were recorded after it was cut, except loads."""
    assert isinstance(tensor, Placeholder)
    if (whole := tensor._cell.whole) is None:
        return []
    nodes = steps_of(ref_of(tensor))
    return [node for node in nodes if node.time > whole.time and _is_computed(node)]


def ancestors(nodes: Iterable[Node], without: Iterable[Node] = ()) -> Iterator[Node]:
    """Yield `nodes` and all their ancestors, without passing through the nodes in `without`."""
    seen, stack = set(without), list(nodes)
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            yield node
            stack += node.parents()


def sources_in(value: torch.Tensor | Source) -> list[Source]:
    """Return the sources that computing `value` would read. A shard counts as its whole tensor."""
    if isinstance(value, torch.Tensor):
        assert isinstance(value, Placeholder)
        root = value._cell.whole or value._cell.node
    else:
        root = External(value)
    return [node.source for node in ancestors([root]) if isinstance(node, External)]


class SourceFinder:
    """Does `sources_in` for many placeholders, and visits their shared history only once.

    It returns only the sources that `wanted` accepts. These should be few, since they are cached
    for every node.
    """

    def __init__(self, wanted: Callable[[Source], object]) -> None:
        self._wanted = wanted
        self._externals: dict[Node, tuple[External, ...]] = {}

    def sources_in(self, tensor: torch.Tensor) -> list[Source]:
        assert isinstance(tensor, Placeholder)
        root = tensor._cell.whole or tensor._cell.node
        stack = [root]
        while stack:
            if (node := stack.pop()) in self._externals:
                continue
            parents = node.parents()
            if unknown := [parent for parent in parents if parent not in self._externals]:
                stack += [node, *unknown]
                continue
            direct = [node] if isinstance(node, External) and self._wanted(node.source) else []
            inherited = (external for parent in parents for external in self._externals[parent])
            self._externals[node] = tuple(dict.fromkeys([*direct, *inherited]))
        return [external.source for external in self._externals[root]]


def _parts(ref: Ref) -> Iterator[tuple[Node, Piece]]:
    """Follow each part of a value back through copies and casts, to the step that made it."""
    target = View.contiguous(ref.view.shape)
    stack = [(ref.node, Piece(*coalesce(ref.view, target)))] if target.numel else []
    while stack:
        node, piece = stack.pop()
        for segment in Planner({}).split(node, piece, node.dtype)[0]:
            if isinstance(segment.node, Write) and segment.node.function is None:
                ((source, view),) = segment.operands
                stack.append((source, Piece(view, segment.piece.target)))
            else:
                yield segment.node, Piece(*coalesce(*segment.piece))


def _is_computed(node: Node) -> bool:
    return not isinstance(node, External)
