"""What paraminit reads of DeepSpeed's own parallelism is where it expects it."""

import inspect
import types

import pytest
import torch
from torch import nn

from paraminit._compat import zero_layouts

constants = pytest.importorskip("deepspeed.checkpoint.constants")


def test_the_marks_on_parameters():
    assert zero_layouts.SLICE_MARK == constants.DS_AUTOTP_UC_META
    assert zero_layouts.EXPERTS_MARK == constants.DS_AUTOEP_UC_META
    assert constants.AUTOEP_PARAM_LOCAL_EXPERTS == "local_experts"


def test_every_layer_of_autotp_is_mapped_or_known_not_to_be():
    from deepspeed.module_inject import layers

    classes = inspect.getmembers(layers, inspect.isclass)
    found = {name for name, cls in classes if issubclass(cls, layers.TensorParallel_Layer)}
    bases = {"TensorParallel_Layer", "SubParamColumnParallel"}
    assert found - bases == {
        *zero_layouts.MAPPED_LAYERS,
        "conv_LinearLayer",
        "Conv_LinearALlreduce",
    }
    layer = layers.LinearLayer(nn.Linear(3, 2))
    stored, shape = zero_layouts.slice_map(layer.weight)
    assert shape == (2, 3) and stored["ranks"][0]["shard_shape"] == [2, 3]
    convolution = layers.TensorParallelIcShardConv2d(nn.Conv2d(2, 2, 1), 0, 2)
    assert zero_layouts.unmapped_split(convolution) == "a TensorParallelIcShardConv2d"


def test_the_classes_that_are_known_by_name():
    from deepspeed.linear.quantization import QuantizedParameter
    from deepspeed.module_inject.auto_ep_layer import AutoEPMoELayer
    from deepspeed.moe.layer import MoE
    from deepspeed.pipe import PipelineModule

    assert zero_layouts.is_quantized(torch.Tensor._make_subclass(QuantizedParameter, torch.ones(1)))
    assert zero_layouts.is_autoep_layer(object.__new__(AutoEPMoELayer))
    assert zero_layouts.is_moe(object.__new__(MoE))
    assert zero_layouts.is_pipeline(object.__new__(PipelineModule))


def test_which_fused_experts_are_transposed():
    assert zero_layouts.is_stored_transposed(torch.Size((4, 6, 10)), torch.Size((4, 5, 6)))
    assert not zero_layouts.is_stored_transposed(torch.Size((4, 10, 6)), torch.Size((4, 6, 5)))


def test_autoep_s_presets_have_the_names_that_a_save_is_read_with():
    from deepspeed.module_inject.auto_ep_presets.registry import PRESET_MODELS

    for preset in PRESET_MODELS.values():
        assert (preset.router_pattern, preset.experts_pattern) == ("gate", "experts")
        experts = preset.expert_w1, preset.expert_w2, preset.expert_w3
        assert experts == ("gate_up_proj", "down_proj", None)
        shared = preset.shared_experts_pattern, preset.shared_experts_gate_pattern
        assert shared in [("", ""), ("shared_experts", ""), ("shared_expert", "shared_expert_gate")]


def test_yuan_s_row_bias_is_not_divided_among_the_ranks():
    from deepspeed.module_inject.fusedqkv_utils import shard_value_with_share_qk

    bias, meta = torch.rand(12), types.SimpleNamespace(num_kv_heads=6)
    for rank in range(3):
        _, own = shard_value_with_share_qk(torch.rand(12, 12), bias, rank, 3, False, meta)
        assert torch.equal(own, bias)
