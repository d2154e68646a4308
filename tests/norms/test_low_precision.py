import copy

import pytest
import torch
from torch import nn

import paraminit
from paraminit import NoEffectWarning, apply_low_precision_groupnorm, apply_low_precision_norms
from tests.norms.common import (
    STOCK,
    mixed_model,
    output_and_gradients,
    sample,
    scramble,
)

each_norm = pytest.mark.parametrize("build", STOCK.values(), ids=STOCK)
each_half = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def pair(build, **options):
    stock = scramble(build(**options))
    low = copy.deepcopy(stock)
    apply_low_precision_norms(low)
    assert type(low) is getattr(paraminit, f"LP{type(stock).__name__}")
    return stock, low


@each_norm
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_outside_autocast_it_is_the_stock_layer(build, dtype):
    stock, low = (output_and_gradients(m, sample().to(dtype)) for m in pair(build, dtype=dtype))
    torch.testing.assert_close(low, stock, rtol=0, atol=0)


@each_norm
@each_half
def test_under_autocast_it_is_the_stock_layer_in_that_dtype(build, dtype):
    stock, low = pair(build)
    # Small enough for a default eps that followed the dtype to show.
    x = sample() / 20
    with torch.autocast("cpu", dtype):
        y, *gradients = output_and_gradients(low, x)
    expected, *expected_gradients = output_and_gradients(stock.to(dtype), x.to(dtype))
    assert y.dtype == dtype and torch.equal(y, expected)
    torch.testing.assert_close(gradients, [g.float() for g in expected_gradients], rtol=0, atol=0)


@pytest.mark.cuda
@each_half
def test_cuda_autocast_raises_stock_norms_to_fp32_but_not_these(dtype):
    for build in STOCK.values():
        stock, low = (norm.cuda() for norm in pair(build))
        paraminit.apply_fast_norms(fast := copy.deepcopy(stock))
        x = sample().to("cuda", dtype)
        with torch.autocast("cuda", dtype):
            expected = stock(x)
            assert low(x).dtype == low(x.float()).dtype == dtype
            torch.testing.assert_close(low(x).float(), expected.float(), rtol=0.05, atol=0.05)
            torch.testing.assert_close(fast(x), expected)
        # CUDA's autocast took up RMSNorm later than the others.
        if not isinstance(stock, nn.RMSNorm) or torch.__version__ >= "2.13":
            assert expected.dtype == torch.float32


@pytest.mark.cuda
@each_half
def test_autocast_for_another_device_has_no_effect(dtype):
    stock, low = pair(STOCK["layer"])
    with torch.autocast("cuda", dtype):
        assert torch.equal(low(sample()), stock(sample()))
        assert low.to("meta")(sample().to("meta")).dtype == torch.float32


def test_doubles_stay_doubles_as_autocast_has_it():
    stock, low = pair(STOCK["rms"], dtype=torch.float64)
    with torch.autocast("cpu"):
        assert torch.equal(low(sample().double()), stock(sample().double()))


@pytest.mark.parametrize(
    ("classes", "changed"),
    [
        (nn.LayerNorm, ["2"]),
        (["group_norm", "RMSNorm"], ["1", "3"]),
        (lambda n, _: n == "3", ["3"]),
    ],
)
def test_classes_takes_any_selector(classes, changed):
    model = mixed_model()
    assert list(apply_low_precision_norms(model, classes).kernels) == changed
    assert [n for n, m in model.named_children() if type(m).__name__.startswith("LP")] == changed


@pytest.mark.parametrize("precision", [None, "amp_fp16", "bf16-mixed", torch.bfloat16])
def test_the_groupnorm_form_changes_groupnorms_only(precision):
    model = mixed_model()
    apply_low_precision_groupnorm(model, precision)
    assert (type(model[1]), type(model[2])) == (paraminit.LPGroupNorm, nn.LayerNorm)


@pytest.mark.parametrize("apply", [apply_low_precision_norms, apply_low_precision_groupnorm])
@pytest.mark.parametrize("precision", ["fp32", "amp_fp8", "bf16-true", torch.float32])
def test_other_precisions_leave_the_model_alone(apply, precision):
    model = mixed_model()
    with pytest.warns(NoEffectWarning, match="only under fp16 or bf16 autocast") as caught:
        apply(model, precision=precision)
    assert repr(model) == repr(mixed_model()) and caught[0].filename == __file__


def test_a_model_without_norms_gets_a_warning():
    with pytest.warns(NoEffectWarning, match="No norm of Linear") as caught:
        apply_low_precision_norms(nn.Linear(2, 2))
    assert caught[0].filename == __file__
