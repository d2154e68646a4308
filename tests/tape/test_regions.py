"""What big models do must be replayed by region. These tensors would not fit in memory."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from paraminit import tape
from paraminit.base.views import IrregularOverlap, Piece, View, coalesce, intersect
from paraminit.tape.rules.elementwise import OPERATORS
from paraminit.tape.rules.registry import overload
from tests.tape.programs import DTYPES, same_bits


def experts(n):
    weight = torch.empty(8, n, n)
    for expert in weight:
        nn.init.kaiming_uniform_(expert)
        expert.mul_(0.5)
    return weight.flatten(0, 1)


def assigned(n):
    weight = torch.randn(n, n)
    weight[1] = 0
    weight[:, : n // 2] = torch.rand(n, n // 2)
    weight[::2] *= 2
    return weight


def inverse_cdf(n):
    return torch.empty(n, n).uniform_(-0.95, 0.95).erfinv_().mul_(0.03).add_(0).clamp_(-0.04, 0.04)


PATTERNS = {
    "trunc_normal_": lambda n: nn.init.trunc_normal_(torch.empty(n, n), std=0.02),
    "inverse cdf": inverse_cdf,
    "scaled": lambda n: torch.randn(n, n) / n**0.5 + (torch.rand(n) * 2 - 1),
    "transposed": lambda n: torch.randn(n, 2 * n).t().reshape(n, 2 * n),
    "heads": lambda n: torch.rand(4, n, n).permute(1, 0, 2).reshape(n, -1).bfloat16(),
    "cat": lambda n: torch.cat([torch.randn(n, 2), torch.zeros(n, n), torch.rand(n, n)], 1),
    "stack": lambda n: torch.stack([torch.randn(n, n) for _ in range(3)], 1).view(3 * n, n),
    "repeat": lambda n: torch.randn(2, n).repeat(n, 2),
    "assigned": assigned,
    "experts": experts,
}


def corner(build, n):
    torch.manual_seed(0)
    with tape.record():
        source = tape.source_of(build(n))
    out = torch.empty(3, 5)
    with tape.replaying(1) as session:
        source.read((slice(-3, None), slice(1, 6)), out)
    assert session.findings == tape.Findings()
    return out


@pytest.mark.parametrize("name", PATTERNS)
def test_a_region_needs_no_whole_tensor(name):
    assert corner(PATTERNS[name], 1_000_000).isfinite().all()
    torch.manual_seed(0)
    assert torch.equal(PATTERNS[name](22)[-3:, 1:6].float(), corner(PATTERNS[name], 22))


def arguments_for(op, make):
    for argument in op._schema.arguments:
        kind = str(argument.type)
        if kind == "Tensor":
            logical = argument.name in ("mask", "condition") or "bitwise" in op.name()
            yield make() > 0 if logical else make()
        elif "number" in kind and argument.name != "alpha":
            yield {"min": -0.3, "max": 0.4}.get(argument.name, 0.37)


@pytest.mark.parametrize("dtype", sorted(set(DTYPES), key=str))
@pytest.mark.parametrize("name", OPERATORS)
def test_listed_operators_give_the_same_bits_at_any_position(name, dtype):
    torch.manual_seed(0)
    special = torch.tensor([0.0, -0.0, 0.5, -1.5, 1e-40, float("inf"), float("nan")])

    def make():
        return torch.cat([special[torch.randperm(7)], torch.randn(2000) / 2]).to(dtype)

    op = overload(name)
    arguments = list(arguments_for(op, make))
    pieces = [
        op(*(a[at : at + 3] if isinstance(a, torch.Tensor) else a for a in arguments))
        for at in range(0, 2007, 3)
    ]
    assert same_bits(torch.cat(pieces), op(*arguments))


@st.composite
def views(draw):
    shape = draw(st.lists(st.integers(1, 5), min_size=1, max_size=3))
    strides = [draw(st.integers(0, 30)) for _ in shape]
    return View(tuple(shape), tuple(strides), draw(st.integers(0, 20)))


@given(views(), views().filter(lambda view: view.is_nested))
def test_intersect_sorts_every_element_and_finds_its_index(wanted, written):
    addresses, (written,) = torch.arange(400), coalesce(written)
    try:
        hits, misses = intersect(Piece(wanted, View.contiguous(wanted.shape)), written)
    except IrregularOverlap:
        pytest.fail("125 elements cannot need that many cuts")
    found = torch.full((wanted.numel,), -2)
    for hit in hits:
        hit.piece.target.on(found).copy_(hit.through(written).on(addresses))
    for miss in misses:
        miss.target.on(found).fill_(-1)
    expected = wanted.on(addresses).flatten()
    assert torch.equal(
        found, expected.where(torch.isin(expected, written.on(addresses).flatten().clone()), -1)
    )
