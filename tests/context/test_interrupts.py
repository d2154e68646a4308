"""After Ctrl-C at any moment, torch and the model are as they were, and a retry works."""

import contextlib
import gc
import signal
import sys

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from paraminit import InitContext, is_lazy, materialize
from tests.oracle import assert_same, lazily, plainly

MOMENTS = 60


def build():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8))
    nn.init.orthogonal_(model[2].weight)
    return model


def torch_state():
    keys = torch._C._dispatch_tls_local_exclude_set(), torch._C._dispatch_tls_local_include_set()
    modes = torch.is_grad_enabled(), torch._C._is_torch_function_enabled()
    patched = nn.Linear.__init__, nn.Parameter.__new__, torch.load, signal.getsignal(signal.SIGINT)
    return *map(repr, keys), modes, _get_current_dispatch_mode_stack(), patched, gc.get_threshold()


@contextlib.contextmanager
def interrupted_at(moment):
    """Sends a real SIGINT at that call or return. Gives the number of them so far."""
    count = [0]

    def profile(frame, event, _):
        count[0] += 1
        if count[0] == moment:
            sys.setprofile(None)
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)

    # Python swallows an exception in a callback or a finalizer that the garbage collector runs.
    callbacks, gc.callbacks[:] = list(gc.callbacks), []
    gc.disable()
    sys.setprofile(profile)
    try:
        yield count
    finally:
        sys.setprofile(None)
        gc.enable()
        gc.callbacks[:] = callbacks


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def moments_in(work):
    with interrupted_at(0) as count:
        work()
    return range(3, int(count[0] * 0.97), count[0] // MOMENTS)


def test_materialize_is_all_or_nothing_at_any_moment():
    plain, before, outcomes = plainly(build), torch_state(), set()
    materialize(lazily(build))
    counted = lazily(build)
    for moment in moments_in(lambda: materialize(counted, threads=1)):
        model = lazily(build)
        with pytest.raises(KeyboardInterrupt), interrupted_at(moment):
            materialize(model, threads=1)
        assert torch_state() == before, moment
        (outcome,) = {is_lazy(parameter) for parameter in model.parameters()}
        outcomes.add(outcome)
        materialize(model)
        assert_same(model, plain)
    assert outcomes == {True, False}


@pytest.mark.parametrize("lazy", [True, False])
@pytest.mark.quick_cases("False")
def test_a_block_leaves_torch_as_it_was_at_any_moment(lazy):
    plain, work = plainly(build), InitContext(lazy=lazy)(build)
    work()
    before = torch_state()
    for moment in moments_in(work):
        with pytest.raises(KeyboardInterrupt), interrupted_at(moment):
            work()
        assert torch_state() == before, moment
    model = lazily(build)
    assert is_lazy(model)
    materialize(model)
    assert_same(model, plain)


def test_the_callers_own_code_is_interrupted_at_once():
    went_on = []
    with pytest.raises(KeyboardInterrupt), InitContext():
        signal.raise_signal(signal.SIGINT)
        went_on.append(True)
    assert not went_on
