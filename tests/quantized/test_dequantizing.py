"""Checkpoints in bitsandbytes' 4 bits, read into other models and converted."""

import json
import sys
from unittest import mock

import bitsandbytes as bnb
import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

import paraminit
from paraminit.errors import WeightsError
from paraminit.weights import four_bit
from paraminit.weights.opening import open_weights
from tests.converting.common import config_of, convert, edit_weights, refused, trained, weights
from tests.gpu import run_on_gpus
from tests.oracle import lazily, plainly
from tests.quantized import jobs
from tests.quantized.jobs import as_bytes
from tests.quantized.test_regions import STORAGES, assert_same_bytes, layer_of
from tests.weights.deferral.common import counting_reads

EXACT = {"rtol": 0, "atol": 0}
DESCRIPTION = "weight.quant_state.bitsandbytes__fp4"


def values_of(layer):
    return bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)


def dequantized(folder):
    """The unquantized model, with what bitsandbytes makes of each 4-bit weight."""
    quantized = jobs.load(folder, None)
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        layer = quantized.get_submodule(name.rpartition(".")[0])
        values = quantized.get_parameter(name)
        if isinstance(values, bnb.nn.Params4bit):
            values = values_of(layer) if layer.source_cls is nn.Linear else values_of(layer).T
        parameter.data.copy_(values)
    return model


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    """Its layers are `Conv1D`, and one of them is square."""
    folder = tmp_path_factory.mktemp("gpt2")
    config = transformers.GPT2Config(n_embd=24, n_layer=1, n_head=2, vocab_size=40, n_positions=8)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


@pytest.fixture(params=["llama", "gpt2"])
def original(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def published(original, tmp_path):
    jobs.load(original, {}).save_pretrained(tmp_path / "published")
    return tmp_path / "published"


@given(
    rows=st.integers(2, 200),
    columns=st.integers(5, 300),
    options=st.fixed_dictionaries(
        {
            "dtype": st.sampled_from(STORAGES[1:]),
            "blocksize": st.sampled_from([64, 128, 4096]),
            "quant_type": st.sampled_from(["nf4", "fp4"]),
            "compress_statistics": st.booleans(),
            "quant_storage": st.sampled_from(STORAGES),
        }
    ),
    data=st.data(),
)
def test_any_region_has_the_bits_of_dequantize_4bit(rows, columns, options, data):
    rows += 0 if options["quant_storage"] == torch.uint8 else -rows % 8
    layer = layer_of(rows, columns, **options)
    (checkpoint,) = open_weights(layer.state_dict(), options["dtype"])
    starts = [data.draw(st.integers(0, size - 1)) for size in (rows, columns)]
    region = tuple(
        slice(start, data.draw(st.integers(start + 1, size)))
        for start, size in zip(starts, (rows, columns), strict=True)
    )
    expected = values_of(layer)[region].clone(memory_format=torch.contiguous_format)
    with mock.patch.object(four_bit, "STEP", 2048):
        checkpoint.tensors["weight"].read(region, out := torch.empty_like(expected))
    assert list(checkpoint.tensors) == ["weight"]
    torch.testing.assert_close(as_bytes({"": out}), as_bytes({"": expected}))


def test_a_region_reads_only_its_own_blocks(tmp_path):
    save_file(layer_of(1024, 512).state_dict(), path := tmp_path / "model.safetensors")
    (checkpoint,) = open_weights(path)
    with counting_reads() as sizes:
        checkpoint.tensors["weight"].read((slice(300, 556), slice(0, 512)), torch.empty(256, 512))
    assert 0 < sum(sizes) < 0.3 * path.stat().st_size


def test_an_unquantized_model_gets_the_values(published, tmp_path):
    expected = dequantized(published)

    def build():
        return AutoModelForCausalLM.from_config(expected.config, dtype=torch.bfloat16)

    paraminit.materialize(lazy := lazily(build), weights=published)
    paraminit.load(real := build(), published)
    assert_same_bytes(lazy, expected)
    assert_same_bytes(real, expected)

    convert(published, tmp_path / "converted")
    expected.save_pretrained(tmp_path / "expected")
    torch.testing.assert_close(*(weights(tmp_path / n) for n in ("converted", "expected")), **EXACT)
    assert "quantization_config" not in config_of(tmp_path / "converted")


def load_sharded(config, folder):
    model = lazily(lambda: AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16))
    paraminit.materialize(fully_shard(model), weights=folder)
    return paraminit.fingerprint(model)


@pytest.mark.slow
def test_each_rank_dequantizes_its_shard(published):
    expected = dequantized(published)
    digests = run_on_gpus(3, load_sharded, expected.config, published, backend="nccl")
    assert set(digests) == {paraminit.fingerprint(expected)}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_a_qlora_adapter_merges_into_either_base(original, published, tmp_path):
    adapter = tmp_path / "adapter"
    trained(jobs.load(published, None), adapter, target_modules="all-linear", task_type="CAUSAL_LM")
    bases = {original: AutoModelForCausalLM.from_pretrained(original)}
    for folder, base in (bases | {published: dequantized(published)}).items():
        convert(folder, tmp_path / "merged", "--adapter", adapter)
        merged = peft.PeftModel.from_pretrained(base, adapter).merge_and_unload()
        merged.save_pretrained(tmp_path / "peft")
        torch.testing.assert_close(*(weights(tmp_path / n) for n in ("merged", "peft")), **EXACT)
        assert "quantization_config" not in config_of(tmp_path / "merged")


@pytest.mark.filterwarnings("ignore:.*save_embedding_layers")
def test_an_adapter_on_a_4_bit_head_merges_into_either_base(llama, tmp_path):
    config, published = jobs.four_bits(), tmp_path / "published"
    config.llm_int8_skip_modules = ["q_proj"]
    model = AutoModelForCausalLM.from_pretrained(
        llama, dtype=torch.bfloat16, quantization_config=config
    )
    model.save_pretrained(published)
    trained(model, tmp_path / "adapter", target_modules=["lm_head"], task_type="CAUSAL_LM")
    saved = weights(tmp_path / "adapter", "adapter_model")
    assert any(key.endswith("absmax") for key in saved)
    bases = {llama: AutoModelForCausalLM.from_pretrained(llama), published: dequantized(published)}
    for folder, base in bases.items():
        convert(folder, tmp_path / "merged", "--adapter", tmp_path / "adapter")
        adapted = peft.get_peft_model(base, peft.PeftConfig.from_pretrained(tmp_path / "adapter"))
        peft.set_peft_model_state_dict(adapted, {k: t for k, t in saved.items() if "lora_" in k})
        expected = adapted.merge_and_unload().state_dict()
        torch.testing.assert_close(weights(tmp_path / "merged"), dict(expected), **EXACT)


def test_convert_needs_the_model_to_know_what_was_transposed(tmp_path):
    save_file(layer_of(16, 16).state_dict(), path := tmp_path / "model.safetensors")
    assert "Conv1D" in refused(path, tmp_path / "converted")


def described(**changes):
    def change(text):
        text = json.dumps(json.loads(bytes(text.tolist())) | changes)
        return torch.tensor(list(text.encode()), dtype=torch.uint8)

    return change


@pytest.mark.parametrize(
    ("key", "change", "words"),
    [
        ("weight", None, "weight has scales, but no codes"),
        ("weight", lambda codes: codes[1:], r"weight holds .* has the shape \(95, 1\)"),
        ("weight.absmax", None, "weight.absmax is missing"),
        ("weight.absmax", lambda scales: scales[1:], r"weight.absmax is .* of shape \(5,\)"),
        ("weight.quant_map", None, "weight.quant_map is missing"),
        ("weight.nested_absmax", None, "weight.nested_absmax is missing"),
        ("weight.nested_absmax", torch.Tensor.half, "weight.nested_absmax is torch.float16"),
        ("weight.nested_quant_map", None, "weight.nested_quant_map is missing"),
        (DESCRIPTION, None, r"bitsandbytes__\* is missing"),
        (DESCRIPTION, lambda text: text[:-3], "fp4 does not describe"),
        (DESCRIPTION, described(quant_type="nf4"), "fp4 does not describe"),
        (DESCRIPTION, described(nested_offset=None), "fp4 does not describe"),
        (DESCRIPTION, described(blocksize=128), r"weight.absmax is .* must be .* \(3,\)"),
    ],
)
def test_a_damaged_or_missing_companion_is_refused_by_name(key, change, words):
    state = layer_of(16, 24, quant_storage=torch.bfloat16).state_dict()
    before = state.pop(key)
    with pytest.raises(WeightsError, match=words):
        paraminit.load(nn.Linear(24, 16, False), state | ({key: change(before)} if change else {}))


def test_codes_that_have_lost_every_companion_are_refused(llama, tmp_path):
    jobs.load(llama, {}).save_pretrained(tmp_path / "published")
    lost = [key for key in weights(tmp_path / "published") if "1.mlp.up_proj.weight." in key]
    edit_weights(tmp_path / "published", remove=lost)
    said = refused(tmp_path / "published", tmp_path / "converted")
    assert "1.mlp.up_proj.weight.absmax is missing" in said


def test_without_bitsandbytes_the_error_says_to_install_it():
    state = layer_of(16, 24).state_dict()
    with mock.patch.dict(sys.modules, bitsandbytes=None):
        with pytest.raises(ImportError, match="pip install bitsandbytes"):
            paraminit.load(nn.Linear(24, 16, False), state)


@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16])
@pytest.mark.parametrize("on_mismatch", ["error", "init", "overlap"])
def test_a_load_never_changes_a_4_bit_weight(storage, on_mismatch):
    def build():
        return nn.Sequential(layer_of(64, 72, quant_storage=storage), nn.Linear(64, 8))

    model, own, other = plainly(build), plainly(build).state_dict(), build().state_dict()
    for state, words in [
        (other, "has other scales"),
        (own | {"0.weight.nested_absmax": other["0.weight.nested_absmax"]}, "has other scales"),
        ({key: other[key] for key in ("0.weight", "1.weight", "1.bias")}, "has other codes"),
        (nn.Sequential(nn.Linear(72, 64, False), nn.Linear(64, 8)).state_dict(), "float32"),
    ]:
        with pytest.raises(WeightsError, match=f"0.weight is in bitsandbytes' 4 bits.*{words}"):
            paraminit.load(model, state, on_mismatch=on_mismatch, strict=False)
        with pytest.raises(WeightsError, match=r"0\.weight is in bitsandbytes' 4 bits"):
            paraminit.materialize(lazily(build), weights=state, on_mismatch=on_mismatch)
        assert_same_bytes(model, plainly(build))

    state = own | {"1.weight": other["1.weight"]}
    paraminit.load(model, state, strict=True)
    torch.testing.assert_close(as_bytes(model.state_dict()), as_bytes(state))
