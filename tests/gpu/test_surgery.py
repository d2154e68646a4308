"""What works on a lazy model for the CPU gives the same values on one that is bound for a GPU."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from paraminit import InitContext, fingerprint, is_lazy, materialize, shard
from tests.gpu import own_gpu
from tests.gpu.common import assert_holds, assert_trains, joined, lazy, llama, mesh, needs


def indexing_writes(model):
    weight = model.lm_head.weight
    weight[[0, 2]] *= 2
    weight[torch.tensor([5], device=weight.device)] = 0.5
    weight[weight > 0.03] = 0
    weight[1].normal_()


def draws_like(model):
    weight = model.lm_head.weight
    weight.copy_(torch.randint_like(weight, 9) + torch.randn_like(weight))
    weight.mul_(nn.functional.dropout(torch.ones_like(weight), 0.5))
    weight[0].bernoulli_(torch.full_like(weight[0], 0.3))


def initialisers(model):
    mlp = model.model.layers[0].mlp
    nn.init.trunc_normal_(mlp.up_proj.weight, a=-1, b=1)
    nn.init.orthogonal_(mlp.down_proj.weight)
    nn.init.sparse_(mlp.gate_proj.weight, 0.5)
    mlp.gate_proj.weight.add_(torch.randn_like(mlp.gate_proj.weight))


def given_values(model):
    weight = model.model.norm.weight
    weight.add_(torch.arange(64.0)).mul_(torch.arange(64.0).to(weight.device)).normal_()
    model.lm_head.weight.data.index_add_(0, torch.tensor([1]), torch.ones(1, 64))


def resize(model):
    model.resize_token_embeddings(140, mean_resizing=False)


def resize_around_the_mean(model):
    model.resize_token_embeddings(140)


def resize_a_copy(model):
    return (twin := copy.deepcopy(model)).resize_token_embeddings(140) and twin


def lora(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))


SURGERIES = [indexing_writes, draws_like, initialisers, given_values]
SURGERIES += [
    resize,
    resize_around_the_mean,
    resize_a_copy,
    pytest.param(lora, marks=needs("peft")),
]


@pytest.mark.cuda
@pytest.mark.parametrize("surgery", SURGERIES)
def test_surgery_gives_the_values_of_the_cpu(surgery):
    def build(device, in_a_block):
        model = lazy(lambda: llama(tie_word_embeddings=surgery is resize), device)
        with torch.no_grad():
            model = (InitContext(lazy=True)(surgery) if in_a_block else surgery)(model) or model
        laziness = list(map(is_lazy, model.parameters()))
        materialize(model)
        return model, laziness, torch.get_rng_state().tolist()

    for in_a_block in (False, True):
        (model, *ours), (expected, *theirs) = build("cuda", in_a_block), build(None, in_a_block)
        assert_holds(model, expected)
        assert ours == theirs


@joined
@pytest.mark.parametrize("device", [None, "cuda"])
def test_a_write_between_shard_and_materialize(device):
    model, plain = shard(lazy(device=device)), llama()
    with torch.no_grad():
        for each in (model, plain):
            each.model.norm.weight.mul_(0.5)
            each.lm_head.weight.mul_(0.5).div_(3)
    materialize(model)
    assert_trains(model, plain)


class Aliased(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(64, 64)
        self.register_buffer("table", torch.rand(4))
        self.rows, self.same_table = [self.layer.weight.data[:2]], self.table
        self.own = torch.rand(3)

    def forward(self, x):
        return self.layer(x)


@pytest.mark.cuda
@pytest.mark.parametrize("given_to", ["context", "materialize"])
def test_an_attribute_that_aliases_a_parameter_goes_with_it(given_to):
    model = lazy(Aliased, "cuda" if given_to == "context" else None)
    materialize(model, device="cuda" if given_to == "materialize" else None)
    assert_holds(model, Aliased())
    assert model.rows[0].data_ptr() == model.layer.weight.data_ptr()
    assert model.same_table is model.table
    assert torch.equal(model.own, Aliased().own)


@joined
@pytest.mark.parametrize("device", [None, "cuda"])
def test_an_alias_of_a_sharded_parameter_waits_until_it_is_used(device):
    materialize(model := shard(lazy(Aliased, device)))
    assert_holds(model, Aliased())
    assert is_lazy(model.rows[0])
    assert model.rows[0].tolist() == Aliased().rows[0].tolist()


@joined
@pytest.mark.parametrize("device", [None, "cuda"])
def test_tensor_parallelism_keeps_a_tie(device):
    model = lazy(lambda: llama(tie_word_embeddings=True), device)
    plan = {"model.embed_tokens": RowwiseParallel(), "lm_head": ColwiseParallel()}
    materialize(parallelize_module(model, mesh(), plan))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.lm_head.weight.device == own_gpu()
    assert fingerprint(model) == fingerprint(llama(tie_word_embeddings=True))
