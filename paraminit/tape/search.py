"""Answer `any()` of a mask in bounded memory, and where ranges prove it, without drawing.

`trunc_normal_` asks whether any draw fell outside its bounds. Usually none can.
"""

from collections.abc import Callable

import torch

from paraminit.tape.geometry import Piece, coalesce
from paraminit.tape.nodes import Drawn, Ref, Result, Write
from paraminit.tape.planning import Planner, Stroke
from paraminit.tape.replay import STAGED_CHUNK, replay

aten = torch.ops.aten
Range = tuple[float, float]
FALSE: Range = (0, 0)
_BELOW = (aten.lt.Scalar, aten.le.Scalar)
_ABOVE = (aten.gt.Scalar, aten.ge.Scalar)
_EITHER = (aten.bitwise_or.Tensor, aten.logical_or.default)


def any_true(mask: Ref, on_read: Callable[[], None]) -> bool | None:
    """None if the mask depends on whole tensors, so that chunks would save nothing."""
    program = Planner({}).program((mask,))
    if any(isinstance(stroke.node, Result) for task in program.values() for stroke in task):
        return None
    ranges: dict[Ref, Range | None] = {}
    for ref, strokes in program.items():
        parts = [_range(part, ranges) for part in strokes if part.node.dtype == ref.node.dtype]
        known = [part for part in parts if part is not None]
        complete = len(known) == len(strokes)
        ranges[ref] = (min(known)[0], max(high for _, high in known)) if complete else None
    if ranges[mask] == FALSE:
        return False
    on_read()
    return _scan(mask)


def _scan(mask: Ref) -> bool:
    """Compute the mask a chunk at a time, up to its first true element."""
    view = coalesce(mask.view)[0]
    for chunk, _ in Piece(view, view).chunks(STAGED_CHUNK):
        values = torch.empty(chunk.shape, dtype=torch.bool, device="cpu")
        replay(Ref(mask.node, chunk), values)
        if values.numpy().any():  # many times faster than torch's
            return True
    return False


def _range(stroke: Stroke, ranges: dict[Ref, Range | None]) -> Range | None:
    node = stroke.node
    if isinstance(node, Drawn):
        return node.draw.bounds()
    if not isinstance(node, Write) or node.function is None:
        return None
    op, args, _ = node.function
    operands = [ranges[operand] for operand in stroke.operands]
    if op in _EITHER:
        return FALSE if operands == [FALSE, FALSE] else None
    if op not in _BELOW + _ABOVE or operands[0] is None:
        return None
    # The comparison may round its scalar to the tensor's dtype.
    rounded = torch.tensor(args[1], dtype=stroke.operands[0].node.dtype, device="cpu").item()
    low, high = operands[0]
    never = low > max(args[1], rounded) if op in _BELOW else high < min(args[1], rounded)
    return FALSE if never else None
