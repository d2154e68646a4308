"""Work out what a region of a node is made from, without computing anything.

The planner walks back from the node and intersects the region with the view of each `Write`. The
part outside the view goes on to the storage's earlier contents. The part inside goes on to the
operand of a copy. It becomes a segment instead if the write has a function, or is a cast that
cannot be skipped. A part that reaches any other kind of node becomes a segment too.
`Planner.program` then plans the segments' operands in the same way.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from paraminit.base.views import IrregularOverlap, Piece, View, coalesce, intersect
from paraminit.tape.graph import Node, Ref, Write, as_whole

# A write that would leave more pieces of the region than this is not subtracted from the region.
MAX_OPEN_PIECES = 16
# Planning raises `Tangled` once its repeated visits to partial writes exceed both this number and
# three times its distinct visits.
MIN_REPEATS = 256


class Tangled(Exception):
    """Parts of `storage` depend on one another, so a replay by region would repeat much work."""

    def __init__(self, storage: Write) -> None:
        self.storage = storage


class Segment(NamedTuple):
    """Part of a wanted tensor, and the node that it comes from.

    For a `Write`, the values are its function or cast of `operands`. For any other node, they are
    the elements `piece.source` of that node.
    """

    node: Node
    piece: Piece
    operands: tuple[Ref, ...] = ()

    def chunks(self, limit: int) -> list["Segment"]:
        """Cut this segment into segments of at most `limit` elements."""
        if self.piece.source.numel <= limit:
            return [self]
        # Operands have the piece's shape, so the same limit cuts them in the same places.
        pieces = list(self.piece.chunks(limit))
        columns = [
            [Ref(node, part.source) for part in Piece(view, view).chunks(limit)]
            if view.shape
            else [Ref(node, view)] * len(pieces)
            for node, view in self.operands
        ]
        rows = zip(pieces, *columns, strict=True)
        return [Segment(self.node, piece, tuple(operands)) for piece, *operands in rows]


class Planner:
    """Splits regions into segments.

    `known` has a `Literal` for the nodes and regions that are already computed. With `gives_up`,
    the planner raises `Tangled` when it repeats too much work.
    """

    def __init__(self, known: Mapping[Any, Any], gives_up: bool = False) -> None:
        self.known, self._gives_up = known, gives_up
        self._followed: set[tuple[Write, View]] = set()
        self._repeats = 0
        self.wholes: dict[Node, Node] = {}

    def split(self, node: Node, piece: Piece, dtype: torch.dtype) -> tuple[list[Segment], bool]:
        """Follow `piece` back through copies and partial writes, for a target of `dtype`.

        Returns the segments, and whether they overlap, in which case they must be written in order.
        """
        segments: list[Segment] = []
        overlapping = False
        stack: list[Segment | tuple[Node, list[Piece]]] = [(node, [piece])]
        while stack:
            item = stack.pop()
            if isinstance(item, Segment):
                segments.append(item)
                continue
            node, pieces = item
            node = self._skip_disjoint_writes(node, pieces)
            if not isinstance(node, Write):
                segments += [Segment(node, Piece(*coalesce(*piece))) for piece in pieces]
                continue
            try:
                cuts = [intersect(piece, node.view) for piece in pieces]
            except IrregularOverlap:
                stack.append((self._whole(node), pieces))
                continue
            for hit in (hit for inside, _ in cuts for hit in inside):
                if self._gives_up and node.before is not None:
                    self._count(node, hit.piece.source)
                operands = tuple(
                    Ref(ref.node, hit.through(ref.view)) if ref.view.shape else ref
                    for ref in node.operands
                )
                # A segment is cast only when it is written out, so at most one cast can be skipped.
                if node.function is None and node.dtype in (dtype, operands[0].node.dtype):
                    source, view = operands[0]
                    stack.append((source, [Piece(view, hit.piece.target)]))
                else:
                    stack.append(Segment(node, hit.piece, operands))
            rest = [piece for _, outside in cuts for piece in outside]
            if len(rest) > MAX_OPEN_PIECES:
                # With many partial writes, fill the whole region first and overwrite parts of it.
                # Subtracting each write from the region would take quadratic time.
                rest, overlapping = pieces, True
            if rest and node.before is not None:
                stack.append((node.before, rest))
        return segments, overlapping

    def program(self, operands: tuple[Ref, ...]) -> dict[Ref, list[Segment]]:
        """Return the segments of each operand and of every temporary it needs, earliest first."""
        tasks: dict[Ref, list[Segment]] = {}
        stack = list(operands)
        while stack:
            ref = stack.pop()
            if ref not in tasks:
                view = ref.view.unexpanded()
                piece = Piece(view, View.contiguous(view.shape))
                if not view.shape:
                    piece = Piece(*coalesce(*piece))
                if self.known and (values := self.known.get(ref)):
                    tasks[ref] = [Segment(values, Piece(piece.target, piece.target))]
                    continue
                tasks[ref] = self.split(ref.node, piece, ref.node.dtype)[0]
                stack += [operand for segment in tasks[ref] for operand in segment.operands]
        return dict(sorted(tasks.items(), key=lambda task: task[0].node.time))

    def _count(self, write: Write, view: View) -> None:
        """Count a visit to a partial write, and raise `Tangled` after too many repeats."""
        self._repeats += (write, view) in self._followed
        self._followed.add((write, view))
        if self._repeats > max(MIN_REPEATS, 3 * len(self._followed)):
            versions = (node for node, _ in self._followed if node.numel == write.numel)
            raise Tangled(max(versions, key=lambda node: node.time))

    def _skip_disjoint_writes(self, node: Node, pieces: list[Piece]) -> Node:
        """Step back past the writes that cannot touch `pieces`, and prefer a cached node."""
        if isinstance(node, Write) and node.before is not None:
            low = min(piece.source.offset for piece in pieces)
            high = max(piece.source.end for piece in pieces)
            while isinstance(node, Write) and node.before and node.base and node not in self.known:
                if node.end > low and node.view.offset < high:
                    break
                node = node.before if node.span[1] > low and node.span[0] < high else node.base
        return self.known.get(node, node)

    def _whole(self, write: Write) -> Node:
        if write not in self.wholes:
            self.wholes[write] = as_whole(write, "its views overlap irregularly")
        return self.wholes[write]
