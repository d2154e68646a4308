"""The rule for `table[codes]` with a small table, which turns quantized codes into values."""

import dataclasses
from typing import Any

import torch

from paraminit._compat import torch_ops
from paraminit._compat.frames import user_site
from paraminit.base.views import View
from paraminit.tape.graph import Invocation, TensorIndex
from paraminit.tape.rules.operation import Operation, assign, value_of, view_of
from paraminit.tape.rules.registry import rule
from paraminit.tape.tensor.placeholder import is_pending

MAX_ENTRIES = 256


@dataclasses.dataclass(frozen=True)
class Lookup:
    """An elementwise lookup. The table is bytes, so that ranks can compare it like any step."""

    table: bytes
    dtype: torch.dtype

    def __call__(self, codes: torch.Tensor) -> torch.Tensor:
        table = torch.frombuffer(bytearray(self.table), dtype=self.dtype)
        return table[codes.reshape(-1)].view(codes.shape)


@rule("index.Tensor")
def _look_up(call: Operation) -> Any:
    """Record indexing into a small, real, 1-D table as an elementwise function of the indices."""
    table, (codes, *more) = call.args
    is_small = table.dim() == 1 and 0 < len(table) <= MAX_ENTRIES and table.is_cpu
    if not is_small or is_pending(table) or more or codes.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    view = View.contiguous(codes.shape)
    if view_of(codes).strides != view.strides or not view.shape:
        return NotImplemented  # the result would take the strides of `codes`
    with torch_ops.plain_torch():
        entries = torch.empty(len(table), dtype=table.dtype, device="cpu").copy_(table)
        lookup = Lookup(entries.view(torch.uint8).numpy().tobytes(), table.dtype)
    out, function = call.new(view, table.dtype), Invocation(lookup, (TensorIndex(0),), {})
    assign(out._cell, view, [value_of(codes)], function, "index", user_site())
    return out
