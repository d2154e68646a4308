"""Rules for `out=` variants: apply the rule of the functional operator, and copy the result."""

from typing import Any

from paraminit._compat import torch_ops
from paraminit.tape.rules import elementwise, memory  # noqa: F401 (their rules come first)
from paraminit.tape.rules.operation import Operation, assign, check_writable, value_of
from paraminit.tape.rules.registry import DEVICE_NEUTRAL, RULES, overload


def _into_out(op: torch_ops.Op, call: Operation) -> Any:
    """Record `call`, the `out=` variant of `op`, as `op` followed by a copy into `out`."""
    kwargs = dict(call.kwargs)
    out = kwargs.pop("out")
    plain = Operation(op, call.args, kwargs, call.block)
    # The exponents of `ldexp` are integers, so their dtype need not match.
    values = plain.tensors[:1] if plain.traits.name == "ldexp" else plain.tensors
    if not plain.placeholders or any(tensor.dtype != out.dtype for tensor in values):
        return NotImplemented  # casts between the steps might round differently
    result = RULES[op](plain)
    if result is NotImplemented:
        return result
    if (result.shape, result.dtype, result.device) != (out.shape, out.dtype, out.device):
        return NotImplemented
    check_writable(out, plain.tensors)
    assign(out._cell, out._view, [value_of(result)])
    return out


def _register(op: torch_ops.Op) -> None:
    if (variant := torch_ops.out_variant(op)) is not None:
        RULES[variant] = lambda call: _into_out(op, call)
        if op in DEVICE_NEUTRAL:
            DEVICE_NEUTRAL.add(variant)


for _name in ("cat", "stack", "ldexp.Tensor", *elementwise.OPERATORS):
    _register(overload(_name))
