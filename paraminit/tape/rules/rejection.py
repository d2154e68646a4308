"""Rejection loops, as in `trunc_normal_`: draw again where the values are out of bounds.

    while (mask := (x < low) | (x > high)).any():
        x = torch.where(mask, torch.empty_like(x).normal_(), x)

Each `x` is recorded as one `Redrawn` node, from which any region can be computed. Only the number
of rounds depends on the whole tensor, and one search of the draw finds that number. Outside such a
loop, `where`, `any` and the other operators here keep their usual rules.

A loop's mask can be written in many ways, so it is recognised by its behaviour. A function that is
made of comparisons with constants can change its value only at those constants. Running the mask's
expression on a few numbers around them therefore shows which bounds it tests.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from paraminit import rng
from paraminit._compat import torch_ops
from paraminit._compat.frames import user_site
from paraminit.base.views import View, cached, coalesce
from paraminit.tape.graph import Drawn, Literal, Node, Redrawn, Ref, TensorIndex, Write
from paraminit.tape.rules import elementwise, reads  # noqa: F401 (the usual rules come first)
from paraminit.tape.rules.operation import Operation, assign, constant
from paraminit.tape.rules.registry import RULES, Rule, overload, rule
from paraminit.tape.tensor.cell import Cell
from paraminit.tape.tensor.placeholder import is_pending, ref_of


def _tried_first(name: str) -> Callable[[Rule], Rule]:
    """Register a rule that runs before the operator's usual rule, and returns None to pass."""
    usual = RULES.get(overload(name), lambda _: NotImplemented)

    def register(special: Rule) -> Rule:
        rule(name)(lambda call: usual(call) if (out := special(call)) is None else out)
        return special

    return register


@_tried_first("where.self")
def _where(call: Operation) -> Any:
    if not all(is_pending(tensor) and tensor.shape == call["self"].shape for tensor in call.args):
        return None
    if (node := redrawn(*map(ref_of, call.args))) is None:
        return None
    out = call.new(View.contiguous(call["self"].shape), node.dtype)
    assign(out._cell, out._view, [Ref(node, out._view)])
    return out


@_tried_first("any")
@_tried_first("all")
@_tried_first("sum")
@_tried_first("count_nonzero")
def _count(call: Operation) -> Any:
    """Answer a reduction of a loop's mask by counting the rejected elements of its draw."""
    name, mask = call.traits.name, call["self"]
    is_plain = mask.dtype == torch.bool and call["dtype"] is None and call["dim"] is None
    if not is_plain or call.block is None:
        return None
    is_flag = name in ("any", "all")
    count = count_rejected(mask._cell, ref_of(mask), name != "all", at_most_one=is_flag)
    if count is None:
        return None
    value = {"any": count > 0, "all": count == 0}.get(name, count)
    out = call.new(View((), ()), torch.bool if is_flag else torch.int64)
    assign(out._cell, out._view, [constant(value, out.dtype, name, None)])
    return out


# Check this many elements first: one rejected value proves that another round is needed.
_QUICK_CHECK = 1 << 12


def redrawn(mask: Ref, if_true: Ref, if_false: Ref) -> Redrawn | None:
    """Return the node for `where(mask, if_true, if_false)` if that is a round of a loop."""
    chosen = whole_node(if_true), whole_node(if_false)
    for outside, (new, old) in ((True, chosen), (False, chosen[::-1])):
        if type(new) is Drawn and isinstance(old, Drawn) and new.draw == old.draw:
            node, bounds = bounds_tested(mask, outside) or (None, None)
            if bounds and node is old and (rounds := old.rounds(bounds)):
                later = Redrawn(old, new.position, bounds, user_site())
                counts = old.rejected.get(bounds, ())
                if len(counts) > 1 and rounds.is_followed_by(new.position):
                    later.rejected = {bounds: counts[1:]}
                return later
    return None


def count_rejected(cell: Cell, mask: Ref, outside: bool, *, at_most_one: bool) -> int | None:
    """Count the elements of `mask`, a value of `cell`, that equal `outside`.

    Returns None if the mask is not a test of a draw against bounds. With `at_most_one`, any
    positive count may be returned as 1.
    """
    if (tested := bounds_tested(mask, outside)) is None:
        return None
    node, bounds = tested
    if (reach := node.draw.bounds()) and bounds.low <= reach[0] and reach[1] <= bounds.high:
        return 0
    if (rounds := node.rounds(bounds)) is None:
        return None
    cell.check_readable()
    if bounds not in node.rejected:
        if at_most_one and node.numel > _QUICK_CHECK and rounds.rejects_any_before(_QUICK_CHECK):
            return 1
        counts, ranks = (cell.tape.search or _search_alone)(rounds)
        node.rejected, node.searched_by = {bounds: counts}, ranks
    return node.rejected[bounds][0]


def _search_alone(rounds: rng.Rounds) -> tuple[list[int], int]:
    return rounds.count_rejected(0, rounds.draw.numel).tolist(), 1


# The operators that a loop's mask may be made of.
_STEPWISE = frozenset(
    {"lt", "le", "gt", "ge", "abs", "neg"}
    | {f"{kind}_{name}" for kind in ("bitwise", "logical") for name in ("and", "or", "not")}
)
_MAX_DEPTH = 6


class _Term(NamedTuple):
    """An operator applied to numbers, constants, other terms, and the draw, written as `None`."""

    op: torch_ops.Op
    args: tuple[Any, ...]
    dtype: torch.dtype


class _Constant(NamedTuple):
    """A 0-d tensor."""

    value: float
    dtype: torch.dtype


def whole_node(ref: Ref) -> Node | None:
    """Return the node whose elements `ref` views, all and in order, looking through copies."""
    while ref.view.is_contiguous:
        node, (view,) = ref.node, coalesce(ref.view)
        if not isinstance(node, Write) or node.function is not None:
            return node if view == View.flat(node.numel) else None
        if node.view != view or node.operands[0].node.dtype != node.dtype:
            break
        ref = node.operands[0]
    return None


def bounds_tested(mask: Ref, outside: bool) -> tuple[Drawn, rng.Bounds] | None:
    """Return the draw and the bounds that `mask` tests, or None if it is no such test.

    The mask must equal `outside` at exactly the elements that are out of bounds.
    """
    leaves: set[Node | None] = set()
    term = _term(mask, leaves, _MAX_DEPTH)
    node = leaves.pop() if len(leaves) == 1 else None
    if not isinstance(node, Drawn) or not node.dtype.is_floating_point:
        return None
    bounds = _bounds(term, node.dtype, outside)
    return None if bounds is None else (node, bounds)


def _term(ref: Ref, leaves: set[Node | None], depth: int) -> _Term | _Constant | None:
    """Return the expression that computes `ref`, at most `depth` operators deep.

    The expression's inputs are added to `leaves`, with None for an unsuitable input.
    """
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
    """Return the bounds that `term` tests, or None if its accepted values form no interval."""
    with torch_ops.plain_torch():
        numbers = [number for number in _numbers(term) if not math.isnan(number)]
        numbers += [0, 1, math.inf]  # a draw may be compared with itself, or with a mask
        edges = torch.tensor(numbers, dtype=torch.float64, device="cpu").to(dtype)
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
    """Evaluate `term`, with `points` in place of the draw."""
    if isinstance(term, _Term):
        return term.op(*(_run(arg, points) for arg in term.args)).to(term.dtype)
    if isinstance(term, _Constant):
        return torch.tensor(term.value, dtype=term.dtype, device="cpu")
    return points if term is None else term
