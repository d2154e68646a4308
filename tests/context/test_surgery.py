"""Work between the block and `materialize` gives what it gives on a plain model."""

import copy

import peft
import pytest
import torch
from torch import nn

from paraminit import InitContext, is_lazy, materialize
from tests.oracle import assert_same, cast, lazily, llama, plainly


def reinitialise(model):
    def init(module):
        if isinstance(module, nn.Linear):
            nn.init.trunc_normal_(module.weight, std=0.01)
            module.weight.data[0] = 0

    return model.apply(init)


def resize(model):
    model.resize_token_embeddings(110, mean_resizing=False)
    return model


def resize_around_the_mean(model):
    model.resize_token_embeddings(110)
    return model


def lora(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], **options))


def dora(model):
    return lora(model, use_dora=True)


def swap_a_layer(model):
    mlp = model.model.layers[0].mlp
    mlp.up_proj = nn.Linear(32, 50)
    mlp.down_proj.weight = nn.Parameter(mlp.gate_proj.weight.data.t().contiguous() * 2)
    return model


def load(model):
    model.load_state_dict({"model.norm.weight": torch.arange(32.0)}, strict=False)
    return model


def assign_to_a_real_tensor(model):
    model.extra = nn.Parameter(torch.zeros(1))
    model.extra.data = model.model.norm.weight.data * 3
    return model


def freeze(model):
    return model.requires_grad_(False)


def halve(model):
    return model.half()


SURGERIES = [reinitialise, resize, resize_around_the_mean, lora, dora, swap_a_layer, load]
SURGERIES += [assign_to_a_real_tensor, freeze, halve, copy.deepcopy]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("surgery", SURGERIES)
def test_surgery_leaves_the_model_lazy_and_exact(surgery, dtype):
    plain = surgery(cast(plainly(llama), dtype))
    state = torch.get_rng_state()
    model = surgery(lazily(llama, dtype=dtype))
    assert torch.equal(torch.get_rng_state(), state)
    assert all(is_lazy(p) for name, p in model.named_parameters() if "layers.1.mlp" in name)
    materialize(model)
    assert_same(model, plain)


@pytest.mark.parametrize("surgery", [resize, lora, swap_a_layer])
def test_a_second_block_keeps_new_layers_lazy_too(surgery):
    plain, model = surgery(plainly(llama)), lazily(llama)
    with InitContext(lazy=True):
        model = surgery(model)
    assert all(map(is_lazy, model.parameters()))
    materialize(model)
    assert_same(model, plain)


@pytest.mark.parametrize("optimizer_class", [torch.optim.AdamW, torch.optim.Adagrad])
def test_an_optimizer_made_before_the_values_trains_them(optimizer_class):
    tokens = torch.arange(8)[None]
    models = plainly(llama), lazily(llama)
    for model in models:
        optimizer = optimizer_class(model.parameters())
        materialize(model)
        for _ in range(2):
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
        kinds = {type(value) for state in optimizer.state.values() for value in state.values()}
        assert kinds == {torch.Tensor}
    assert_same(*reversed(models))


def test_a_copy_stays_lazy_when_the_original_is_filled():
    model = lazily(llama)
    twin = copy.deepcopy(model)
    materialize(model)
    reinitialise(twin)
    assert all(map(is_lazy, (*twin.parameters(), *twin.buffers())))
