import copy
import importlib

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from paraminit import NoEffectWarning, apply_fast_norms
from paraminit.norms import blocked
from paraminit.norms.kernels import DTYPES
from tests.gpu import run_on_gpus
from tests.norms.common import (
    STOCK,
    HandRMSNorm,
    mixed_model,
    output_and_gradients,
    sample,
    saved_bytes,
    scramble,
)


def pair(stock):
    fast = copy.deepcopy(scramble(stock))
    assert apply_fast_norms(fast).kernels
    return stock, fast


def assert_near(actual, expected, tolerance):
    for a, e in zip(actual, expected, strict=True):
        assert a.shape == e.shape
        assert (a.double() - e.double()).norm() <= tolerance * e.double().norm()


@pytest.mark.parametrize("build", STOCK.values(), ids=STOCK)
@pytest.mark.parametrize("autocast", [False, True])
def test_stock_norms_compute_what_they_did(build, autocast):
    with torch.autocast("cpu", enabled=autocast):
        expected, actual = (output_and_gradients(m, sample()) for m in pair(build()))
    torch.testing.assert_close(actual, expected)


@settings(max_examples=40)
@given(
    st.sampled_from([(1,), (5, 3), (2, 700), (1100,)]),
    st.integers(16, 300),
    st.sampled_from(DTYPES),
    st.sampled_from(["trained", "frozen", "none"]),
)
def test_the_blocked_kernel_is_exact_up_to_one_rounding(rows, width, dtype, weight):
    norm = scramble(nn.RMSNorm(width, 1e-5, weight != "none")).requires_grad_(weight == "trained")
    exact = copy.deepcopy(norm.to(dtype)).double()
    apply_fast_norms(norm)
    x = (sample((*rows, width)) + 1).to(dtype)
    actual, expected = output_and_gradients(norm, x), output_and_gradients(exact, x.double())
    assert {tensor.dtype for tensor in actual} == {dtype}
    assert_near(actual, expected, max(torch.finfo(dtype).eps, 1e-5))


@pytest.mark.parametrize(
    "name", ["llama.LlamaRMSNorm", "gemma.GemmaRMSNorm", "olmo2.Olmo2RMSNorm", "t5.T5LayerNorm"]
)
@pytest.mark.parametrize("kernel", ["blocked", "torch"])
def test_transformers_rmsnorms_keep_their_values_and_dtypes(name, kernel):
    family, cls = name.split(".")
    cls = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), cls)
    stock, fast = pair(cls(8))
    assert isinstance(fast, cls) and type(fast).__name__ == f"Fast{cls.__name__}"
    fast._kernels["cpu"] = kernel  # "torch" is what a GPU gets.
    for weights in (torch.float32, torch.bfloat16):
        for inputs in (torch.float32, torch.bfloat16):
            x = sample().to(inputs)
            expected, actual = (output_and_gradients(m.to(weights), x) for m in (stock, fast))
            assert actual[0].dtype == expected[0].dtype
            assert (actual[0].grad_fn.name() == "_RMSNormBackward") == (kernel == "blocked")
            assert_near(actual, expected, 2e-2 if torch.bfloat16 in (weights, inputs) else 1e-6)


def test_a_llama_gives_the_same_loss_and_gradients():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    stock = LlamaForCausalLM(LlamaConfig(vocab_size=32, num_hidden_layers=2, **sizes))
    fast, tokens = copy.deepcopy(stock), torch.arange(16)[None]
    assert str(apply_fast_norms(fast)) == "Norms changed: 5, 5 on the blocked kernel."
    losses = [model(tokens, labels=tokens).loss for model in (stock, fast)]
    sum(losses).backward()
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (stock, fast)))


@pytest.mark.parametrize(
    "forward",
    [
        pytest.param(lambda m, x, rms: rms(x - x.mean(-1, keepdim=True)), id="centred"),
        pytest.param(lambda m, x, rms: rms(x) * 1.001, id="scaled"),
        pytest.param(lambda m, x, rms: rms(x.clamp(-30, 30)), id="clamped"),
        pytest.param(lambda m, x, rms: F.dropout(rms(x), 0.1, m.training), id="dropout"),
        pytest.param(lambda m, x, rms: rms(x * 0.5 + x.detach() * 0.5), id="other-gradient"),
        pytest.param(lambda m, x, rms: rms(x * 2), id="other-eps"),
        pytest.param(lambda m, x, rms: rms(x.movedim(1, -1)).movedim(-1, 1), id="channels-first"),
        pytest.param(lambda m, x, rms: (rms(x), x), id="tuple"),
    ],
)
def test_a_lookalike_fails_the_check_and_the_generator_stays_put(forward):
    class OddRMSNorm(HandRMSNorm):
        def forward(self, x):
            return forward(self, x, super().forward)

    norm, state = OddRMSNorm().eval(), torch.get_rng_state()
    with pytest.warns(NoEffectWarning, match="differs from the kernel|on stand-in tensors"):
        apply_fast_norms(norm)
    assert type(norm) is OddRMSNorm and torch.equal(torch.get_rng_state(), state)


def test_calls_that_were_not_checked_take_the_layers_own_forward():
    stock, fast = pair(HandRMSNorm())
    x = sample()
    assert torch.equal(fast(x, residual=x.flip(0)), stock(x, residual=x.flip(0)))
    assert torch.equal(fast(x.double()), stock(x.double()))
    assert fast(x[:0]).shape == x[:0].shape


@pytest.mark.parametrize("build", [HandRMSNorm, STOCK["rms"]])
def test_the_result_is_laid_out_like_the_input_and_can_be_written_to(build):
    stock, fast = pair(build())
    x = sample().transpose(1, 2)
    assert fast(x).stride() == x.stride()
    torch.testing.assert_close(*(output_and_gradients(m, x) for m in (stock, fast)))
    torch.testing.assert_close(fast(sample()).relu_(), stock(sample()).relu())


def test_only_the_input_is_saved_for_backward(monkeypatch):
    monkeypatch.undo()
    stock, fast = pair(HandRMSNorm(256).bfloat16())
    x = sample((1024, 256)).bfloat16()
    assert saved_bytes(fast, x) < 1.05 * x.nbytes and saved_bytes(stock, x) > 3 * x.nbytes


def test_small_inputs_are_left_to_the_layer_but_the_kernel_is_still_checked(monkeypatch):
    monkeypatch.undo()
    stock, fast = pair(HandRMSNorm(offset=1.0))
    assert fast(sample()).grad_fn.name() == stock(sample()).grad_fn.name()
    large = sample((blocked.MIN_ELEMENTS // 8, 8))
    assert fast(large).grad_fn.name() == "_RMSNormBackward"
    torch.testing.assert_close(fast(large), stock(large))


def second_derivative(norm, x):
    (grad,) = torch.autograd.grad(norm(x.requires_grad_()).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), [x, norm.weight])


def backward_twice(norm, x):
    loss = norm(x.requires_grad_()).sin().sum()
    return [torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2)]


def forward_derivative(norm, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(norm(forward_ad.make_dual(x, x.flip(0)))).tangent


def per_sample_gradients(norm, x):
    return torch.func.vmap(torch.func.grad(lambda row: norm(row).sin().sum()))(x)


def recomputed(norm, x):
    loss = checkpoint(norm, x.requires_grad_(), use_reentrant=False).sum()
    return torch.autograd.grad(loss, [x, norm.weight])


@pytest.mark.parametrize(
    "use", [second_derivative, backward_twice, forward_derivative, per_sample_gradients, recomputed]
)
def test_the_rest_of_autograd_still_works(use):
    expected, actual = (use(norm, sample()) for norm in pair(nn.RMSNorm(8)))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")]
)
def test_the_check_ignores_the_callers_modes(mode):
    with mode():
        report = apply_fast_norms(mixed_model())
    assert list(report.kernels) == ["1", "2", "3", "4"]


def test_a_broken_kernel_is_not_put_in(monkeypatch):
    monkeypatch.setattr(blocked, "rms_norm", lambda x, shape, weight, *_: x * weight)
    report = apply_fast_norms(mixed_model())
    assert report.kernels == {"1": "torch", "2": "torch"} and list(report.skipped) == ["3", "4"]


def _on_a_gpu():
    # Before a LayerNorm, GroupNorm's parameters have no gradient, but only rounding errors.
    models = pair(nn.Sequential(*reversed(mixed_model())).cuda())
    expected, actual = (output_and_gradients(model, sample().cuda()) for model in models)
    assert all(tensor.norm() > 1 for tensor in expected)
    assert_near(actual, expected, 1e-4)


def test_fast_norms_on_a_gpu():
    run_on_gpus(1, _on_a_gpu)
