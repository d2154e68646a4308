"""Rules for the two operators with which bitsandbytes makes a 4-bit weight."""

import functools
import math
from typing import Any

import torch

from paraminit._compat import bnb, torch_ops
from paraminit.base.source import Source
from paraminit.base.views import View
from paraminit.tape.four_bit import Codes, Scales
from paraminit.tape.graph import External, Ref
from paraminit.tape.history import Recording
from paraminit.tape.replay.session import is_filling
from paraminit.tape.rules.infer_outputs import Outline, Returned
from paraminit.tape.rules.operation import CannotDefer, Operation, assign
from paraminit.tape.rules.registry import custom_rule
from paraminit.tape.rules.whole import can_replay_on, hardware_of, record_whole
from paraminit.tape.tensor.cell import Tape
from paraminit.tape.tensor.placeholder import Placeholder, is_pending, make_placeholder


@custom_rule(bnb.QUANTIZE_4BIT)
def _quantize_4_bit(call: Operation) -> Any:
    """Return placeholders for the codes and the scales, which four_bit.py computes by region."""
    values, block, kind, storage = call.args
    device, view = call.runs_on, values._view
    if not (view.is_contiguous and view.numel and can_replay_on(device)):
        raise CannotDefer
    if math.ceil(view.numel / 2) % storage.itemsize:
        raise CannotDefer  # so that bitsandbytes raises its own error
    flat = make_placeholder(values._cell, View((view.numel,), (1,), view.offset))
    quantize = functools.partial(_quantize, call.op, device, call.tape, block, kind)
    scales = Scales(Recording(flat), block, quantize, (block, kind, hardware_of(device)))
    codes = Codes(scales, storage)
    return _tensor_of(call, codes, (*codes.shape, 1)), _tensor_of(call, scales, scales.shape)


@custom_rule(bnb.QUANTIZE_SCALES)
def _quantize_scales(call: Operation) -> Any:
    """Record double quantization. It depends on the mean of all scales, so it replays whole."""
    values, _, block = call.args
    if not is_pending(values) or values.dim() != 1:
        raise CannotDefer
    codes = Outline(View.flat(len(values)), torch.uint8)
    scales = Outline(View.flat(math.ceil(len(values) / block)), torch.float32)
    return record_whole(call, returned=Returned((codes, scales), tuple))


def _quantize(
    op: torch_ops.Op, device: torch.device, tape: Tape, block: int, kind: str, values: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize one chunk during a replay. Outside `materialize`, count it as an early fill."""
    if not is_filling():
        tape.note_early(values.nbytes, "A lazy model is being read and quantized")
    return op(values.to(device), block, kind, torch.uint8)


def _tensor_of(call: Operation, source: Source, shape: tuple[int, ...]) -> Placeholder:
    view = View.contiguous(shape)
    tensor = call.new(view, source.dtype)
    assign(tensor._cell, view, [Ref(External(source), view)])
    return tensor
