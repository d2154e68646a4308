"""Rules for elementwise operators whose bits do not depend on an element's position.

torch computes the body of a tensor with vector code and its tail with scalar code. For `pow` or
`sigmoid` the two can round differently, so such operators are not listed here.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from paraminit._compat import torch_ops
from paraminit._compat.frames import user_site
from paraminit.base.views import View
from paraminit.tape.graph import Invocation
from paraminit.tape.rules.infer_outputs import only_output
from paraminit.tape.rules.operation import (
    CannotDefer,
    Operation,
    assign,
    broadcast_shape,
    check_writable,
    value_of,
    view_of,
)
from paraminit.tape.rules.registry import overload, rule
from paraminit.tape.tensor.cell import CPU

_WITH_IN_PLACE = """
    add.Tensor sub.Tensor mul.Tensor div.Tensor add.Scalar sub.Scalar mul.Scalar div.Scalar
    neg abs sign reciprocal sqrt erfinv floor ceil trunc round clamp clamp_min clamp_max
    masked_fill.Scalar bitwise_or.Tensor bitwise_and.Tensor bitwise_not
"""
_FUNCTIONAL = """
    rsub.Scalar where.self logical_or logical_and logical_not isnan
    lt.Scalar le.Scalar gt.Scalar ge.Scalar eq.Scalar ne.Scalar
    lt.Tensor le.Tensor gt.Tensor ge.Tensor eq.Tensor ne.Tensor
"""
# These operators unpack quantized codes. `ldexp` is exact where its exponents are integers.
_OF_INTEGERS = (
    "bitwise_and.Scalar bitwise_or.Scalar __rshift__.Scalar __lshift__.Scalar ldexp.Tensor"
)


def _in_place(name: str) -> str:
    packet, dot, variant = name.partition(".")
    return f"{packet}_{dot}{variant}"


_OUT_OF_PLACE = {overload(_in_place(name)): overload(name) for name in _WITH_IN_PLACE.split()}
OPERATORS = [*_WITH_IN_PLACE.split(), *_FUNCTIONAL.split()]


@rule(" ".join([*OPERATORS, _OF_INTEGERS, *map(_in_place, _WITH_IN_PLACE.split())]))
def _elementwise(call: Operation) -> Any:
    """Record the call as a `Write`, if a region of it would get the whole tensor's bits."""
    views = [view_of(tensor) for tensor in call.tensors]
    shape = broadcast_shape([view.shape for view in views])
    dtype = _try_on_one_element(call)
    is_scaled = call["alpha"] not in (None, 1)
    if not _is_position_free(call, dtype) or (is_scaled and not _scales_alike(call, shape, dtype)):
        return NotImplemented
    operands = [value_of(tensor) for tensor in call.tensors]
    if call.op in _OUT_OF_PLACE:
        out = call.args[0]
        check_writable(out, call.tensors)
        if shape != out._view.shape:
            raise CannotDefer
    elif all(view.strides == View.contiguous(view.shape).strides for view in views):
        out = call.new(View.contiguous(shape), dtype)
    else:
        out = call.new(*only_output(call))
    scalars = ", ".join(f"{arg:g}" for arg in call.args if isinstance(arg, int | float))
    label = f"{call.traits.name}({scalars})" if scalars else call.traits.name
    function = call.invocation(_OUT_OF_PLACE.get(call.op))
    function = _OnDenseOperands(*function) if is_scaled else function
    assign(out._cell, out._view, operands, function, label, user_site())
    return out


def _try_on_one_element(call: Operation) -> torch.dtype:
    """Return the result's dtype. Bad arguments raise here, as they would without paraminit."""
    with torch_ops.no_dispatch():
        args, kwargs = call.mapped(
            lambda tensor: torch.zeros((1,) if tensor.dim() else (), dtype=tensor.dtype, device=CPU)
        )
        return call.op(*args, **kwargs).dtype


def _is_position_free(call: Operation, result: torch.dtype) -> bool:
    """Return whether, for these dtypes and arguments, a region gets the whole tensor's bits."""
    if result.is_complex:
        return False
    if "clamp" in call.traits.name and 0 in (call["min"], call["max"]):
        return False  # vector and scalar code disagree on the sign of a clamped zero
    numeric = [tensor for tensor in call.tensors if tensor.dtype != torch.bool]
    if not numeric:
        return result == torch.bool  # anything else would depend on the default dtype
    if call.traits.name == "ldexp":
        return call["self"].is_floating_point() and not call["other"].is_floating_point()
    dtypes = {result, *(tensor.dtype for tensor in numeric)}
    if any(isinstance(argument, float) for argument in call.args):
        dtypes.add(torch.float32)
    if not any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes):
        return True  # integers do not round
    # With mixed dtypes, 16-bit kernels keep more precision for an operand of one element.
    wide = {tensor.dtype for tensor in numeric if tensor.dim()}
    return len(wide) <= 1 and all(tensor.is_floating_point() for tensor in numeric)


def _scales_alike(call: Operation, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    """Return whether `a + alpha * b` rounds the same way at every position.

    If `b` is broadcast, the product is hoisted out of the scalar loop, which then has no fused
    multiply-add.
    """
    if not (isinstance(other := call["other"], torch.Tensor) and dtype.is_floating_point):
        return False
    return view_of(other).unexpanded().numel == math.prod(shape) and _fuses_alike(dtype)


@functools.cache
def _fuses_alike(dtype: torch.dtype) -> bool:
    """Test whether vector code, its tails and scalar code agree on `a + alpha * b`.

    That depends on the compiler that built torch.
    """
    with torch_ops.plain_torch():
        generator = torch.Generator().manual_seed(0)
        a, b = torch.randn(2, 64, 128, generator=generator, dtype=dtype, device=CPU)
        scalar = a.repeat_interleave(2, 1)[:, ::2].add(b, alpha=0.37)
        widths = range(1, a.size(1) + 1)
        return all(torch.equal(a[:, :n].add(b[:, :n], alpha=0.37), scalar[:, :n]) for n in widths)


class _OnDenseOperands(Invocation):
    """An invocation that makes its operands contiguous first, as `_scales_alike` assumes.

    A replay broadcasts an operand that repeats a value, even if it was dense in the plain code.
    """

    def __call__(self, tensors: Sequence[torch.Tensor], **more: Any) -> Any:
        return super().__call__([tensor.contiguous() for tensor in tensors], **more)
