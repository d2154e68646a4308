"""Pretrained models on real ranks, against the same lines run plainly."""

import errno
import os
import random
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from paraminit import InitContext, RankMismatchError, WeightsError, is_lazy, materialize, shard
from paraminit.ranks.dtensor import local
from tests.oracle import assert_same, lazily, llama, plainly
from tests.ranks import run_ranks
from tests.weights.deferral.common import ENGINES, counting_reads, mixtral, slow_parameters
from tests.weights.deferral.steps import METHODS, STEPS, STEPS_THAT_RUN_IT, base, save_checkpoints

ALL_STEPS = STEPS | STEPS_THAT_RUN_IT | METHODS
NEED_SCIPY = ["ADAMSS", "loftq"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    save_checkpoints(folder)
    mixtral().save_pretrained(folder / "mixtral", max_shard_size="40KB")
    llama(tie_word_embeddings=False, vocab_size=102).save_pretrained(folder / "untied")
    return folder


def seeded(build):
    random.seed(0)
    return plainly(build)


def check_step(folder, name, runs):
    """`runs` are pairs of an engine, and whether the step is inside the block."""
    step = ALL_STEPS[name]
    plain = seeded(lambda: step(base(folder), folder))
    state = torch.get_rng_state()
    for engine, is_inside in runs:
        if is_inside:
            model = seeded(InitContext(lazy=True)(lambda: step(base(folder), folder)))
            assert all(map(is_lazy, model.parameters()))
        else:
            model = seeded(lambda: step(InitContext(lazy=True)(base)(folder), folder))
        assert torch.equal(torch.get_rng_state(), state)
        with ENGINES[engine](model) as filled:
            assert_same(filled, plain)


def check_steps(folder, names, runs):
    transformers.logging.disable_progress_bar()
    for name in names:
        try:
            check_step(folder, name, runs)
        except Exception as error:
            raise AssertionError(name) from error


INSIDE, AFTER = ([(engine, is_inside) for engine in ("fsdp2", "zero3")] for is_inside in (1, 0))


def test_each_step_equals_the_plain_one_in_the_block_and_after_it(folder):
    run_ranks(2, check_steps, folder, list(STEPS), [*INSIDE, ("fsdp2", False)])


@pytest.mark.slow
def test_each_step_equals_the_plain_one_on_uneven_ranks_and_under_fsdp1(folder):
    run_ranks(3, check_steps, folder, list(STEPS), [*INSIDE, *AFTER])
    run_ranks(2, check_steps, folder, ["grown", "merged dora", "averaged"], [("fsdp1", True)])


@pytest.mark.slow
def test_initialisers_that_run_the_model_equal_the_plain_ones(folder):
    run_ranks(2, check_steps, folder, list(STEPS_THAT_RUN_IT), INSIDE)


@pytest.mark.slow
def test_every_peft_method_equals_the_plain_one(folder):
    names = [name for name in METHODS if name not in NEED_SCIPY]
    run_ranks(2, check_steps, folder, names, [*INSIDE, *AFTER], timeout=1200)


@pytest.mark.slow
def test_the_peft_methods_that_need_scipy_equal_the_plain_ones(folder):
    pytest.importorskip("sklearn")
    run_ranks(2, check_steps, folder, NEED_SCIPY, [*INSIDE, *AFTER])


def each_rank_reads_its_own_bytes(folder):
    def load():
        return AutoModelForCausalLM.from_pretrained(folder / "mixtral")

    plain = load()
    for engine, fill in ENGINES.items():
        with counting_reads() as sizes, fill(lazily(load)) as model:
            assert_same(model, plain)
        assert sum(sizes) == pytest.approx(4 * plain.num_parameters() / 2, rel=0.02), engine


def what_became_whole_is_reported_after_sharding(folder):
    model = STEPS["grown"](lazily(lambda: base(folder)), folder)
    (entry,) = slow_parameters(materialize(shard(model)))
    assert entry.name == "model.embed_tokens.weight" and "after the block" in entry.slow_path


def ranks_with_different_files_raise(folder):
    for fill in ENGINES.values():
        model = lazily(lambda: base(folder, ["base", "other"][dist.get_rank()]))
        with pytest.raises(RankMismatchError, match="another checkpoint"), fill(model):
            pass
        assert is_lazy(model)


def a_file_that_one_rank_has_lost_raises_on_all(folder):
    own = folder / f"copy-{dist.get_rank()}"
    shutil.copytree(folder / "base", own)
    model = shard(lazily(lambda: base(folder, own.name)))
    lost = OSError(errno.ESTALE, "Stale file handle")
    with (
        mock.patch.object(os, "preadv", side_effect=lost if dist.get_rank() else os.preadv),
        pytest.raises(WeightsError if dist.get_rank() else RuntimeError, match="safetensors"),
    ):
        materialize(model)
    materialize(model)
    assert_same(model, base(folder))


def transformers_own_sharding_stays_lazy(folder):
    def loader(name, options, cls=AutoModelForCausalLM):
        config = DistributedConfig(**options)
        return lambda: cls.from_pretrained(folder / name, distributed_config=config)

    for load in (
        loader("base", {"fsdp_size": 2}),
        loader("mixtral", {"fsdp_size": 2}),
        loader("untied", {"tp_size": 2}),
        loader("base", {"fsdp_size": 2}, transformers.AutoModelForSequenceClassification),
    ):
        plain, model = plainly(load), lazily(load)
        assert all(map(is_lazy, model.parameters()))
        materialize(model)
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            assert torch.equal(local(ours), local(theirs))
        tokens = torch.arange(8)[None]
        assert torch.equal(model(tokens).logits, plain(tokens).logits)
    model = lazily(loader(["base", "other"][dist.get_rank()], {"fsdp_size": 2}))
    with pytest.raises(RankMismatchError, match="another checkpoint"):
        materialize(model)


@pytest.mark.parametrize(
    "check",
    [
        each_rank_reads_its_own_bytes,
        what_became_whole_is_reported_after_sharding,
        ranks_with_different_files_raise,
        a_file_that_one_rank_has_lost_raises_on_all,
        transformers_own_sharding_stays_lazy,
    ],
)
def test_on_two_ranks(folder, check):
    run_ranks(2, check, folder)
