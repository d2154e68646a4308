"""`save` and `fingerprint` of a 4-bit model, beside `save_pretrained` of the whole one."""

import functools
import json
from unittest import mock

import bitsandbytes as bnb
import peft
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import paraminit
from paraminit.errors import RankMismatchError
from paraminit.tape import four_bit
from tests.converting.common import config_of, weights
from tests.gpu import run_on_gpus
from tests.integrations.trainers.common import rank
from tests.oracle import lazily
from tests.quantized import jobs
from tests.quantized.jobs import as_bytes
from tests.quantized.test_regions import layer_of
from tests.quantized.test_training import sharded
from tests.zero import quick_deepspeed

ENGINES = ["fsdp2", "fsdp1", "zero3"]


def assert_same_tensors(ours, theirs):
    forms = [{key: (t.shape, t.dtype) for key, t in each.items()} for each in (ours, theirs)]
    assert forms[0] == forms[1] != {}
    torch.testing.assert_close(as_bytes(ours), as_bytes(theirs))


def assert_same_folder(ours, theirs):
    assert {path.name for path in ours.iterdir()} == {path.name for path in theirs.iterdir()}
    for path in theirs.iterdir():
        if path.suffix == ".json":
            assert json.loads((ours / path.name).read_text()) == json.loads(path.read_text())
        else:
            assert_same_tensors(load_file(ours / path.name), load_file(path))


@pytest.mark.parametrize(
    ("options", "is_published"),
    [({}, False), ({}, True), ({"kind": "fp4", "double": False, "storage": torch.uint8}, False)],
)
def test_a_whole_or_lazy_model_is_saved_as_save_pretrained_does(
    options, is_published, llama, tmp_path
):
    jobs.load(llama, options).save_pretrained(tmp_path / "stock", max_shard_size="50KB")
    # `save_pretrained` cannot save a model again that was loaded in 4 bits.
    source = (tmp_path / "stock", None) if is_published else (llama, options)
    load = functools.partial(jobs.load, *source)
    for name, model in {"whole": load(), "lazy": lazily(load)}.items():
        paraminit.save(model, tmp_path / name, max_shard_size="50KB")
        assert_same_folder(tmp_path / name, tmp_path / "stock")
    assert all(map(paraminit.is_lazy, model.parameters()))
    paraminit.materialize(model)
    assert paraminit.fingerprint(model) == paraminit.fingerprint(load())


def test_dtype_casts_neither_codes_nor_scales(tmp_path):
    model = nn.Sequential(layer_of(64, 72, quant_storage=torch.bfloat16), nn.LayerNorm(64))
    assert model[0].weight.isnan().any()
    paraminit.save(model, tmp_path, dtype=torch.float16)
    model[1].half()
    assert_same_tensors(weights(tmp_path), model.state_dict())


def test_codes_that_inference_on_a_cpu_has_reordered_are_put_back(tmp_path):
    layer = layer_of(64, 128, compress_statistics=False)
    codes = layer.weight.data.clone()
    layer.weight.data, _ = bnb.functional._convert_weight_packed_for_cpu(codes, layer.quant_state)
    paraminit.save(layer, tmp_path)
    assert torch.equal(weights(tmp_path)["weight"], codes)
    assert_same_tensors(weights(tmp_path), layer.state_dict())


def test_8_bits_are_refused(llama, tmp_path):
    config = BitsAndBytesConfig(load_in_8bit=True)
    model = AutoModelForCausalLM.from_pretrained(llama, quantization_config=config)
    with pytest.raises(ValueError, match="is quantized"):
        paraminit.save(model, tmp_path)


def test_the_fingerprint_covers_every_scale():
    layer = layer_of(16, 24)
    state, digests = layer.quant_state, {paraminit.fingerprint(layer)}
    for scales in (state.absmax, state.offset, state.state2.absmax):
        scales.view(-1)[-1] += 1
        digests.add(paraminit.fingerprint(layer))
    assert len(digests) == 4


def test_the_fingerprint_covers_the_scales_of_an_embedding():
    def build(factor):
        torch.manual_seed(0)
        layer = bnb.nn.EmbeddingNF4(8, 64)
        layer.weight.data *= factor
        return layer.to("cpu")

    layer, doubled, lazy = build(1), build(2), lazily(lambda: build(1))
    paraminit.materialize(lazy)
    assert torch.equal(layer.weight.data, doubled.weight.data)
    assert paraminit.fingerprint(lazy) == paraminit.fingerprint(layer)
    assert paraminit.fingerprint(doubled) != paraminit.fingerprint(layer)


def test_saving_an_adapter_quantizes_no_lazy_weight(llama, tmp_path):
    def build():
        torch.manual_seed(0)
        return peft.get_peft_model(jobs.load(llama, {}), jobs.adapters())

    build().save_pretrained(tmp_path / "stock")
    model = lazily(build)
    with mock.patch.object(four_bit.Scales, "quantized", side_effect=AssertionError):
        paraminit.save(model, tmp_path / "ours")
    assert_same_tensors(*(weights(tmp_path / n, "adapter_model") for n in ("ours", "stock")))
    assert config_of(tmp_path / "ours", "adapter_config.json")["r"] == 4


def test_a_4_bit_head_that_peft_saves_whole_has_its_scales(llama, tmp_path):
    config = jobs.four_bits()
    config.llm_int8_skip_modules = ["q_proj"]
    model = AutoModelForCausalLM.from_pretrained(llama, quantization_config=config)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"]))
    with pytest.warns(UserWarning, match="save_embedding_layers"):
        model.save_pretrained(tmp_path / "stock")
        paraminit.save(model, tmp_path / "ours")
    ours, stock = (weights(tmp_path / name, "adapter_model") for name in ("ours", "stock"))
    assert any(key.endswith("absmax") for key in stock)
    assert_same_tensors(ours, stock)


def under(engine, model):
    """The model and an optimizer of what it trains, as a script without a trainer makes them."""
    layer = type(next(m for m in model.modules() if "DecoderLayer" in type(m).__name__))
    if engine == "fsdp2":
        sharded(getattr(model, "get_base_model", lambda: model)())
    elif engine == "fsdp1":
        policy = ModuleWrapPolicy([layer])
        model = FullyShardedDataParallel(model, auto_wrap_policy=policy, use_orig_params=True)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    if engine == "zero3":
        import deepspeed

        quick_deepspeed()
        zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 100_000}
        config = {"zero_optimization": zero, "bf16": {"enabled": True}}
        config["train_micro_batch_size_per_gpu"] = 2
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[:2]
    return model, optimizer


def save_sharded(engine, folder, root):
    plain = jobs.load(folder, {})
    plain.model.rotary_emb.bfloat16()  # as DeepSpeed does
    if rank() == 0:
        plain.save_pretrained(root / "stock")
    with paraminit.enable():
        model = jobs.load(folder, {})
        model.model.rotary_emb.bfloat16()
        model, _ = under(engine, model)
    paraminit.save(model, root / "ours")
    if engine != "fsdp1":  # which takes no load once it has flattened the model
        paraminit.load(model, root / "ours", strict=True)
        state = load_file(root / "ours" / "model.safetensors")
        state["model.layers.1.mlp.up_proj.weight"].view(torch.uint8)[-1] += 1  # on the last rank
        with pytest.raises(Exception, match=r"up_proj\.weight has other codes"):
            paraminit.load(model, state)
    assert paraminit.fingerprint(model) == paraminit.fingerprint(plain)

    layer = next(each for each in model.modules() if isinstance(each, bnb.nn.Linear4bit))
    layer.quant_state.absmax[0] += rank()
    with pytest.raises(RankMismatchError, match=r"q_proj\.weight\.absmax"):
        paraminit.save(model, root / "ours")


@pytest.mark.parametrize(
    "engine", ["fsdp2", *(pytest.param(each, marks=pytest.mark.slow) for each in ENGINES[1:])]
)
def test_a_sharded_model_is_saved_as_the_whole_one(engine, llama, tmp_path):
    run_on_gpus(3, save_sharded, engine, llama, tmp_path, backend="nccl", timeout=120)
    assert_same_folder(tmp_path / "ours", tmp_path / "stock")
