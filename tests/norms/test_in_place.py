"""What both kinds of change must keep."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize

from paraminit import (
    LPRMSNorm,
    NoEffectWarning,
    apply_fast_norms,
    apply_layerwise_upcasting_hook,
    apply_low_precision_norms,
)
from tests.norms.common import mixed_model, output_and_gradients, sample, scramble

each_change = pytest.mark.parametrize("apply", [apply_low_precision_norms, apply_fast_norms])


class OnePlusLayerNorm(nn.LayerNorm):
    def forward(self, x):
        return F.layer_norm(x, self.normalized_shape, 1 + self.weight, self.bias, self.eps)


class Tagged(nn.RMSNorm):
    def tag(self):
        return "kept"


@each_change
def test_a_norm_keeps_all_that_it_had(apply):
    norm, calls = scramble(nn.LayerNorm(8, eps=0.5, dtype=torch.bfloat16)).eval(), []
    norm.bias.requires_grad_(False)
    norm.note = "mine"
    handle = norm.register_forward_hook(lambda *_: calls.append(1))
    weight, bias, expected = norm.weight, norm.bias, norm(sample().bfloat16())
    model = nn.Sequential(norm)
    apply(model)
    assert model[0] is norm and type(norm) is not nn.LayerNorm
    assert norm.weight is weight and norm.bias is bias
    assert (norm.training, bias.requires_grad, norm.note) == (False, False, "mine")
    assert torch.equal(model(sample().bfloat16()), expected)
    handle.remove()
    model(sample().bfloat16())
    assert len(calls) == 2


@each_change
def test_norms_are_found_nested_shared_and_at_the_root(apply):
    shared = nn.RMSNorm(8)
    model = nn.ModuleDict({"a": nn.Sequential(nn.Sequential(shared)), "b": shared})
    assert list(apply(model).kernels) == ["a.0.0"]
    assert model["a"][0][0] is model["b"] and type(model["b"]) is not nn.RMSNorm
    assert list(apply(nn.GroupNorm(2, 8)).kernels) == [""]


@each_change
def test_a_forward_that_is_not_stock_is_left_alone_and_reported(apply):
    model = nn.Sequential(OnePlusLayerNorm(8), nn.LayerNorm(8), nn.LayerNorm(8))
    model[1].forward = functools.partial(nn.LayerNorm.forward, model[1])
    report = apply(model)
    assert list(report.kernels) == ["2"] and type(model[0]) is OnePlusLayerNorm
    assert "Skipped 0: OnePlusLayerNorm has a forward of its own." in str(report)
    assert "patched its forward" in report.skipped["1"]
    with pytest.warns(NoEffectWarning, match="a forward of its own"):
        apply(model[0])


@each_change
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_subclasses_stay_what_they_were_and_can_be_copied(apply, clone):
    model = scramble(mixed_model().append(Tagged(8)))
    assert "5" in apply(model).kernels
    twin = clone(model)
    assert [type(m) for m in twin] == [type(m) for m in model] and twin[5].tag() == "kept"
    assert torch.equal(twin(sample()), model(sample()))
    mixed_model().append(Tagged(8)).load_state_dict(twin.state_dict())


@each_change
def test_a_parametrization_still_works_and_can_be_removed(apply):
    norm = parametrize.register_parametrization(scramble(nn.RMSNorm(8)), "weight", nn.Softplus())
    expected = norm(sample())
    apply(norm)
    torch.testing.assert_close(norm(sample()), expected)
    parametrize.remove_parametrizations(norm, "weight")
    torch.testing.assert_close(norm(sample()), expected)
    assert type(norm).__name__ in ("LPRMSNorm", "FastRMSNorm")


@each_change
def test_a_weight_in_low_precision_storage_stays_there(apply):
    norm = scramble(nn.RMSNorm(8)).requires_grad_(False)
    apply_layerwise_upcasting_hook(norm, torch.bfloat16, torch.float32, False)
    expected, stored = norm(sample()), list(norm.named_parameters())
    assert apply(norm).kernels and list(norm.named_parameters()) == stored
    torch.testing.assert_close(pickle.loads(pickle.dumps(norm))(sample()), expected)


def test_an_optimizer_made_earlier_trains_on_with_its_state():
    models = [scramble(mixed_model()) for _ in range(2)]
    optimizers = [torch.optim.Adam(model.parameters()) for model in models]
    for step in range(4):
        if step == 2:
            apply_low_precision_norms(models[1], optimizers=optimizers[1])
        for model, optimizer in zip(models, optimizers, strict=True):
            model(sample()).sum().backward()
            optimizer.step()
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("cls", [nn.RMSNorm, Tagged])
@pytest.mark.parametrize("step", [1, -1])
def test_the_two_changes_combine_in_either_order_and_may_be_repeated(cls, step):
    norm = cls(8)
    for apply in [apply_low_precision_norms, apply_fast_norms][::step] * 2:
        apply(norm)
    with torch.autocast("cpu", torch.bfloat16):
        y = norm(sample())
    assert isinstance(norm, LPRMSNorm) and isinstance(norm, cls)
    assert y.dtype == torch.bfloat16 and y.grad_fn.name() == "_RMSNormBackward"


def test_changed_norms_compile_into_one_graph():
    model = scramble(mixed_model())
    apply_fast_norms(model)
    apply_low_precision_norms(model, [nn.GroupNorm, nn.LayerNorm])
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    actual, expected = (output_and_gradients(m, sample()) for m in (compiled, model))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    low = torch.compile(model[2], backend="aot_eager", fullgraph=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert low(sample()).dtype == torch.bfloat16
