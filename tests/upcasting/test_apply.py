"""What is cast, what is skipped, and how the cast is removed."""

import copy
import gc
import pickle
import re
import weakref

import pytest
import torch
from torch import nn

from paraminit import (
    HookRegistry,
    LayerwiseUpcastingHook,
    NoEffectWarning,
    apply_layerwise_upcasting,
    apply_layerwise_upcasting_hook,
)
from tests.upcasting.common import (
    E4M3,
    E5M2,
    assert_same_state,
    batch,
    cast_with_twin,
    conv1d,
    net,
    rounded,
)

NAME = "layerwise_upcasting"
LAYERS = {
    "linear": (lambda: nn.Linear(4, 6), (2, 4), 0),
    "conv1d": (lambda: nn.Conv1d(4, 6, 2, groups=2), (2, 4, 3), 0),
    "conv2d": (lambda: nn.Conv2d(4, 6, 2, padding=1, padding_mode="reflect"), (2, 4, 3, 3), 0),
    "conv3d": (lambda: nn.Conv3d(4, 6, 2), (2, 4, 3, 3, 3), 0),
    "transposed1d": (lambda: nn.ConvTranspose1d(4, 6, 2), (2, 4, 3), 1),
    "transposed2d": (lambda: nn.ConvTranspose2d(4, 6, 2), (2, 4, 3, 3), 1),
    "transposed3d": (lambda: nn.ConvTranspose3d(4, 6, 2), (2, 4, 3, 3, 3), 1),
    "transformers": (lambda: conv1d(4, 6), (2, 4), 1),
}


def frozen(**modules):
    return nn.ModuleDict(modules).requires_grad_(False)


def linear():
    return nn.Linear(4, 4)


def cast(model, *args, **options):
    return apply_layerwise_upcasting(model, E4M3, torch.float32, *args, **options)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("storage", [E4M3, E5M2, torch.float16, torch.bfloat16])
def test_each_layer_computes_with_its_rounded_weight(kind, storage):
    build, shape, dim = LAYERS[kind]
    layer = build().requires_grad_(False)
    layer.weight.mul_(torch.randn_like(layer.weight).mul(4).exp())
    stock = copy.deepcopy(layer)
    exact = storage == torch.bfloat16
    stock.weight.copy_(layer.weight.bfloat16() if exact else rounded(layer.weight, storage, dim))
    apply_layerwise_upcasting(layer, storage, torch.float32)
    x = torch.randn(shape, requires_grad=True)
    assert torch.equal(layer(x), stock(x))
    assert torch.equal(*(torch.autograd.grad(m(x).square().sum(), x)[0] for m in (layer, stock)))
    assert_same_state(layer.state_dict(), stock.state_dict())


def test_each_group_of_a_transposed_convolution_has_its_own_channels():
    layer = nn.ConvTranspose1d(4, 6, 2, groups=2).requires_grad_(False)
    layer.weight[2:] *= 1e-6
    expected = torch.cat([rounded(group, dim=1) for group in layer.weight.chunk(2)])
    cast(layer)
    assert torch.equal(layer.weight, expected)


def test_scaling_keeps_the_small_and_large_weights_that_the_plain_cast_loses():
    torch.manual_seed(0)
    scaled = nn.Linear(256, 256).requires_grad_(False)
    scaled.weight.normal_(0, 0.02)[0, 0] = 1024.0
    plain, weight = copy.deepcopy(scaled), scaled.weight
    cast(scaled)
    cast(plain, scaling=None)
    expected = weight.to(E4M3).float()
    torch.testing.assert_close(plain.weight.clone(), expected, rtol=0, atol=0, equal_nan=True)
    assert (plain.weight[1:] == 0).float().mean() > 0.03
    assert (scaled.weight[1:] == 0).float().mean() < 1e-4
    assert plain.weight[0, 0] != 1024.0 == scaled.weight[0, 0]


def test_the_report_says_what_was_cast_and_skipped_and_saved():
    model = frozen(body=nn.Linear(64, 8), pos_embed=linear(), tuned=linear())
    model.tuned.requires_grad_(True)
    before = sum(p.nbytes for p in model.parameters())
    report = cast(model)
    assert report.cast == ("body.weight",)
    assert report.skipped == {
        "pos_embed.weight": "matches 'pos_embed'",
        "tuned.weight": "trainable",
    }
    assert report.bytes_saved == before - sum(p.nbytes for p in model.parameters()) == 1504
    assert "1,504 of 2,048 bytes" in str(report)
    assert "1 skipped, trainable (tuned.weight)" in str(report)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "proj stack.0 stack.1"),
        ({"skip_modules_pattern": None}, "proj norm.inner stack.0 stack.1"),
        ({"skip_modules_pattern": ()}, "proj norm.inner stack.0 stack.1"),
        ({"skip_modules_pattern": "proj"}, "norm.inner stack.0 stack.1"),
        ({"skip_modules_pattern": ["^stack$"]}, "proj norm.inner"),
        ({"skip_modules_pattern": re.compile(r"k\.1")}, "proj norm.inner stack.0"),
        ({"skip_modules_classes": nn.Sequential}, "proj"),
        ({"skip_modules_classes": [nn.Sequential, nn.Conv1d]}, "proj"),
    ],
)
def test_patterns_and_classes_skip_whole_subtrees(options, expected):
    stack = nn.Sequential(linear(), linear())
    report = cast(frozen(proj=linear(), norm=frozen(inner=linear()), stack=stack), **options)
    assert report.cast == tuple(f"{name}.weight" for name in expected.split())


@pytest.mark.parametrize(
    "attribute",
    ["_keep_in_fp32_modules", "_keep_in_fp32_modules_strict", "_skip_layerwise_casting_patterns"],
)
def test_a_models_own_list_holds_inside_that_model_only(attribute):
    model = frozen(out=linear(), inner=frozen(out=linear(), body=linear()))
    setattr(model.inner, attribute, ["^out$"])
    assert cast(model).cast == ("out.weight", "inner.body.weight")


def test_a_trainable_model_is_left_alone_with_a_warning():
    model = linear()
    weight = model.weight
    with pytest.warns(NoEffectWarning, match="Freeze them first"):
        assert cast(model).bytes_saved == 0
    assert model.weight is weight
    assert type(model) is nn.Linear
    assert not HookRegistry(model)


def test_a_shared_module_is_hooked_once_and_a_second_call_changes_nothing():
    shared = linear()
    model = frozen(a=shared, b=shared)
    assert cast(model).bytes_before == 64
    before = model.state_dict()
    with pytest.warns(NoEffectWarning, match="already in storage"):
        apply_layerwise_upcasting(model, E5M2, torch.float32)
    assert list(HookRegistry(shared)) == [NAME]
    assert_same_state(model.state_dict(), before)


def test_a_weight_tied_to_a_skipped_one_stays_tied_and_precise():
    model = net()
    report = cast(model, "head")
    assert report.skipped["embed.weight"] == "tied to head.weight"
    assert model.head.weight is model.embed.weight
    assert type(model.embed.weight) is nn.Parameter


def test_a_tied_embedding_is_stored_once_and_emits_the_compute_dtype():
    model = net()
    twin = cast_with_twin(model)
    assert model.head.weight is model.embed.weight
    assert model.head.weight_codes is model.embed.weight_codes
    for ids in (batch(), torch.tensor(3), torch.zeros(0, 2, dtype=torch.int32)):
        assert_same_state({"": model.embed(ids)}, {"": twin.embed(ids)})


def test_weights_that_cannot_be_stored_are_reported():
    model = frozen(
        body=linear(),
        crowded=linear(),
        renormed=nn.Embedding(4, 4, max_norm=1.0),
        weighted=nn.utils.parametrizations.weight_norm(linear()),
    )
    model.crowded.weight_scales = 2.0
    assert set(cast(model).skipped) == {"crowded.weight", "renormed.weight", "weighted.weight"}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"storage_dtype": torch.int8}, ValueError, "storage_dtype is one of"),
        ({"compute_dtype": E5M2}, ValueError, "must be larger"),
        ({"storage_dtype": torch.float16, "compute_dtype": torch.bfloat16}, ValueError, "larger"),
        ({"scaling": "tensor"}, ValueError, "'channel' or None"),
        ({"skip_modules_pattern": "("}, ValueError, "not a valid regular expression"),
        ({"skip_modules_pattern": [nn.Linear]}, TypeError, "takes regular expressions"),
        ({"module": "model"}, TypeError, "takes an nn.Module"),
    ],
)
def test_bad_arguments_change_nothing(arguments, error, message):
    model = linear().requires_grad_(False)
    defaults = {"module": model, "storage_dtype": E4M3, "compute_dtype": torch.float32}
    with pytest.raises(error, match=message):
        apply_layerwise_upcasting(**defaults | arguments)
    assert type(model) is nn.Linear


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.Parameter(torch.randn(2, 4, 4))
        self.norm = nn.LayerNorm(4)
        self.recurrent = nn.GRU(4, 4)

    def forward(self, x):
        return self.recurrent(self.norm(torch.einsum("eoi,bi->bo", self.experts, x)))[0]


@pytest.mark.parametrize("directly", [False, True])
def test_one_hook_covers_a_module_of_any_type(directly):
    model = Experts().requires_grad_(False)
    twin, x = copy.deepcopy(model), torch.randn(3, 4)
    if directly:
        HookRegistry(model).register(NAME, LayerwiseUpcastingHook(E4M3, torch.float32))
    else:
        apply_layerwise_upcasting_hook(model, E4M3, torch.float32, False)
    assert [type(h) for m in model.modules() for h in HookRegistry(m).values()] == [
        LayerwiseUpcastingHook
    ]
    assert not any(
        name.endswith(("weight", "l0", "experts")) and "bias" not in name
        for name, _ in model.named_parameters()
    )
    assert torch.equal(model.experts, rounded(twin.experts))
    twin.load_state_dict(model.state_dict())
    assert torch.equal(model(x), twin(x))
    HookRegistry(model).remove(NAME)
    assert_same_state(dict(model.named_parameters()), dict(twin.named_parameters()))
    assert torch.equal(model(x), twin(x))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_independent_and_can_be_restored(duplicate):
    original = net()
    original.embed.weight.note = "kept"
    twin = cast_with_twin(original)
    model = duplicate(original)
    original.load_state_dict(net(seed=1).state_dict())
    assert torch.equal(model(batch()), twin(batch()))
    assert model.embed.weight.note == "kept"

    HookRegistry(model).remove(NAME, recurse=True)
    assert_same_state(dict(model.named_parameters()), dict(twin.named_parameters()))
    for ours, stock in zip(model.modules(), twin.modules(), strict=True):
        assert (type(ours), vars(ours).keys()) == (type(stock), vars(stock).keys())
    assert model.head.weight is model.embed.weight
    assert model.embed.weight.note == "kept"


def test_a_removed_hook_can_be_registered_again():
    layer = linear().requires_grad_(False)
    cast(layer)
    registry = HookRegistry(layer)
    hook = registry[NAME]
    registry.remove(NAME)
    registry.register(NAME, hook)
    assert layer.weight_codes.dtype == torch.uint8


def test_the_old_weight_and_then_the_layer_are_freed_without_the_collector():
    layer = linear().requires_grad_(False)
    weight = weakref.ref(layer.weight)
    gc.disable()
    try:
        cast(layer)
        assert weight() is None
        layer(torch.ones(4))
        layer.state_dict()
        references = weakref.ref(layer), weakref.ref(layer.weight_codes)
        del layer
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_a_float32_model_computes_in_bfloat16_until_the_cast_is_removed():
    model = nn.Sequential(linear()).requires_grad_(False)
    apply_layerwise_upcasting(model, E4M3, torch.bfloat16)
    x, state = torch.randn(2, 4), model.state_dict()
    assert torch.equal(model(x), nn.functional.linear(x.bfloat16(), *state.values()))
    HookRegistry(model).remove(NAME, recurse=True)
    assert model(x).dtype == torch.float32


def test_casting_the_model_changes_the_compute_dtype():
    model = net()
    twin = cast_with_twin(model)
    assert_same_state(model.double().state_dict(), twin.double().state_dict())
    assert torch.equal(model(batch()), twin(batch()))
    assert next(model.parameters()).dtype == torch.float64
    assert model.to("meta").embed.weight.is_meta
