"""A failure at any step, on any rank, leaves a lazy model as it was, and a retry works."""

import contextlib
import functools
import os
from unittest import mock

import pytest
import torch
from torch import nn

from paraminit import NotMaterializedError, fingerprint, is_lazy, materialize, prepare
from tests.oracle import assert_same, lazily, plainly
from tests.ranks import run_cases
from tests.recipe import layouts
from tests.zero import quick_deepspeed, zero_config

STEPS = {
    "norms": {"fast": True},
    "checkpointing": True,
    "compile": {"backend": "eager"},
    "storage": {"compute_dtype": "bf16"},
}
FILLING = "paraminit.fill.transaction._unwritten"  # the last thing before the commit
PLACES = ["paraminit.recipe.steps.apply_storage", "paraminit.recipe.steps.apply_compile", FILLING]


def build():
    def block():
        return nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8).requires_grad_(False))

    model = nn.Sequential(block(), block())
    model[0].turned = nn.Parameter(torch.randn(6, 8).t())
    return model


def with_a_scalar():
    model = build()
    model.scale = nn.Parameter(torch.tensor(2.0))
    return model


def state_of(model):
    def described(value):
        if isinstance(value, dict):
            return {key: described(item) for key, item in value.items()}
        if isinstance(value, torch.Tensor):
            hooks = len(value._backward_hooks or ())
            form = value.dtype, value.device, value.stride(), is_lazy(value)
            return id(value), *form, set(vars(value)), hooks
        return id(value)

    return [(type(module), described(vars(module))) for module in model.modules()]


def fail_at(place, model, config, error=MemoryError, rank=0):
    is_here = int(os.environ.get("RANK", 0)) == rank
    before = state_of(model)
    with mock.patch(place, side_effect=error("no room")) if is_here else contextlib.nullcontext():
        with pytest.raises(error if is_here else RuntimeError, match="no room"):
            prepare(model, config)
    assert state_of(model) == before


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("place", PLACES)
def test_after_a_failure_the_model_is_lazy_and_gets_the_plain_values(place, error):
    model = lazily(build)
    fail_at(place, model, STEPS | {"sharding": {"engine": "none"}}, error)
    with pytest.raises(NotMaterializedError):
        model(torch.zeros(1, 8))
    materialize(model)
    assert_same(model, plainly(build))


def retried(make, config, places=PLACES):
    model = lazily(make)
    for place in places:
        fail_at(place, model, config, rank=1)
    assert fingerprint(prepare(model, config)) == fingerprint(prepare(lazily(make), config))


def split_and_then_trained_otherwise():
    model = lazily(layouts.mixtral)
    config = {"sharding": {"tensor_parallel": 2, "expert_parallel": 2}, "checkpointing": True}
    for place in ("parallel.split._apply_names", "engines.fsdp2.sharding._shard_unit"):
        fail_at(f"paraminit.{place}", model, config, rank=1)
    fail_at(FILLING, model, config)
    layouts.assert_trains_as(prepare(model, {}), plainly(layouts.mixtral))


def zero3():
    quick_deepspeed()
    retried(build, STEPS | {"compile": None, "sharding": {"deepspeed": zero_config(3, "bf16")}})


def cases():
    part, unstored = functools.partial, STEPS | {"storage": None}
    return {
        "fsdp2": part(retried, with_a_scalar, STEPS),
        "hsdp": part(retried, build, STEPS | {"sharding": {"replicas": 2}}),
        "fsdp1": part(retried, build, unstored | {"sharding": {"engine": "fsdp1", "replicas": 2}}),
        "ddp": part(retried, build, STEPS | {"sharding": {"engine": "ddp"}}),
        "split": split_and_then_trained_otherwise,
        "zero3": zero3,
    }


@pytest.fixture(scope="module")
def failures():
    return run_cases(2, cases, timeout=120)


@pytest.mark.parametrize("case", cases())
def test_a_failure_on_one_rank_is_undone_on_all(case, failures):
    assert failures[case] is None, failures[case]
