"""Quantized checkpoints, against transformers' own dequantization where it has one."""

import json

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn

from paraminit import WeightsError, is_lazy, materialize
from paraminit.base import boxes
from paraminit.weights import open_weights
from tests.oracle import assert_same, cast, lazily, module
from tests.weights.common import read

Auto = transformers.AutoModelForCausalLM
FP8 = torch.float8_e4m3fn
SIZES = {
    "vocab_size": 48,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}


def random_codes(shape, dtype):
    if dtype.is_floating_point:
        return (torch.randn(shape) * 90).clamp(-448, 448).to(dtype)
    return torch.randint(0, 256, shape, dtype=torch.uint8).view(dtype)


def blocks(key, shape):
    grid = (*shape[:-2], shape[-2] // 16, shape[-1] // 32)
    return {key: random_codes(shape, FP8), f"{key}_scale_inv": torch.rand(grid) / 300}


def exponents(key, shape):
    scales = torch.randint(110, 125, (shape[0], shape[1] // 32), dtype=torch.uint8)
    return {key: random_codes(shape, FP8), f"{key}_scale_inv": scales}


def packed(key, shape):
    halved = random_codes((shape[0], shape[1] // 2), torch.int8)
    return exponents(key, shape) | {key: halved}


def mxfp4(key, shape):
    if len(shape) != 3:
        return {}
    groups = (shape[0], shape[2], shape[1] // 32)
    scales = torch.randint(100, 135, groups, dtype=torch.uint8)
    return {key: None, f"{key}_blocks": random_codes((*groups, 16), torch.uint8)} | {
        f"{key}_scales": scales
    }


def compressed(dtype, strategy, symmetric=True):
    def quantize(key, shape):
        grid = {"tensor": (1,), "channel": (shape[0], 1)}[strategy]
        parts = {
            key: random_codes(shape, dtype),
            f"{key}_scale": (torch.rand(grid) / 99).bfloat16(),
        }
        return parts | ({} if symmetric else {f"{key}_zero_point": random_codes(grid, dtype)})

    kind = "float" if dtype.is_floating_point else "int"
    weights = {"num_bits": 8, "type": kind, "strategy": strategy, "symmetric": symmetric}
    return quantize, {
        "quant_method": "compressed-tensors",
        "format": f"{kind}-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }


BLOCKS = {"quant_method": "fp8", "weight_block_size": [16, 32]}
CASES = {
    "blocks": ("llama", blocks, BLOCKS),
    "blocks in experts": ("mixtral", blocks, BLOCKS),
    "exponents": ("llama", exponents, {"quant_method": "mxfp8", "weight_block_size": [1, 32]}),
    "fp4 beside fp8": ("llama", packed, BLOCKS),
    "mxfp4": ("gpt_oss", mxfp4, {"quant_method": "mxfp4"}),
    "fp8 by tensor": ("llama", *compressed(FP8, "tensor")),
    "fp8 by channel in experts": ("mixtral", *compressed(FP8, "channel")),
    "int8 with zero points": ("llama", *compressed(torch.int8, "channel", symmetric=False)),
}


def publish(folder, kind, quantize, quantization):
    """Returns the config of the same model, unquantized."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, **SIZES, **(EXPERTS if kind != "llama" else {})
    )
    Auto.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    state = load_file(folder / "model.safetensors")
    for key, tensor in list(state.items()):
        if key.endswith(("proj", "proj.weight", "w1.weight", "w2.weight", "w3.weight")):
            state |= quantize(key, tensor.shape)
    state = {key: tensor.clone() for key, tensor in state.items() if tensor is not None}
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    saved = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(saved | {"quantization_config": quantization}))
    return config


def dequantizing(folder, dtype):
    config = transformers.AutoConfig.from_pretrained(folder)
    if config.quantization_config["quant_method"] == "compressed-tensors":
        pytest.importorskip("compressed_tensors")
    config.quantization_config["dequantize"] = True
    return Auto.from_pretrained(folder, config=config, dtype=dtype)


@pytest.mark.parametrize("case", CASES)
def test_quantized_weights_get_the_bits_that_transformers_gives_them(case, tmp_path):
    config = publish(tmp_path, *CASES[case])
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        model = lazily(lambda dtype=dtype: Auto.from_config(config, dtype=dtype))
        report = materialize(model, weights=tmp_path, strict=True)
        assert_same(model, cast(dequantizing(tmp_path, dtype), dtype))
        assert not any(entry.name in report.loaded for entry in report.slow)
    assert {s.dtype for s in open_weights(tmp_path)[0].tensors.values()} == {torch.bfloat16}


@pytest.mark.parametrize("case", ["blocks in experts", "mxfp4", "int8 with zero points"])
def test_from_pretrained_dequantizes_by_region_in_a_block(case, tmp_path):
    publish(tmp_path, *CASES[case])
    for dtype in (torch.bfloat16, torch.float16):
        model = lazily(lambda dtype=dtype: dequantizing(tmp_path, dtype))
        assert all(map(is_lazy, model.parameters()))
        assert not [entry for entry in materialize(model).slow if entry.kind == "parameter"]
        assert_same(model, dequantizing(tmp_path, dtype))


@settings(max_examples=60, derandomize=True)
@given(data=st.data(), kind=st.sampled_from(["ragged", "fused", "by expert", "comfy", "mxfp4"]))
def test_any_region_of_a_quantized_tensor_reads_alone(data, kind):
    torch.manual_seed(0)
    shape = (200, 130) if kind in ("ragged", "comfy") else (3, 64, 32)
    stored = random_codes(shape, FP8)
    if kind == "ragged":
        scales = torch.rand(2, 2)
        state = {"weight": stored, "weight_scale_inv": scales}
        expected = stored.float() * torch.kron(scales, torch.ones(128, 128))[:200, :130]
    elif kind == "comfy":
        state = {"weight": stored, "scale_weight": torch.tensor(0.3), "scale_input": torch.ones(())}
        state["scaled_fp8"], expected = torch.zeros(2, dtype=FP8), stored.float() * 0.3
    elif kind == "fused":
        state = blocks("up", shape)
        spread = torch.kron(state["up_scale_inv"], torch.ones(1, 16, 32))
        expected = state["up"].float() * spread
    elif kind == "by expert":
        state = {"up": stored, "up_scale": torch.rand(3)}
        expected = stored.float() * state["up_scale"][:, None, None]
    else:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        state = mxfp4("up", shape)
        expected = convert_moe_packed_tensors(*list(state.values())[1:], dtype=torch.float32)
    (source,) = open_weights(state)[0].tensors.values()
    ends = [sorted(data.draw(st.tuples(*[st.integers(0, size)] * 2))) for size in shape]
    region = tuple(slice(*pair) for pair in ends)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(boxes, "STEP", data.draw(st.sampled_from([50, 1 << 18])))
        assert torch.equal(read(source, region), expected[region])


def layer():
    return nn.Sequential(nn.Linear(8, 8))


def ints(*shape, dtype=torch.int32):
    return torch.ones(shape, dtype=dtype)


HALF, CODES = torch.ones(1, 8).half(), torch.ones(8, 8).to(FP8)
NIBBLES = ints(32, 1, dtype=torch.uint8)
NF4 = {"weight": NIBBLES, "weight.absmax": HALF, "weight.quant_state.bitsandbytes__nf4": ints(9)}


@pytest.mark.parametrize(
    ("tensors", "config", "words"),
    [
        ({"qweight": ints(1, 8), "scales": HALF}, {"quant_method": "awq"}, "with awq"),
        ({"qweight": ints(1, 8), "scales": HALF, "g_idx": ints(8)}, None, "with GPTQ:"),
        (NF4, {"load_in_4bit": True}, r"bitsandbytes \(4-bit\)"),
        (NF4, None, "with bitsandbytes"),
        ({"weight": ints(8, 8, dtype=torch.int8), "SCB": HALF}, None, "with bitsandbytes"),
        (
            {"weight_packed": ints(8, 1), "weight_scale": HALF},
            {"quant_method": "compressed-tensors", "format": "pack-quantized"},
            r"compressed-tensors \(pack-quantized\)",
        ),
        ({"weight": CODES, "weight_scale": HALF.T}, {"quant_method": "new"}, "with new"),
        ({"weight": CODES}, {"quant_method": "fp8"}, "scales are missing"),
        ({"weight": CODES, "weight_scale": torch.ones(3)}, None, r"\(3,\) does not fit"),
        ({"weight": CODES, "weight_scale": HALF.T, "smooth": HALF}, None, "with 0.smooth"),
        ({"weight": ints(8, 8, dtype=torch.int8)}, None, "int8 codes for 0.weight"),
        ({"trellis": ints(2, 2), "signs": HALF}, None, "in place of 0.weight"),
    ],
)
def test_any_other_quantization_is_refused_by_name(tensors, config, words, tmp_path):
    state = {f"0.{key}": t.clone() for key, t in (tensors | {"bias": torch.ones(8)}).items()}
    save_file(state, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    with pytest.raises(WeightsError, match=f"{words}.*unquantized release"):
        materialize(lazily(layer), weights=tmp_path, on_mismatch="overlap")


def test_only_a_quantized_layer_loses_its_activations_scales():
    state = {"a.weight": CODES, "a.weight_scale": HALF.T, "a.input_scale": HALF}
    state |= {"b.output_scale": HALF, "b.q_scale": HALF}
    assert list(open_weights(state)[0].tensors) == ["a.weight", "b.output_scale", "b.q_scale"]


def test_gguf_is_refused_by_name(tmp_path):
    (tmp_path / "q4.gguf").write_bytes(b"GGUF\3\0\0\0")
    for weights in (tmp_path, tmp_path / "q4.gguf"):
        with pytest.raises(WeightsError, match="GGUF format"):
            open_weights(weights)


def test_a_model_that_holds_codes_gets_them_as_they_are(tmp_path):
    @module
    def build(self):
        self.weight = nn.Parameter(torch.zeros(8, 8, dtype=FP8), requires_grad=False)
        self.weight_scale = nn.Parameter(torch.ones(()))

    state = {"weight": CODES, "weight_scale": torch.tensor(3.0)}
    materialize(model := lazily(build), weights=state, strict=True)
    assert (model.weight.float() == 1).all() and model.weight_scale == 3


def test_a_plain_cast_to_fp8_and_a_config_that_outlived_its_codes_both_load(tmp_path):
    state = {"0.weight": CODES, "0.bias": CODES[0], "0.mask.bias": NIBBLES}
    materialize(model := lazily(layer), weights=state, strict=False)
    assert (model[0].weight == 1).all()
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "gptq"}}')
    materialize(again := lazily(layer), weights=tmp_path, strict=True)
    assert_same(again, model)
