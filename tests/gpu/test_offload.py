"""Checkpointing that parks activations in host memory."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch

import paraminit
from paraminit import apply_block_checkpointing
from paraminit.recompute import offload
from tests.gpu import SIMULATED
from tests.gpu.common import assert_trains, launched, lazy, llama, needs
from tests.recompute.models import MODELS, Toy, build, gradients, loss_of
from tests.recompute.test_compile import Breaking, assert_compiled_alike

# Some of CUDA's backward kernels add in no fixed order.
TOLERANCE = {"rtol": 0, "atol": 0} if SIMULATED else {"rtol": 1e-2, "atol": 1e-4}
MIXED = {"full": [0], "selective": {"attention": [1]}, "offload": {"mlp": [1]}}
KINDS = [
    pytest.param(kind, marks=needs("diffusers")) if kind == "unet" else kind for kind in MODELS
]


def on_the_gpu(model, batch):
    return model.cuda(), {k: v.cuda() if torch.is_tensor(v) else v for k, v in batch.items()}


def toy(*args):
    return on_the_gpu(Toy(*args), {"x": torch.linspace(-1, 1, 32).view(4, 8)})


@pytest.mark.cuda
@pytest.mark.parametrize("kind", KINDS)
def test_gradients_are_equal_with_dropout_and_autocast(kind):
    def step(autocast):
        torch.manual_seed(1)
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = loss_of(model(**batch))
        loss.backward()
        return [p.grad for p in model.parameters() if p.grad is not None]

    options = {"attention_dropout": 0.1} if kind == "llama" else {}
    model, batch = on_the_gpu(*build(kind, **options))
    expected = step(False), step(True)
    for target in ({"offload": "all"}, MIXED):
        apply_block_checkpointing(model, target)
        torch.testing.assert_close((step(False), step(True)), expected, **TOLERANCE)


@pytest.mark.cuda
def test_activations_are_freed_and_each_is_copied_once():
    (model, batch), watched = toy(1), []
    layer = model.layers[0]
    layer.forward = lambda x: layer.attn(x) * layer.attn(x)
    layer.attn.register_forward_hook(
        lambda _, __, out: watched.append(weakref.ref(out.untyped_storage()))
    )
    apply_block_checkpointing(model, mode="offload")
    parked, park = [], offload._Parked
    with mock.patch.object(offload, "_Parked", lambda t: parked.append(t.shape) or park(t)):
        loss = model(**batch)
    assert parked == [(4, 8)] * 3
    assert [reference() for reference in watched] == [None, None]
    first = torch.autograd.grad(loss, layer.attn.proj.weight, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, layer.attn.proj.weight), first)


@pytest.mark.cuda
@pytest.mark.parametrize("backward", [False, True])
def test_a_dropped_model_is_freed_at_once(backward):
    gc.disable()
    model, batch = on_the_gpu(*build("llama", use_cache=True))
    apply_block_checkpointing(model, mode="offload")
    output = model(**batch)
    if backward:
        output.loss.backward()
    watched = [weakref.ref(x) for x in (*model.modules(), *model.parameters())]
    del model, output
    assert not any(reference() is not None for reference in watched)


@pytest.mark.cuda
def test_trained_weights_get_their_gradients_behind_frozen_ones():
    model, batch = on_the_gpu(*build("llama"))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("q_proj" in name)
    expected = gradients(copy.deepcopy(model), batch)
    apply_block_checkpointing(model, mode="offload")
    torch.testing.assert_close(gradients(model, batch), expected, **TOLERANCE)


@pytest.mark.cuda
def test_a_graph_break_in_a_compiled_block_updates_nothing_twice():
    assert_compiled_alike(*toy(2, Breaking), {"offload": "all"})


@launched
@pytest.mark.parametrize("engine", ["ddp", "fsdp1"])
def test_an_engine_trains_as_without_it(engine):
    config = {"version": 1, "checkpointing": {"target": MIXED}, "sharding": {"engine": engine}}
    assert_trains(paraminit.prepare(lazy(), config), llama())
