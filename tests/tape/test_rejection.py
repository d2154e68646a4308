"""Rejection loops, torch's and libraries' own, are exact and are searched once."""

import functools

import pytest
import torch
from torch import nn

from paraminit import rng, tape
from tests.oracle import assert_exact, module
from tests.rng.conftest import either_kernel  # noqa: F401
from tests.truncation import trunc_normal_

pytestmark = pytest.mark.usefixtures("either_kernel")
SHAPE = (301, 67)


def again(x):
    return torch.empty_like(x).normal_()


def torchs(x):
    return trunc_normal_(x, mean=0.1, std=0.02, a=0.07, b=0.14)


def by_magnitude(x):
    x.normal_()
    while (mask := x.abs() >= 2.1).any():
        x = torch.where(mask, torch.randn_like(x), x)
    return x


def until_all_are_inside(x):
    x.normal_()
    while not (inside := (x >= -1.3) & (x < 2)).all():
        x = torch.where(inside, x, again(x))
    return x


def counting(x):
    x.normal_()
    while torch.sum(mask := torch.logical_or(x < -2, x > 2)).item():
        x.copy_(torch.where(mask, nn.init.normal_(torch.ones_like(x)), x))
    return x


def with_tensors_as_bounds(x):
    x.normal_()
    while (mask := ~((x > torch.tensor(-1.7)) & (x < torch.tensor(1.7)))).count_nonzero():
        x = again(x).where(mask, x)
    return x


def on_one_side(x):
    x.uniform_(-1, 3)
    while (x <= 0).any():
        x = torch.where(x <= 0, torch.empty_like(x).uniform_(-1, 3), x)
    return x


def into_part_of_a_tensor(x):
    torchs(x.zero_()[100:])
    return x


def drawing_between_rounds(x):
    x.normal_()
    while (mask := x.abs() > 2).any():
        torch.rand(5)
        x = torch.where(mask, again(x), x)
    return x


def narrowing(x):
    x.normal_()
    for bound in (3, 2.5, 2.5, 2):
        x = torch.where(x.abs() > bound, again(x), x)
    return x * (x.abs() > 2).sum()


def around_a_hole(x):
    x.normal_()
    while (mask := (x.abs() > 2) | (x.abs() < 0.1)).any():
        x = torch.where(mask, again(x), x)
    return x


def by_another_draw(x):
    x.normal_()
    while (mask := x.abs() > 2).any():
        x = torch.where(mask, torch.empty_like(x).normal_(0, 0.9), x)
    return x


def by_the_mask_of_another_tensor(x):
    return torch.where(again(x).abs() > 1, again(x), x.normal_())


def by_a_transposed_mask(x):
    x = torch.randn(64, 64, dtype=x.dtype)
    return torch.where((x > 1).t(), again(x), x) + torch.where(x.t() > 1, again(x), x)


def by_a_stale_mask(x):
    mask = x.normal_().abs() > 1
    return torch.where(mask, again(x), torch.where(mask, again(x), x))


LOOPS = [
    torchs,
    by_magnitude,
    until_all_are_inside,
    counting,
    with_tensors_as_bounds,
    on_one_side,
    into_part_of_a_tensor,
]
LOOK_ALIKES = [
    drawing_between_rounds,
    narrowing,
    around_a_hole,
    by_another_draw,
    by_the_mask_of_another_tensor,
    by_a_transposed_mask,
    by_a_stale_mask,
]


def built_by(init, dtype=torch.float32):
    @module
    def build(self):
        self.weight = nn.Parameter(init(torch.empty(SHAPE, dtype=dtype)))

    return build


@pytest.fixture
def searches(monkeypatch):
    calls, count = [], rng.Rounds.count_rejected
    monkeypatch.setattr(rng.Rounds, "count_rejected", lambda *a: calls.append(a) or count(*a))
    return calls


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("init", LOOPS)
def test_a_loop_is_exact_takes_one_search_and_is_reported(init, dtype, searches):
    _, report = assert_exact(built_by(init, dtype))
    assert len(searches) == 2  # for a lazy build and for one that is not
    assert "redrawn outside" in report["weight"].source
    assert report["weight"].slow_path.startswith("searched whole")


@pytest.mark.parametrize("init", LOOK_ALIKES)
def test_what_only_looks_like_a_loop_is_exact(init):
    assert_exact(built_by(init))


@pytest.mark.parametrize(
    "mask", [lambda x: x > (x > 0), lambda x: x.abs() >= (x < 2), lambda x: -x < (x < 0)]
)
def test_a_draw_that_is_compared_with_a_mask_is_counted_exactly(mask):
    def counts(self):
        self.count = nn.Parameter(torch.full([2], float(mask(torch.randn(1000)).sum())))

    assert_exact(module(counts))


def test_a_search_chunk_by_chunk_is_reported_too():
    _, report = assert_exact(built_by(around_a_hole))
    assert report["weight"].slow_path.startswith("searched whole")


def test_bounds_that_no_draw_can_reach_need_no_search(searches):
    _, report = assert_exact(built_by(functools.partial(nn.init.trunc_normal_, std=0.02)))
    assert not searches and not report.slow


def test_a_fixed_number_of_rounds_costs_a_region_only():
    with tape.record():
        x = torch.randn(1_000_000, 1_000_000)
        for _ in range(20):
            mask = x.abs() > 2
            x = torch.where(mask, again(x), x)
        source = tape.source_of(x)
    out = torch.empty(3, 500)
    source.read((slice(-3, None), slice(7, 507)), out)
    assert 1.9 < out.abs().max() <= 2
