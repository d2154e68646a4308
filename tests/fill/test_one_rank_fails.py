"""Whatever stops one rank stops all of them at once, with their models as they were."""

import contextlib
import os
import pkgutil
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import paraminit
from paraminit.tape.rules.whole import Run
from tests.engines import jobs
from tests.engines.batched import on_ranks
from tests.zero import quick_deepspeed


@contextlib.contextmanager
def rank_1_raises(error, match):
    """Afterwards the ranks' collectives still pair up."""
    if dist.get_rank() == 0:
        error, match = RuntimeError, f"because rank 1 failed.*{error.__name__}.*{match}"
    with pytest.raises(error, match=match or None):
        yield
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total == 2


def on_rank_1(options, otherwise=None):
    return options if dist.get_rank() else otherwise or {}


@on_ranks(2)
def test_a_bad_argument_of_materialize():
    sharded, whole = paraminit.shard(jobs.lazy(jobs.mlp)), jobs.lazy(jobs.mlp)
    for options, error, match in [
        ({"device": "cuda:70"}, ValueError, "cuda:70"),
        ({"threads": 0}, ValueError, "threads"),
        ({"on_mismatch": "skip"}, ValueError, "on_mismatch"),
        ({"weights": "./absent.safetensors"}, FileNotFoundError, "absent"),
    ]:
        with rank_1_raises(error, match):
            paraminit.materialize(sharded, **on_rank_1(options))
        with rank_1_raises(error, match):
            paraminit.materialize(whole, group=dist.group.WORLD, **on_rank_1(options))
    with rank_1_raises(TypeError, "not a process group"):
        paraminit.materialize(sharded, **on_rank_1({"group": [0, 1]}))
    with rank_1_raises(TypeError, "NoneType"):
        paraminit.materialize(None if dist.get_rank() else whole, group=dist.group.WORLD)
    paraminit.materialize(sharded)
    jobs.assert_same_values(sharded, jobs.plain(jobs.mlp))


@on_ranks(2)
def test_a_missing_deepspeed_file():
    quick_deepspeed()
    config = "absent.json" if dist.get_rank() else {"zero_optimization": {"stage": 2}}
    with rank_1_raises(FileNotFoundError, "absent.json"):
        paraminit.materialize(jobs.lazy(jobs.mlp), deepspeed=config)
    with rank_1_raises(FileNotFoundError, "absent.json"), paraminit.InitContext(deepspeed=config):
        _kept = jobs.mlp()
    with rank_1_raises(ZeroDivisionError, ""):
        with paraminit.InitContext(deepspeed={"zero_optimization": {"stage": 2}}):
            _kept = nn.Linear(2, 2 // (1 - dist.get_rank()))


@on_ranks(2)
def test_a_bad_argument_of_shard_fsdp1_or_prepare():
    for options, error, match in [
        ({"threads": 0}, ValueError, "threads"),
        ({"device_id": "cuda:70"}, ValueError, "cuda:70"),
        ({"blocks": "Absent"}, ValueError, "Absent"),
    ]:
        with rank_1_raises(error, match):
            paraminit.shard_fsdp1(jobs.lazy(jobs.mlp), **on_rank_1(options))
    with rank_1_raises(paraminit.ConfigError, "cuda:70"):
        paraminit.prepare(jobs.lazy(jobs.mlp), on_rank_1({"materialize": {"device": "cuda:70"}}))


def interrupting(target):
    """On rank 1, Ctrl-C arrives as the first call of a function returns."""
    original, calls = pkgutil.resolve_name(target), []

    def interrupted(*args, **kwargs):
        result = original(*args, **kwargs)
        if dist.get_rank() and not calls:
            calls.append(None)
            os.kill(os.getpid(), signal.SIGINT)
        return result

    return mock.patch(target, interrupted)


@on_ranks(2)
def test_ctrl_c_at_any_point():
    handler = signal.default_int_handler
    signal.signal(signal.SIGINT, handler)
    for target in (
        "paraminit.fill.transaction.find_targets",
        "paraminit.fill.agreement.describe",
        "torch.distributed.all_reduce",
        "torch.distributed.broadcast_object_list",
        "paraminit.rng.fill",
    ):
        model = paraminit.shard(jobs.lazy(jobs.mlp, seed=dist.get_rank()))
        with rank_1_raises(KeyboardInterrupt, ""), interrupting(target):
            paraminit.materialize(model, threads=1)
        assert paraminit.is_lazy(model[0]) and signal.getsignal(signal.SIGINT) is handler
        paraminit.materialize(model)
        jobs.assert_same_values(model, jobs.plain(jobs.mlp))


@on_ranks(2)
def test_an_operator_that_gives_other_bits_on_one_rank():
    def build():
        model = nn.Sequential(nn.Linear(4, 1), nn.Linear(4, 4))
        nn.init.orthogonal_(model[0].weight)  # sharded, rank 1 has none of it
        nn.init.orthogonal_(model[1].weight)
        return model

    def rounding_otherwise(run, tensors, original=Run.__call__, **options):
        """Whether a real kernel's bits depend on the threads is up to the CPU."""
        outputs = original(run, tensors, **options)
        if dist.get_rank() and outputs[0].shape == (4, 4):
            outputs[0][0, 0] = outputs[0][0, 0].nextafter(torch.tensor(9.0))
        return outputs

    group = {"group": dist.group.WORLD}
    for model, options in ((jobs.lazy(build), group), (paraminit.shard(jobs.lazy(build)), {})):
        message = r"1\.weight comes from \w+, which gave other bits on rank 1"
        with pytest.raises(paraminit.RankMismatchError, match=message):
            with mock.patch.object(Run, "__call__", rounding_otherwise):
                paraminit.materialize(model, **options)
        paraminit.materialize(model, **options)
        jobs.assert_same_values(model, jobs.plain(build))
