"""In one process, `save` writes what the library's own `save_pretrained` does."""

import copy
from unittest import mock

import diffusers
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import paraminit
from paraminit import tape
from tests.oracle import ENCODER, MODELS, assert_same, lazily, llama, plainly, t5
from tests.saving.common import assert_same_folder, mixtral


def unet():
    return diffusers.UNet1DModel(block_out_channels=(32, 32, 64))


def lora():
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["norm"], use_dora=True)
    model = peft.get_peft_model(llama(), config)
    model.add_adapter("second", peft.LoraConfig(target_modules=["v_proj"], task_type="CAUSAL_LM"))
    return model


def prefix():
    config = peft.PrefixTuningConfig("CAUSAL_LM", num_virtual_tokens=3, prefix_projection=True)
    config.task_type = "CAUSAL_LM"
    return peft.get_peft_model(llama(), config)


def added_adapter():
    model = llama()
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    return model


@pytest.mark.parametrize("build", [*MODELS, mixtral, unet, lora, prefix, added_adapter])
@pytest.mark.parametrize("make", [plainly, lazily])
def test_the_folder_is_that_of_save_pretrained(build, make, tmp_path):
    plainly(build).save_pretrained(tmp_path / "theirs")
    model = make(build)
    paraminit.save(model, tmp_path / "ours")
    assert paraminit.is_lazy(model) == (make is lazily)
    expected = tmp_path / "theirs"
    if build is added_adapter:  # transformers leaves a generation config beside the adapter
        (expected / "generation_config.json").unlink()
    assert_same_folder(tmp_path / "ours", expected)


@pytest.mark.parametrize("build", [llama, unet])
def test_a_cast_and_shards_are_those_of_save_pretrained(build, tmp_path):
    model = plainly(build)
    before = copy.deepcopy(model)
    paraminit.save(model, tmp_path / "ours", dtype=torch.bfloat16, max_shard_size="10KB")
    assert_same(model, before)
    assert getattr(model.config, "dtype", None) is None
    before.to(torch.bfloat16).save_pretrained(tmp_path / "theirs", max_shard_size="10KB")
    assert len(list(tmp_path.glob("ours/*.safetensors"))) > 2
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(3, 5), nn.BatchNorm1d(5)
        self.tied, self.scalar = self.first, nn.Parameter(torch.rand(()))
        self.transposed = nn.Parameter(torch.randn(4, 7).t())
        self.empty = nn.Parameter(torch.empty(0, 3))
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
        self.register_buffer("mask", torch.rand(3) > 0.5)
        self.register_buffer("cache", torch.ones(2), persistent=False)
        self.register_state_dict_post_hook(rename)

    def get_extra_state(self):
        return torch.tensor([1, 2, 3])


def rename(module, state, prefix, metadata):
    state["renamed"] = state.pop("transposed")[1:] * 2


@pytest.mark.parametrize("make", [plainly, lazily])
def test_a_plain_module_gives_its_state_dict(make, tmp_path):
    paraminit.save(torch.compile(make(Odd), backend="eager"), tmp_path)
    expected = dict(plainly(Odd).state_dict())
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), expected, rtol=0, atol=0)


@pytest.mark.parametrize("storage", [torch.float8_e4m3fn, torch.float16])
@pytest.mark.parametrize("make", [plainly, lazily])
def test_stored_weights_are_saved_as_their_state_dict_shows_them(storage, make, tmp_path):
    models = plainly(mixtral), make(mixtral)
    for model in models:
        paraminit.apply_layerwise_upcasting(model.requires_grad_(False), storage, torch.float32)
    models[0].save_pretrained(tmp_path / "theirs")
    paraminit.save(models[1], tmp_path / "ours")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")


def test_under_enable_nothing_is_filled_for_a_save(tmp_path):
    plainly(llama).save_pretrained(tmp_path / "theirs")
    with paraminit.enable():
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "theirs")
        with mock.patch.object(tape.Staging, "add", side_effect=AssertionError):
            paraminit.save(model, tmp_path / "ours")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")


class WithText(nn.Linear):
    def get_extra_state(self):
        return {"name": "text"}


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: WithText(1, 1), {}, "_extra_state is not one"),
        (lambda: nn.Linear(1, 1, device="meta"), {}, "weight is on the meta device"),
        (lambda: nn.Linear(1, 1, dtype=torch.complex128), {}, "weight is torch.complex128"),
        (lambda: nn.Linear(1, 1), {"dtype": torch.int8}, "dtype=torch.int8 is not one of"),
        (lambda: nn.Linear(1, 1), {"max_shard_size": "big"}, "'big' is not a size"),
    ],
)
def test_what_cannot_be_saved_is_refused_by_name(model, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        paraminit.save(model(), tmp_path / "out", **options)
    assert list(tmp_path.iterdir()) == []


def test_a_lazy_model_is_saved_over_its_own_checkpoint_and_still_has_its_values(tmp_path):
    (plain := llama()).save_pretrained(tmp_path, max_shard_size="20KB")
    with paraminit.InitContext(lazy=True):
        model = transformers.LlamaForCausalLM.from_pretrained(tmp_path)
    for _ in range(2):
        paraminit.save(model, tmp_path, dtype=torch.bfloat16, max_shard_size="20KB")
    paraminit.materialize(model)
    assert_same(model, plain)
    saved = transformers.LlamaForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(saved.lm_head.weight, plain.lm_head.weight.bfloat16())


def deepseek():
    sizes = {"vocab_size": 67, "num_key_value_heads": 4, "moe_intermediate_size": 16}
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    ranks = {"kv_lora_rank": 8, "q_lora_rank": 8, "first_k_dense_replace": 1}
    config = transformers.DeepseekV3Config(**ENCODER, **sizes, **experts, **ranks)
    model = transformers.DeepseekV3ForCausalLM(config)
    model.model.layers[1].mlp.gate.e_score_correction_bias.copy_(7 + torch.arange(4) / 500)
    return model


@pytest.mark.parametrize("build", [deepseek, t5])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cast_keeps_in_float32_what_from_pretrained_does(build, dtype, tmp_path):
    (model := plainly(build)).save_pretrained(tmp_path / "wide")
    type(model).from_pretrained(tmp_path / "wide", dtype=dtype).save_pretrained(tmp_path / "theirs")
    paraminit.save(lazily(build), tmp_path / "ours", dtype=dtype)
    ours, theirs = (load_file(tmp_path / name / "model.safetensors") for name in ("ours", "theirs"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    is_mixed = {tensor.dtype for tensor in ours.values()} == {dtype, torch.float32}
    assert is_mixed == (build is deepseek or dtype is torch.float16)


@pytest.mark.parametrize("make", [plainly, lazily])
def test_a_cast_that_overflows_is_refused_and_an_infinity_is_kept(make, tmp_path):
    def build(value):
        return make(lambda: nn.ParameterDict({"mask": torch.full([3], value)}))

    with pytest.raises(ValueError, match=r"mask holds -70000, which torch\.float16 would turn"):
        paraminit.save(build(-7e4), tmp_path, dtype=torch.float16)
    assert list(tmp_path.iterdir()) == []
    paraminit.save(build(-torch.inf), tmp_path, dtype=torch.float16)
    assert load_file(tmp_path / "model.safetensors")["mask"].isneginf().all()


@pytest.mark.parametrize("make", [plainly, lazily, torch.inference_mode()(plainly)])
def test_a_save_works_in_inference_mode(make, tmp_path):
    plainly(llama).bfloat16().save_pretrained(tmp_path / "theirs")
    model = make(llama)
    with torch.inference_mode():
        paraminit.save(model, tmp_path / "ours", dtype=torch.bfloat16)
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_module_gives_its_state_dict(tmp_path):
    model = nn.Sequential(nn.Linear(2, 3), torch.jit.script(nn.Sequential(nn.BatchNorm1d(3))))
    paraminit.save(model, tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(saved, dict(model.state_dict()), rtol=0, atol=0)
