"""Replay's work grows like the job. Work is counted in Python calls, and in operators run."""

import sys
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from paraminit import materialize, shard
from paraminit.tape.replay import caches, planning, run
from tests.oracle import assert_exact, assert_same, lazily, plainly
from tests.sweep.check import playing


def holding(tensors):
    return nn.ParameterList(nn.Parameter(tensor) for tensor in tensors)


def recurrence(n):
    w = torch.empty(n, 16)
    w[0].normal_()
    for i in range(1, n):
        w[i] = w[i - 1] * 0.99 + 0.1
    return holding([w])


def new_tokens(n):
    w = torch.randn(2 * n, 32)
    for i in range(n):
        w[n + i] = w[[i, i * 7 % n]].mean(0)
    return holding([w])


def scaled_rows(n):
    w = torch.randn(2 * n, 8)
    for i in range(n):
        w[n + i] = w[i] * 2
    return holding([w])


def chain(n):
    tensors = [torch.randn(16)]
    for _ in range(n):
        tensors.append(tensors[-1] * 0.999)
    return holding(tensors)


def chain_of_calls(n):
    tensors = [torch.randn(16)]
    for _ in range(n):
        tensors.append(tensors[-1].tanh())
    return holding(tensors[::-1])


def slices_of_a_recurrence(n):
    return holding(row.clone() for row in recurrence(n)[0].detach())


def calls_to_materialize(model):
    count = 0

    def profile(*_):
        nonlocal count
        count += 1

    sys.setprofile(profile)
    try:
        materialize(model, threads=1)
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize(
    "build", [recurrence, new_tokens, scaled_rows, chain, chain_of_calls, slices_of_a_recurrence]
)
def test_ten_times_the_steps_cost_at_most_twelve_times_the_work(build):
    work = []
    for n in (50, 500):
        model = lazily(lambda: build(n))  # noqa: B023
        work.append(calls_to_materialize(model))
        assert_same(model, plainly(lambda: build(n)))  # noqa: B023
    assert work[1] <= 12 * work[0]


def test_dependent_writes_are_reported_and_independent_ones_stay_by_region():
    (entry,) = materialize(lazily(lambda: recurrence(100))).tensors
    assert "its parts were written from one another" in entry.slow_path and not entry.unwritten
    assert not materialize(lazily(lambda: scaled_rows(400))).slow


def test_a_shard_of_dependent_writes_is_exact():
    model = lazily(lambda: nn.Sequential(recurrence(100)))
    with playing(1, 3) as mesh:
        materialize(shard(model, mesh=mesh))
    assert torch.equal(model[0][0].to_local(), plainly(lambda: recurrence(100))[0][34:68])


@settings(max_examples=25)
@given(st.lists(st.tuples(*[st.integers(0, 5)] * 3, st.sampled_from("+=@c")), min_size=4))
def test_any_writes_give_the_same_step_by_step(steps):
    def build():
        w, copies = torch.randn(6, 6), []
        for to, a, b, kind in steps:
            if kind == "c":
                copies.append(w.clone())
            else:
                w[to] = w[a] + w[:, b] if kind == "+" else w[a] if kind == "=" else w.tanh() @ w[b]
        return holding([w, *copies])

    def give_up(self, write, view):
        raise planning.Tangled(write)

    with mock.patch.object(planning.Planner, "_count", give_up):
        assert_exact(build)


@pytest.mark.parametrize("finish", [torch.clone, torch.tanh])
@pytest.mark.parametrize("limit", [1 << 25, 1 << 12])
def test_a_shared_result_is_not_computed_for_each_user(limit, finish):
    def build():
        q = torch.linalg.qr(torch.randn(60, 60)).Q
        return holding(t for i in range(20) for t in (finish(q[3 * i : 3 * i + 3]), torch.ones(2)))

    model, call = lazily(build), run._Replay._call
    counted = mock.patch.object(run._Replay, "_call", autospec=True, side_effect=call)
    with counted as calls, mock.patch.object(caches, "REUSE_BYTES", limit):
        report = materialize(model)
    runs = 2 if (limit, finish) == (1 << 12, torch.tanh) else 1  # large, and only a step
    assert sum("qr" in each.args[1].label for each in calls.call_args_list) == runs
    assert len(report.slow) == 20
    assert_same(model, plainly(build))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_scaled_noise_is_added_by_region_where_that_is_exact(dtype):
    def build():
        w = torch.randn(67, 131, dtype=dtype)
        w.add_(torch.randn_like(w), alpha=0.01)
        return nn.Sequential(holding([w.sub(torch.full_like(w, 0.7), alpha=0.3)]))

    model = lazily(build)
    with playing(1, 3) as mesh:
        report = materialize(shard(model, mesh=mesh))
    assert torch.equal(model[0][0].to_local(), plainly(build)[0][0][23:46])
    assert bool(report.slow) == (dtype == torch.bfloat16)
