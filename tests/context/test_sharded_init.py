"""Initialising after sharding gives what initialising the plain model gives."""

import gc
import warnings
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import paraminit
from tests.engines import jobs
from tests.ranks import run_cases

INITIALISERS = [
    nn.init.normal_,
    partial(nn.init.kaiming_uniform_, a=2),
    partial(nn.init.trunc_normal_, std=0.02),
    partial(nn.init.trunc_normal_, a=-1, b=1),
    partial(nn.init.trunc_normal_, a=1, b=2),
    lambda weight: weight.data.normal_(std=3).mul_(2),
    lambda weight: weight.detach().exponential_(),
    lambda weight: nn.init.uniform_(weight, generator=torch.Generator().manual_seed(5)),
    lambda weight: nn.init.orthogonal_(weight, gain=2),
    lambda weight: nn.init.sparse_(weight, 0.3),
    lambda weight: nn.init.eye_(weight),
    lambda weight: nn.init.trunc_normal_(weight.data[-1, 2:], std=0.02),
]


@torch.no_grad()
def by_rows_and_columns(weight):
    weight[0].zero_()
    weight.data[-1, 1:4].normal_()
    if len(weight) == 1:  # a range of its rows would be all of them
        return
    weight[2:6] = 3
    weight[1:, :5].mul_(0.5)
    weight[:4, 2:] = torch.arange(weight.shape[1] - 2.0)
    weight[np.int64(3)] = torch.ones(1, weight.shape[1])
    weight[2:5] *= 2
    weight.data[2] += 1
    nn.init.uniform_(weight[3:5, :4])
    nn.init.xavier_uniform_(weight[:2, :2])
    nn.init.constant_(weight[..., 0, 5], 7)


def build():
    """The last layer leaves some ranks an empty shard."""
    return nn.Sequential(nn.Linear(6, 10), nn.Linear(10, 7), nn.Linear(7, 1))


def initialised(model, initialisers):
    for initialise in initialisers:
        for layer in reversed(model):
            initialise(layer.weight)
            nn.init.zeros_(layer.bias)
    return model


def split_and_shard(model):
    mesh = jobs.mesh_of(dp=2, tp=2)
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    return paraminit.shard(model, mesh=mesh["dp"])


def shard_in_replicas(model):
    return paraminit.shard(model, mesh=jobs.mesh_of(replicate=2, shard=2))


def assert_is_plain(shard, initialisers, seed=0):
    expected, stream = initialised(jobs.plain(build), initialisers), torch.get_rng_state()
    model = initialised(shard(jobs.lazy(build, seed)), initialisers)
    assert paraminit.is_lazy(model)
    assert seed or torch.equal(torch.get_rng_state(), stream)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*after sharding")
        paraminit.materialize(model)
    jobs.assert_same_values(model, expected)


def each_initialiser():
    for initialise in INITIALISERS:
        assert_is_plain(paraminit.shard, [initialise])


def seeded_apart():
    assert_is_plain(
        shard_in_replicas, [*INITIALISERS[:2], by_rows_and_columns], seed=dist.get_rank()
    )


def padded_embeddings():
    from transformers import LlamaConfig, LlamaForCausalLM

    def llama():
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        config = LlamaConfig(vocab_size=9, pad_token_id=6, num_hidden_layers=1, **sizes)
        return LlamaForCausalLM(config)

    def reset(model):
        model.model.embed_tokens.reset_parameters()
        return model

    def init_weights(model):
        for each in (*model.modules(), *model.parameters()):
            vars(each).pop("_is_hf_initialized", None)
        model.init_weights()
        return model

    for initialise in reset, init_weights:
        expected = initialise(jobs.plain(llama))
        model = initialise(paraminit.shard(jobs.lazy(llama)))
        paraminit.materialize(model)
        jobs.assert_same_values(model, expected)


def reads_of_other_ranks_values():
    model = paraminit.shard(jobs.lazy(build))
    weight = model[0].weight.detach()
    for read in (
        lambda: weight[0].sum(),
        lambda: torch.sum(weight[0]),
        lambda: weight[0] * 2,
        lambda: weight[1].copy_(weight[0]),
        lambda: weight[::2].zero_(),
        lambda: weight.full_tensor(),
    ):
        with pytest.raises(paraminit.NotMaterializedError, match=r"init.py:\d+ .*before sharding"):
            read()
    with pytest.raises(RuntimeError, match="size of the tensor"):  # also where the row is not held
        weight[0] = torch.ones(99)
    paraminit.materialize(model)
    jobs.assert_same_values(model, jobs.plain(build))


def draws_that_cannot_be_whole():
    model = paraminit.shard(jobs.lazy(build))
    with pytest.raises(paraminit.NotMaterializedError, match="before sharding"):
        torch.randn_like(model[0].weight)
    with pytest.raises(paraminit.NotMaterializedError, match="before sharding"):
        model[0].weight.detach()[:, :2].normal_()
    with pytest.raises(RuntimeError, match="leaf Variable"):
        model[0].weight.normal_()
    paraminit.materialize(model)
    jobs.assert_same_values(model, jobs.plain(build))


def patches_end_with_the_last_lazy_shard():
    model = paraminit.shard(jobs.lazy(build))
    assert "normal_" in vars(DTensor)
    paraminit.materialize(model)
    gc.collect()
    assert "normal_" not in vars(DTensor)


def cases():
    return {
        "patches end": patches_end_with_the_last_lazy_shard,
        "each initialiser": each_initialiser,
        "split and sharded": partial(assert_is_plain, split_and_shard, INITIALISERS[:4]),
        "by rows": partial(assert_is_plain, paraminit.shard, [by_rows_and_columns]),
        "split, by rows": partial(assert_is_plain, split_and_shard, [by_rows_and_columns]),
        "padded embeddings": padded_embeddings,
        "reads of other ranks' values": reads_of_other_ranks_values,
        "seeded apart": seeded_apart,
        "draws that cannot be whole": draws_that_cannot_be_whole,
    }


@pytest.fixture(scope="module")
def failures():
    return run_cases(4, cases)


@pytest.mark.parametrize("case", cases())
def test_each_rank_gets_its_slice_of_one_whole_draw(case, failures):
    assert failures[case] is None, failures[case]
