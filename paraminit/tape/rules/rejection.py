"""Rules for the steps of a rejection loop. Other uses of these operators keep their usual rules."""

from collections.abc import Callable
from typing import Any

import torch

from paraminit.tape import rejection
from paraminit.tape.geometry import View
from paraminit.tape.nodes import Ref
from paraminit.tape.operation import Operation, assign, constant
from paraminit.tape.placeholder import is_pending, ref_of
from paraminit.tape.rules import elementwise, reads  # noqa: F401 (the usual rules come first)
from paraminit.tape.rules.registry import RULES, Rule, overload, rule


def _tried_first(name: str) -> Callable[[Rule], Rule]:
    usual = RULES.get(overload(name), lambda _: NotImplemented)

    def register(special: Rule) -> Rule:
        rule(name)(lambda call: usual(call) if (out := special(call)) is None else out)
        return special

    return register


@_tried_first("where.self")
def _where(call: Operation) -> Any:
    if not all(is_pending(tensor) and tensor.shape == call["self"].shape for tensor in call.args):
        return None
    if (node := rejection.redrawn(*map(ref_of, call.args))) is None:
        return None
    out = call.new(View.contiguous(call["self"].shape), node.dtype)
    assign(out._cell, out._view, [Ref(node, out._view)])
    return out


@_tried_first("any")
@_tried_first("all")
@_tried_first("sum")
@_tried_first("count_nonzero")
def _count(call: Operation) -> Any:
    name, mask = call.traits.name, call["self"]
    is_plain = mask.dtype == torch.bool and call["dtype"] is None and call["dim"] is None
    if not is_plain or call.block is None:
        return None
    is_flag = name in ("any", "all")
    count = rejection.count_rejected(mask._cell, ref_of(mask), name != "all", at_most_one=is_flag)
    if count is None:
        return None
    value = {"any": count > 0, "all": count == 0}.get(name, count)
    out = call.new(View((), ()), torch.bool if is_flag else torch.int64)
    assign(out._cell, out._view, [constant(value, out.dtype, name, None)])
    return out
