"""Work out what a region of a node is made from, without computing anything."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from paraminit.base.views import IrregularOverlap, Piece, View, coalesce, intersect
from paraminit.tape.graph import Node, Ref, Write, as_whole

MAX_OPEN_PIECES = 16
# Planning gives up when it has followed partial writes again this often, and thrice per write.
MIN_REPEATS = 256


class Tangled(Exception):
    """Parts of `storage` depend on one another, so going by region would repeat much work."""

    def __init__(self, storage: Write) -> None:
        self.storage = storage


class Segment(NamedTuple):
    """Part of a wanted tensor: a piece of a leaf node, or a write's function of `operands`."""

    node: Node
    piece: Piece
    operands: tuple[Ref, ...] = ()

    def chunks(self, limit: int) -> list["Segment"]:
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
    """`known` has a `Literal` for the nodes and regions that need no computing."""

    def __init__(self, known: Mapping[Any, Any], gives_up: bool = False) -> None:
        self.known, self._gives_up = known, gives_up
        self._followed: set[tuple[Write, View]] = set()
        self._repeats = 0
        self.wholes: dict[Node, Node] = {}

    def split(self, node: Node, piece: Piece, dtype: torch.dtype) -> tuple[list[Segment], bool]:
        """Follow `piece` back through copies and partial writes, for a target of `dtype`.

        Also says whether the segments overlap, in which case they must be written in order.
        """
        segments: list[Segment] = []
        overlapping = False
        todo: list[Segment | tuple[Node, list[Piece]]] = [(node, [piece])]
        while todo:
            item = todo.pop()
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
                todo.append((self._whole(node), pieces))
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
                    todo.append((source, [Piece(view, hit.piece.target)]))
                else:
                    todo.append(Segment(node, hit.piece, operands))
            rest = [piece for _, outside in cuts for piece in outside]
            if len(rest) > MAX_OPEN_PIECES:
                # With many partial writes, fill the whole region first and overwrite parts of it.
                # Subtracting each write from the region would take quadratic time.
                rest, overlapping = pieces, True
            if rest and node.before is not None:
                todo.append((node.before, rest))
        return segments, overlapping

    def program(self, operands: tuple[Ref, ...]) -> dict[Ref, list[Segment]]:
        """How to make each operand and all that it needs in turn, earliest first."""
        tasks: dict[Ref, list[Segment]] = {}
        todo = list(operands)
        while todo:
            ref = todo.pop()
            if ref not in tasks:
                view = ref.view.unexpanded()
                piece = Piece(view, View.contiguous(view.shape))
                if not view.shape:
                    piece = Piece(*coalesce(*piece))
                if self.known and (values := self.known.get(ref)):
                    tasks[ref] = [Segment(values, Piece(piece.target, piece.target))]
                    continue
                tasks[ref] = self.split(ref.node, piece, ref.node.dtype)[0]
                todo += [operand for segment in tasks[ref] for operand in segment.operands]
        return dict(sorted(tasks.items(), key=lambda task: task[0].node.time))

    def _count(self, write: Write, view: View) -> None:
        self._repeats += (write, view) in self._followed
        self._followed.add((write, view))
        if self._repeats > max(MIN_REPEATS, 3 * len(self._followed)):
            versions = (node for node, _ in self._followed if node.numel == write.numel)
            raise Tangled(max(versions, key=lambda node: node.time))

    def _skip_disjoint_writes(self, node: Node, pieces: list[Piece]) -> Node:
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
