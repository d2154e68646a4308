"""Rules for operators that exist to be read."""

from typing import Any

import torch

from paraminit.tape.geometry import View
from paraminit.tape.operation import Operation, assign, constant
from paraminit.tape.placeholder import ref_of
from paraminit.tape.rules.registry import rule
from paraminit.tape.search import any_true


@rule("any")
def _any(call: Operation) -> Any:
    mask = call["self"]
    if mask.dtype != torch.bool or not mask.numel():
        return NotImplemented
    found = any_true(ref_of(mask), mask._cell.check_readable)
    if found is None:
        return NotImplemented
    out = call.new(View((), ()), torch.bool)
    assign(out._cell, out._view, [constant(found, torch.bool, "any", None)])
    return out


@rule("is_set_to", device_neutral=True)
def _is_set_to(call: Operation) -> bool:
    first, second = call.args
    return len(call.placeholders) == 2 and (first._cell, first._view) == (
        second._cell,
        second._view,
    )
