"""Write planned segments to real memory. Everything here may run on a worker thread."""

from collections import Counter
from collections.abc import Callable, Mapping

import torch

from paraminit.base.source import Source
from paraminit.base.views import Hit, IrregularOverlap, Piece, View, intersect
from paraminit.tape.graph import Drawn, External, Literal, Node, Ref, Result, Write
from paraminit.tape.replay.caches import Reuse
from paraminit.tape.replay.planning import Segment

Program = dict[Ref, list[Segment]]
SMALL_SPAN = 1 << 16
# The values of a program with more steps than this are cached, since the next tensor's program may
# be the same with one more step.
LONG_PROGRAM = 8


class Executor:
    """Computes segments.

    `results` has the outputs of the calls that the segments need. `remember` is called with each
    temporary that is computed.
    """

    def __init__(
        self,
        results: Mapping[Node, list[torch.Tensor]],
        reuse: Reuse,
        remember: Callable[[Ref, torch.Tensor], None] | None = None,
    ) -> None:
        self.results, self.reuse = results, reuse
        self.remember = remember

    def write(self, segment: Segment, program: Program, out: torch.Tensor) -> None:
        """Write one segment to its place in the full output tensor `out`."""
        self.make(segment, program, segment.piece.target.on(out))

    def make(self, segment: Segment, program: Program, out: torch.Tensor) -> None:
        """Write one segment into a tensor of its shape."""
        self._store(segment, self._run(program, segment.operands) if program else {}, out)

    def _run(self, program: Program, wanted: tuple[Ref, ...]) -> dict[Ref, torch.Tensor]:
        """Run a program and return the `wanted` values. Free each temporary after its last use."""
        uses = Counter(ref for task in program.values() for part in task for ref in part.operands)
        uses.update(wanted)
        values: dict[Ref, torch.Tensor] = {}
        for ref, segments in program.items():
            values[ref] = self._make(ref, segments, values)
            if self.remember:
                self.remember(ref, values[ref])
            if len(program) > LONG_PROGRAM and (ref in wanted or ref.view.numel <= SMALL_SPAN):
                self.reuse.keep(ref, Literal(values[ref].contiguous().view(-1)))
            for operand in (operand for segment in segments for operand in segment.operands):
                uses[operand] -= 1
                if not uses[operand]:
                    del values[operand]
        return values

    def _make(
        self, ref: Ref, segments: list[Segment], values: dict[Ref, torch.Tensor]
    ) -> torch.Tensor:
        """Compute one temporary of a program, from the `values` of the earlier temporaries."""
        shape = ref.view.unexpanded().shape
        if len(segments) == 1 and isinstance(node := segments[0].node, Write):
            if segments[0].piece.target == View.contiguous(shape):
                return _compute(node, segments[0], values).to(ref.node.dtype).expand(shape)
        out = torch.empty(shape, dtype=ref.node.dtype, device="cpu")
        for segment in segments:
            self._store(segment, values, segment.piece.target.on(out))
        return out

    def _store(self, segment: Segment, values: dict[Ref, torch.Tensor], out: torch.Tensor) -> None:
        """Write a segment into `out`, given the `values` of its operands. A `Blank` gives zeros."""
        node, view = segment.node, segment.piece.source
        if isinstance(node, Drawn):
            _draw(node, view, out)
        elif isinstance(node, Write):
            out.copy_(_compute(node, segment, values))
        elif isinstance(node, Literal):
            out.copy_(view.on(node.values))
        elif isinstance(node, Result):
            out.copy_(view.on(self.results[node.call][node.index]))
        elif isinstance(node, External):
            _read(node.source, view, out)
        else:
            out.zero_()


def _compute(write: Write, segment: Segment, values: dict[Ref, torch.Tensor]) -> torch.Tensor:
    operands = [values[operand] for operand in segment.operands]
    return (write.function(operands) if write.function else operands[0]).to(write.dtype)


def _draw(node: Drawn, view: View, out: torch.Tensor) -> None:
    """Write `view` of a draw into `out`. The view is coalesced, so its last stride is smallest.

    Contiguous rows are drawn straight into `out`. Any other view goes through a temporary, or row
    by row if a temporary with all its gaps would be too large.
    """
    shape, strides, start = view
    if strides[-1] == 1 == out.stride(-1):
        if len(shape) == 1:
            return node.fill(start, out)
        if len(shape) == 2 and strides[0] >= shape[1]:
            return node.fill(start, out, strides[0])
    span = view.end - start
    if span <= max(2 * view.numel, SMALL_SPAN):
        drawn = torch.empty(span, dtype=node.dtype, device="cpu")
        node.fill(start, drawn)
        out.copy_(View(shape, strides).on(drawn))
    elif len(shape) == 1:
        column = out.as_strided((*shape, 1), (*out.stride(), 1))
        _draw(node, View((*shape, 1), (*strides, 1), start), column)
    elif strides[-1] == 1 != out.stride(-1):
        drawn = torch.empty(shape, dtype=node.dtype, device="cpu")
        _draw(node, view, drawn)
        out.copy_(drawn)
    else:
        for index, row in enumerate(out):
            _draw(node, View(shape[1:], strides[1:], start + index * strides[0]), row)


def _read(source: Source, view: View, out: torch.Tensor) -> None:
    """Write `view` of a source into `out`, box by box, or from a whole copy if it is irregular."""
    whole = View.contiguous(source.shape)
    try:
        hits, _ = intersect(Piece(view, View(view.shape, out.stride())), whole)
    except IrregularOverlap:
        values = torch.empty(source.shape, dtype=source.dtype, device="cpu")
        source.read(tuple(slice(0, size) for size in source.shape), values)
        out.copy_(view.on(values))
        return
    for hit in hits:
        _read_box(source, hit, out)


def _read_box(source: Source, hit: Hit, out: torch.Tensor) -> None:
    """Read the smallest box around a hit, straight into `out` if the hit is that box."""
    target = hit.piece.target
    steps = hit.steps[: len(source.shape)]
    shape = [1 + sum((n - 1) * s for n, s in zip(target.shape, row, strict=True)) for row in steps]
    region = tuple(slice(at, at + size) for at, size in zip(hit.corner, shape, strict=False))
    box = View.contiguous(shape)
    within = hit._replace(corner=[0] * len(hit.corner)).through(box)
    if box.numel == target.numel and within.is_nested and all(sum(row) <= 1 for row in steps):
        strides = tuple(target.strides[row.index(1)] if 1 in row else 1 for row in steps)
        source.read(region, View(box.shape, strides, target.offset).on(out))
    else:
        values = torch.empty(shape, dtype=source.dtype, device="cpu")
        source.read(region, values)
        target.on(out).copy_(within.on(values))
