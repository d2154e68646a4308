"""Forward and backward in one process."""

import contextlib
import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from paraminit import apply_layerwise_upcasting
from tests.upcasting.common import (
    E4M3,
    assert_same_state,
    batch,
    cast_with_twin,
    conv1d,
    gradients,
    net,
    saved_bytes,
)

WIDTH = 96


class Attention(nn.MultiheadAttention):
    def forward(self, x):
        x = x.unsqueeze(1)
        return super().forward(x, x, x)[0]


class ReadsItsChild(nn.Module):
    def __init__(self):
        super().__init__()
        self.child = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x.to(self.child.weight.dtype) @ self.child.weight.T[:, 1:]


WIDE = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
    "convolution": lambda: nn.Conv1d(2, WIDTH * 2, WIDTH),
    "transformers": lambda: conv1d(WIDTH, WIDTH),
    "attention": lambda: Attention(WIDTH, 2),
    "parent": ReadsItsChild,
}


def check_backward_upcasts_again(kind, autocast, wrap=lambda model: model):
    model = WIDE[kind]().requires_grad_(False)
    twin = cast_with_twin(model)
    x = torch.randn(2, WIDTH, requires_grad=True)
    with torch.autocast("cpu", enabled=autocast):
        ours, stock = wrap(model)(x), twin(x)
    assert saved_bytes(ours) < WIDTH * WIDTH < saved_bytes(stock)
    assert torch.equal(ours, stock)
    assert torch.equal(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (ours, stock)))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kind", WIDE)
def test_no_upcast_copy_lives_between_forward_and_backward(kind, autocast):
    check_backward_upcasts_again(kind, autocast)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kind", WIDE)
@pytest.mark.quick_cases("True")
def test_no_upcast_copy_lives_in_a_compiled_graph(kind, autocast):
    torch.compiler.reset()
    check_backward_upcasts_again(
        kind, autocast, lambda model: torch.compile(model, backend="aot_eager", fullgraph=True)
    )


def test_no_upcast_copy_lives_in_a_compiled_checkpoint():
    def wrap(model):
        return torch.compile(
            lambda x: checkpoint(model, x, use_reentrant=False), backend="aot_eager", fullgraph=True
        )

    check_backward_upcasts_again("attention", False, wrap)


@pytest.mark.slow
@pytest.mark.parametrize("autocast", [False, True])
def test_no_upcast_copy_lives_under_inductor(autocast):
    torch.compiler.reset()
    check_backward_upcasts_again("linear", autocast, torch.compile)


def test_a_compiled_model_follows_newly_loaded_weights():
    model = net()
    twin = cast_with_twin(model)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(batch()), twin(batch()))
    model.load_state_dict(net(seed=1).state_dict())
    twin.load_state_dict(model.state_dict())
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(batch()), twin(batch()))


def test_gradients_add_up_over_several_forwards_and_backwards():
    model = net()
    twin = cast_with_twin(model)
    for each in (model, twin):
        optimizer = torch.optim.AdamW(each.parameters())
        each(batch(0)).backward()
        (each(batch(1)) + each(batch(2))).backward()
        optimizer.step()
    assert_same_state(gradients(model), gradients(twin))
    assert_same_state(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(reentrant):
    model = net().blocks[0]
    twin = cast_with_twin(model)
    x = torch.randn(2, 4, 7, requires_grad=True)
    checkpoint(model, x, use_reentrant=reentrant).sum().backward()
    twin(x).sum().backward()
    assert_same_state(gradients(model), gradients(twin))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, contextlib.nullcontext])
def test_attention_fast_paths_read_their_childrens_weights(mode):
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval().requires_grad_(False)
    twin, x = cast_with_twin(model), torch.randn(2, 3, 8)
    earlier = model.linear1.weight
    with mode():
        torch.testing.assert_close(model(x), twin(x))
        assert torch.equal(model.self_attn(x, x, x)[0], twin.self_attn(x, x, x)[0])
        assert torch.equal(earlier.T.chunk(2)[1].double(), twin.linear1.weight.T[4:].double())


def test_an_exception_leaves_the_layer_in_storage():
    layer = nn.Linear(4, 4, bias=False).requires_grad_(False)
    twin = cast_with_twin(layer)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        layer(torch.ones(2, 5))
    assert sum(p.nbytes for p in layer.parameters()) == 16 + 4 * 4
    assert torch.equal(layer(torch.ones(4)), twin(torch.ones(4)))


def test_the_weight_reads_like_a_frozen_parameter():
    layer = nn.Linear(3, 2).requires_grad_(False)
    expected, weight = cast_with_twin(layer).weight, layer.weight
    assert isinstance(weight, nn.Parameter)
    assert layer.get_parameter("weight") is weight
    assert (weight.dtype, weight.shape, weight.requires_grad) == (torch.float32, (2, 3), False)
    assert weight.tolist() == weight.numpy().tolist() == expected.tolist()
    assert "float8_e4m3fn" in repr(weight) and "float8_e4m3fn" in repr(layer)
    for duplicate in (weight.clone(), copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))):
        assert torch.equal(duplicate.mul_(2), expected * 2)
    assert torch.equal(weight.double().neg_(), -expected.double())
    with pytest.raises(RuntimeError, match=r"weight\.clone"):
        weight.data_ptr()


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight.data.add_(1),
        lambda layer: layer.weight[0].zero_(),
        lambda layer: layer.reset_parameters(),
        lambda layer: torch.neg(torch.ones(2, 3), out=layer.weight),
        lambda layer: torch._foreach_add_([layer.weight], 1),
        lambda layer: layer.weight.requires_grad_(),
        lambda layer: setattr(layer.weight, "data", torch.ones(2, 3)),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(2, 3))),
        lambda layer: layer.type(torch.float64),
    ],
)
def test_a_write_to_a_stored_weight_is_refused_rather_than_lost(change):
    layer = nn.Linear(3, 2).requires_grad_(False)
    twin = cast_with_twin(layer)
    with pytest.raises(RuntimeError, match=r"read-only.*layerwise_upcasting"):
        change(layer)
    assert_same_state(layer.state_dict(), twin.state_dict())


def test_unfreezing_every_floating_parameter_is_refused():
    layer = nn.Linear(3, 2).requires_grad_(False)
    cast_with_twin(layer)
    for parameter in layer.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    with pytest.raises(RuntimeError, match="read-only"):
        layer(torch.ones(3))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_cuda_stores_and_computes_what_the_cpu_does(dtype):
    model, on_cpu = net().to("cuda", dtype), net().to(dtype)
    twin = cast_with_twin(model, compute=dtype)
    apply_layerwise_upcasting(on_cpu, E4M3, dtype)
    assert_same_state(model.state_dict(), on_cpu.cuda().state_dict())
    assert torch.equal(model(batch().cuda()), twin(batch().cuda()))
