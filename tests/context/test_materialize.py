import gc
import inspect
import json
import logging
import time
import weakref

import pytest
import torch
from torch import nn

from paraminit import InitContext, is_lazy, materialize, rng
from paraminit.ranks.launcher import default_threads
from paraminit.tape.graph import Node
from tests.oracle import assert_exact, assert_same, cast, lazily, llama, module, plainly
from tests.truncation import trunc_normal_


@pytest.fixture
def drawn(monkeypatch):
    """The size of each fill that is really made."""
    sizes, fill = [], rng.fill

    def counting(draw, position, start, out, *more):
        sizes.append(out.numel())
        fill(draw, position, start, out, *more)

    monkeypatch.setattr(rng, "fill", counting)
    return sizes


def test_draws_that_are_overwritten_are_never_made(drawn):
    @module
    def overwritten(self):
        nn.Linear(50, 50)
        self.qkv = nn.Linear(20, 60, bias=False)
        for third in self.qkv.weight.data.chunk(3):
            nn.init.trunc_normal_(third, std=0.02)

    materialize(lazily(overwritten))
    assert sum(drawn) == 20 * 60


def test_a_second_call_does_nothing(drawn):
    model = lazily(llama)
    materialize(model)
    pointers, count = [p.data_ptr() for p in model.parameters()], len(drawn)
    assert materialize(model).tensors == ()
    assert [p.data_ptr() for p in model.parameters()] == pointers and len(drawn) == count


def test_a_part_may_be_materialized_before_the_rest():
    model = lazily(llama)
    materialize(model.model.layers[1])
    assert is_lazy(model.model.layers[0]) and not is_lazy(model.model.layers[1])
    materialize(model)
    assert_same(model, plainly(llama))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("threads", [1, 3])
def test_values_do_not_depend_on_threads_or_chunks(threads, dtype):
    @module
    def large(self):
        self.embed = nn.Embedding(1201, 1003, padding_idx=600)
        self.scaled = nn.Parameter(
            torch.randn(1003, 1201).t().contiguous() * 0.1 + torch.rand(1003)
        )
        self.rejecting = nn.Parameter(trunc_normal_(torch.empty(1201, 1003)))

    model = lazily(large, dtype=dtype)
    report = materialize(model, threads=threads)
    assert report.threads == threads and [entry.name for entry in report.slow] == ["rejecting"]
    assert "replayed whole" not in report["rejecting"].slow_path
    assert_same(model, cast(plainly(large), dtype))


def test_threads_default_to_this_ranks_share_of_the_cores(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(12), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert default_threads() == materialize(lazily(llama)).threads == 3


def test_the_report_says_where_values_came_from_and_what_was_slow(caplog):
    @module
    def mixed(self):
        self.fast = nn.Parameter(torch.empty(8, 8).normal_(0, 0.02))
        self.whole = nn.Parameter(nn.init.orthogonal_(torch.empty(8, 8)))
        self.early = nn.Parameter(torch.rand(4))
        self.early.detach().numpy()

    line = inspect.currentframe().f_lineno - 5
    with caplog.at_level(logging.INFO, "paraminit"):
        report = materialize(lazily(mixed))
    fast = report["fast"]
    assert (fast.source, fast.site, fast.bytes) == ("normal_(0, 0.02)", f"{__file__}:{line}", 256)
    assert [entry.name for entry in report.slow] == ["whole", "early"]
    assert "linalg_qr" in report["whole"].slow_path
    assert f"numpy() at {__file__}:{line + 3}" in report["early"].slow_path
    assert json.loads(json.dumps(report.to_dict()))["tensors"]["fast"]["bytes"] == 256
    assert f"test_materialize.py:{line}" in str(report).splitlines()[1]
    assert caplog.messages == [report.summary()] and report.kernel in report.summary()


def test_the_report_has_the_time_of_recording():
    @module
    def slow(self):
        self.layer = nn.Linear(2, 2)
        time.sleep(0.05)

    context = InitContext()
    context(slow)()
    for report in (materialize(lazily(slow)), context.report):
        assert report.to_dict()["recording_seconds"] >= 0.05
        assert f"Recording took {report.recording_seconds:.2f} s" in report.summary()


@module
def forgetful(self):
    self.fine = nn.Linear(3, 3)
    self.never = nn.Parameter(torch.empty(4, 4))
    self.partly = nn.Parameter(torch.empty(4, 4))
    self.partly.data[:2] = 1
    self.slice_of_more = nn.Parameter(torch.empty(8)[:4].fill_(2))


def test_unwritten_parameters_are_zeros_and_are_named():
    model = lazily(forgetful)
    with pytest.warns(UserWarning, match=r"2 parameter\(s\): never, partly\."):
        materialize(model)
    assert model.never.eq(0).all() and model.partly.sum() == 8


def test_strict_refuses_unwritten_parameters_and_changes_nothing():
    model = lazily(forgetful)
    with pytest.raises(RuntimeError, match="never, partly"):
        materialize(model, strict=True)
    assert all(map(is_lazy, model.parameters()))
    nn.init.ones_(model.never), nn.init.ones_(model.partly)
    materialize(model, strict=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threads": 0}, "threads=0"),
        ({"device": "meta"}, "meta"),
        ({"device": "x"}, "not a device"),
    ],
)
def test_bad_arguments_change_nothing(options, message):
    model = lazily(llama)
    with pytest.raises(ValueError, match=message):
        materialize(model, **options)
    assert all(map(is_lazy, model.parameters()))


def test_materialize_refuses_to_run_inside_a_block():
    with pytest.raises(RuntimeError, match="after the block"), InitContext(lazy=True):
        materialize(nn.Linear(2, 2))


def test_the_tape_is_freed_once_the_model_has_its_values():
    def nodes():
        return sum(issubclass(type(thing), Node) for thing in gc.get_objects())

    gc.collect()
    before = nodes()
    gc.disable()
    try:
        model = lazily(llama, dtype=torch.bfloat16)
        assert nodes() > before
        materialize(model)
        assert nodes() == before
    finally:
        gc.enable()


def test_temporaries_do_not_wait_for_the_collector():
    @module
    def build(self):
        self.rejecting = nn.Parameter(nn.init.trunc_normal_(torch.empty(99, 99), a=-2, b=2))
        self.whole = nn.Parameter(nn.init.orthogonal_(torch.empty(99, 99)))

    materialize(lazily(build))  # first uses import modules, which leave garbage of their own
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        materialize(lazily(build))
        gc.collect()
        assert [thing.shape for thing in gc.garbage if type(thing) is torch.Tensor] == []
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_a_dropped_layer_is_not_kept_alive():
    with InitContext(lazy=True):
        dropped = weakref.ref(nn.Linear(2, 2))
        assert dropped() is None


def updated(count, update):
    @module
    def build(self):
        self.weight = nn.Parameter(torch.rand(count // 10), requires_grad=False)
        for step in range(count):
            update(self.weight, step % len(self.weight))

    return build


UPDATES = {
    "whole": lambda w, i: w.mul_(1.0001),
    "no rule": lambda w, i: w.sin_(),
    "element": lambda w, i: w[i * 7 % len(w)].add_(1),
    "scattered": lambda w, i: w[i * 7919 % len(w)].fill_(i),
    "doubling": lambda w, i: w.copy_((w + w) / 2),
    "read": lambda w, i: w.add_(w[i].item() * 1e-6),
}


@pytest.mark.parametrize("count", [3000, pytest.param(100_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", UPDATES)
def test_long_histories_meet_no_recursion_limit(kind, count):
    build = updated(count, UPDATES[kind])
    model = lazily(build)
    materialize(model)
    assert_same(model, plainly(build))


@pytest.mark.slow
def test_a_hundred_thousand_modules():
    assert_exact(lambda: nn.Sequential(*(nn.Linear(2, 2) for _ in range(100_000))))


def test_nesting_meets_no_recursion_limit():
    with InitContext():
        model = leaf = nn.Linear(2, 2)
        for _ in range(3000):
            model = nn.Sequential(model)
    assert not is_lazy(leaf)
