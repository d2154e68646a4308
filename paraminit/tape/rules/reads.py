"""Rules for `any`, `equal` and `is_set_to`, whose results Python code reads at once.

`any()` gets here for a mask that rejection.py does not recognise. If the range of the draws proves
that the mask is all false, nothing is computed. Otherwise the mask is searched in chunks, to bound
the memory.
"""

from typing import Any

import torch

from paraminit._compat import torch_ops
from paraminit.base.views import Piece, View, coalesce
from paraminit.tape.graph import Drawn, Ref, Result, Write
from paraminit.tape.replay.execution import Program
from paraminit.tape.replay.planning import Planner, Segment
from paraminit.tape.replay.run import STAGED_CHUNK, replay
from paraminit.tape.rules.operation import CannotDefer, Operation, assign, constant
from paraminit.tape.rules.registry import rule
from paraminit.tape.tensor.placeholder import is_pending, ref_of

aten = torch.ops.aten
Range = tuple[float, float]
FALSE: Range = (0, 0)
_BELOW = (aten.lt.Scalar, aten.le.Scalar)
_ABOVE = (aten.gt.Scalar, aten.ge.Scalar)
_EITHER = (aten.bitwise_or.Tensor, aten.logical_or.default)


@rule("any")
def _any(call: Operation) -> Any:
    """Compute `mask.any()` now, and record the answer as a constant."""
    mask = call["self"]
    if mask.dtype != torch.bool or not mask.numel():
        return NotImplemented
    ref = ref_of(mask)
    program = Planner({}).program((ref,))
    if _needs_whole_tensors(program):
        return NotImplemented
    has_true = False
    if _ranges(program)[ref] != FALSE:
        mask._cell.check_readable()
        has_true = _scan(ref)
        for segment in (segment for task in program.values() for segment in task):
            if isinstance(segment.node, Drawn) and not has_true:
                segment.node.searched_by = 1
    out = call.new(View((), ()), torch.bool)
    assign(out._cell, out._view, [constant(has_true, torch.bool, "any", None)])
    return out


@rule("equal", device_neutral=True)
def _equal(call: Operation) -> bool:
    """Compare in chunks, up to the first difference. transformers calls this on tied weights."""
    first, second = call.args
    if not all(map(is_pending, call.args)) or first.device != second.device:
        raise CannotDefer
    if first.shape != second.shape or not first.numel():
        return bool(first.shape == second.shape)
    if _needs_whole_tensors(Planner({}).program((ref_of(first), ref_of(second)))):
        raise CannotDefer
    for views in Piece(*coalesce(first._view, second._view)).chunks(STAGED_CHUNK):
        chunks = first._cell.read(views.source), second._cell.read(views.target)
        with torch_ops.plain_torch():
            if not torch.equal(*chunks):
                return False
    return True


@rule("is_set_to", device_neutral=True)
def _is_set_to(call: Operation) -> bool:
    first, second = call.args
    shares_storage = len(call.placeholders) == 2 and first._cell is second._cell
    return shares_storage and first._view == second._view


def _needs_whole_tensors(program: Program) -> bool:
    """Return whether the program reads a `Call`, in which case chunks would save nothing."""
    return any(isinstance(segment.node, Result) for task in program.values() for segment in task)


def _ranges(program: Program) -> dict[Ref, Range | None]:
    """Return the least and greatest possible value of each temporary, or None if unknown."""
    ranges: dict[Ref, Range | None] = {}
    for ref, segments in program.items():
        parts = [_range(part, ranges) for part in segments if part.node.dtype == ref.node.dtype]
        known = [part for part in parts if part is not None]
        complete = len(known) == len(segments)
        ranges[ref] = (min(known)[0], max(high for _, high in known)) if complete else None
    return ranges


def _scan(mask: Ref) -> bool:
    """Return whether any element of the mask is true, computing one chunk at a time."""
    view = coalesce(mask.view)[0]
    for chunk, _ in Piece(view, view).chunks(STAGED_CHUNK):
        values = torch.empty(chunk.shape, dtype=torch.bool, device="cpu")
        replay(Ref(mask.node, chunk), values)
        if values.numpy().any():  # many times faster than torch's
            return True
    return False


def _range(segment: Segment, ranges: dict[Ref, Range | None]) -> Range | None:
    """Return a draw's range, `FALSE` for a comparison that is never true, or else None."""
    node = segment.node
    if isinstance(node, Drawn):
        return node.draw.bounds()
    if not isinstance(node, Write) or node.function is None:
        return None
    op, args, _ = node.function
    operands = [ranges[operand] for operand in segment.operands]
    if op in _EITHER:
        return FALSE if operands == [FALSE, FALSE] else None
    if op not in _BELOW + _ABOVE or operands[0] is None:
        return None
    # The comparison may round its scalar to the tensor's dtype.
    rounded = torch.tensor(args[1], dtype=segment.operands[0].node.dtype, device="cpu").item()
    low, high = operands[0]
    never = low > max(args[1], rounded) if op in _BELOW else high < min(args[1], rounded)
    return FALSE if never else None
