"""apex needs a GPU, so a stand-in with its signatures shows when and how it is called."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from paraminit import apply_fast_norms, apply_low_precision_norms
from paraminit.norms import apex
from tests.norms.common import STOCK, mixed_model, output_and_gradients, sample, scramble


@pytest.fixture
def calls(monkeypatch):
    calls = []

    def seen(name, y):
        calls.append((name, y.dtype))
        return y

    class GroupNorm(nn.GroupNorm):
        def forward(self, x):
            return seen("group", super().forward(x))

    rows = SimpleNamespace(
        fused_layer_norm=lambda x, shape, eps: seen("layer", F.layer_norm(x, shape, eps=eps)),
        fused_layer_norm_affine=lambda x, weight, bias, shape, eps: seen(
            "layer", F.layer_norm(x, shape, weight, bias, eps)
        ),
        fused_rms_norm=lambda x, shape, eps: seen("rms", F.rms_norm(x, shape, eps=eps)),
        fused_rms_norm_affine=lambda x, weight, shape, eps: seen(
            "rms", F.rms_norm(x, shape, weight, eps)
        ),
    )
    for name, module in {
        "apex.normalization.fused_layer_norm": rows,
        "apex.contrib.group_norm": SimpleNamespace(GroupNorm=GroupNorm),
        "fused_layer_norm_cuda": SimpleNamespace(),
        "group_norm_cuda": SimpleNamespace(),
    }.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(apex, "DEVICE_TYPE", "cpu")
    apex._load.cache_clear()
    yield calls
    apex._load.cache_clear()
    apex._group_norm_layer.cache_clear()


@pytest.mark.parametrize("name", STOCK)
def test_apex_takes_the_layers_that_it_has_a_kernel_for(name, calls):
    norm, x = scramble(STOCK[name]()), sample().contiguous(memory_format=torch.channels_last)
    expected = output_and_gradients(norm, x)
    served = name not in ("group-no-affine", "layer-no-bias")
    assert apply_fast_norms(norm).kernels == {"": "apex" if served else "torch"}
    calls.clear()
    torch.testing.assert_close(output_and_gradients(norm, x), expected)
    assert calls == [(name.split("-")[0], torch.float32)] * served


def test_apex_runs_in_fp32_under_autocast_until_the_norm_is_made_low_precision(calls):
    norm = nn.LayerNorm(8)
    apply_fast_norms(norm)
    with torch.autocast("cpu", torch.bfloat16):
        norm(sample().bfloat16())
        apply_low_precision_norms(norm)
        norm(sample())
    assert calls[-2:] == [("layer", torch.float32), ("layer", torch.bfloat16)]


def test_tensors_on_other_devices_do_not_reach_apex(calls):
    model = mixed_model()
    assert set(apply_fast_norms(model).kernels.values()) == {"apex"}
    calls.clear()
    assert model.to("meta")(sample().to("meta")).is_meta and not calls


def test_an_apex_without_its_extensions_is_not_used(calls, monkeypatch):
    monkeypatch.setitem(sys.modules, "fused_layer_norm_cuda", None)
    assert apply_fast_norms(nn.LayerNorm(8)).kernels == {"": "torch"}


def test_an_apex_that_fails_the_check_is_not_used(calls):
    sys.modules["apex.normalization.fused_layer_norm"].fused_rms_norm_affine = lambda x, w, *_: (
        x * w
    )
    with pytest.warns(UserWarning, match="apex is not used for RMSNorm: its output differs"):
        assert apply_fast_norms(nn.RMSNorm(8)).kernels == {"": "blocked"}
