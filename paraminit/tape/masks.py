"""Recognise a mask that compares one draw with bounds, however it was spelled.

A function made of comparisons with constants can change its value only at those constants, so
running it on a few numbers around them tells all of its values.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from paraminit import rng
from paraminit._compat import torch_ops
from paraminit.tape.geometry import View, cached, coalesce
from paraminit.tape.nodes import Drawn, Literal, Node, Ref, TensorIndex, Write

_STEPWISE = frozenset(
    {"lt", "le", "gt", "ge", "abs", "neg"}
    | {f"{kind}_{name}" for kind in ("bitwise", "logical") for name in ("and", "or", "not")}
)
_MAX_DEPTH = 6


class _Term(NamedTuple):
    """An operator applied to numbers, constants, other terms, and the draw, which is `None`."""

    op: torch_ops.Op
    args: tuple[Any, ...]
    dtype: torch.dtype


class _Constant(NamedTuple):
    """A 0-d tensor."""

    value: float
    dtype: torch.dtype


def whole_node(ref: Ref) -> Node | None:
    """The node whose elements `ref` shows, all and in order, be it through copies."""
    while ref.view.is_contiguous:
        node, (view,) = ref.node, coalesce(ref.view)
        if not isinstance(node, Write) or node.function is not None:
            return node if view == View.flat(node.numel) else None
        if node.view != view or node.operands[0].node.dtype != node.dtype:
            break
        ref = node.operands[0]
    return None


def bounds_tested(mask: Ref, outside: bool) -> tuple[Drawn, rng.Bounds] | None:
    """The draw and the bounds, if `mask` is `outside` at just the elements that are out of them."""
    leaves: set[Node | None] = set()
    term = _term(mask, leaves, _MAX_DEPTH)
    node = leaves.pop() if len(leaves) == 1 else None
    if not isinstance(node, Drawn) or not node.dtype.is_floating_point:
        return None
    bounds = _bounds(term, node.dtype, outside)
    return None if bounds is None else (node, bounds)


def _term(ref: Ref, leaves: set[Node | None], depth: int) -> _Term | _Constant | None:
    """`leaves` collects what the term is a function of, with None for anything unsuitable."""
    if isinstance(ref.node, Literal) and not ref.view.shape:
        return _Constant(ref.node.values[ref.view.offset].item(), ref.node.dtype)
    node = whole_node(ref) if ref.view.shape else None  # 0-d tensors promote by other rules
    if isinstance(node, Write) and node.function and node.before is None and depth:
        op, args, kwargs = node.function
        if op.overloadpacket.__name__ in _STEPWISE and not kwargs and len(node.view.shape) == 1:
            terms = [_term(operand, leaves, depth - 1) for operand in node.operands]
            args = tuple(terms[arg.number] if isinstance(arg, TensorIndex) else arg for arg in args)
            return _Term(op, args, node.dtype)
    leaves.add(node)
    return None


@cached
def _bounds(term: _Term, dtype: torch.dtype, outside: bool) -> rng.Bounds | None:
    with torch_ops.plain_torch():
        numbers = [number for number in _numbers(term) if not math.isnan(number)]
        edges = torch.tensor([0, math.inf, *numbers], dtype=torch.float64, device="cpu").to(dtype)
        edges = torch.cat([edges, -edges])
        ends = (torch.full_like(edges, end) for end in (-math.inf, math.inf))
        points = torch.cat([edges, *map(edges.nextafter, ends)]).sort().values
        inside = (_run(term, points) != outside).nonzero().flatten().tolist()
        if not inside or inside[-1] - inside[0] >= len(inside):
            return None
        return rng.Bounds(points[inside[0]].item(), points[inside[-1]].item())


def _numbers(term: Any) -> Iterator[float]:
    if isinstance(term, _Term):
        for arg in term.args:
            yield from _numbers(arg)
    elif term is not None:
        yield term.value if isinstance(term, _Constant) else term


def _run(term: Any, points: torch.Tensor) -> Any:
    if isinstance(term, _Term):
        return term.op(*(_run(arg, points) for arg in term.args)).to(term.dtype)
    if isinstance(term, _Constant):
        return torch.tensor(term.value, dtype=term.dtype, device="cpu")
    return points if term is None else term
