"""The oracle here is each library's own loader."""

import peft
import pytest
import torch
import transformers
from torch import nn

from paraminit import WeightsError, materialize
from tests.loading.common import loaded_plainly, state_of, trained
from tests.oracle import ENCODER, assert_same, bert, lazily, llama, plainly, t5, vit

quietly = pytest.mark.filterwarnings("ignore:.*were not loaded")


def mixtral():
    sizes = {"num_local_experts": 11, "num_key_value_heads": 2, "vocab_size": 101}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**ENCODER, **sizes))


def llava():
    vision = transformers.CLIPVisionConfig(image_size=16, patch_size=8, **ENCODER)
    config = transformers.LlavaConfig(vision_config=vision, text_config=llama().config)
    return transformers.LlavaForConditionalGeneration(config)


def nomic():
    """Its checkpoints fuse what the model holds apart."""
    return transformers.NomicBertModel(transformers.NomicBertConfig(vocab_size=101, **ENCODER))


@pytest.mark.parametrize("build", [mixtral, llava, nomic, vit, t5])
def test_what_save_pretrained_wrote_and_the_models_own_names_both_load(build, tmp_path):
    original = trained(build)
    original.save_pretrained(tmp_path, max_shard_size="40KB")
    for weights in (tmp_path, original.state_dict()):
        report = materialize(model := lazily(build), weights=weights, strict=True)
        assert_same(model, original)
        assert not any(entry.name in report.loaded for entry in report.slow)


def test_a_missing_expert_is_refused(tmp_path):
    trained(mixtral).save_pretrained(tmp_path)
    with pytest.raises(WeightsError, match="gate_up_proj"):
        materialize(lazily(mixtral), weights=tmp_path, rename={"experts.4.w1": None})


@quietly
def test_the_base_prefix_may_be_present_or_absent_and_names_may_be_old():
    full = trained(bert)
    old = {
        key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
        for key, value in state_of(full).items()
    }
    base = lazily(lambda: transformers.BertModel(full.config, add_pooling_layer=False))
    materialize(base, weights=old)
    assert_same(base, full.bert)
    materialize(model := lazily(bert), weights=base.state_dict())
    assert_same(model, loaded_plainly(bert, state_of(full, without="cls")))


@quietly
def test_a_backbone_is_found_inside_a_users_model_unless_there_are_two(tmp_path):
    trained(vit).save_pretrained(tmp_path)
    model = lazily(lambda: nn.ModuleDict({"backbone": vit(), "probe": nn.Linear(2, 2)}))
    assert materialize(model, weights=tmp_path).initialized == ("probe.weight", "probe.bias")
    assert_same(model.backbone, trained(vit))
    pair = lazily(lambda: nn.ModuleDict({"student": vit(), "teacher": vit()}))
    with pytest.raises(WeightsError, match="both student and teacher"):
        materialize(pair, weights=tmp_path)
    with pytest.raises(WeightsError, match=r"missing: student\."):
        materialize(pair, weights=tmp_path, rename={"": "teacher."})
    materialize(pair.teacher, weights=tmp_path)
    assert_same(pair.teacher, trained(vit))


def test_old_names_inside_a_users_own_checkpoint_are_converted():
    def build():
        return nn.ModuleDict({"backbone": mixtral(), "probe": nn.Linear(2, 2)})

    state = {
        k.replace(".mlp.", ".block_sparse_moe."): v for k, v in state_of(trained(build)).items()
    }
    materialize(model := lazily(build), weights=state, strict=True)
    assert_same(model, trained(build))


def adapted(model, **options):
    targets = {"target_modules": ["q_proj", "v_proj"], "modules_to_save": ["norm"]}
    return peft.get_peft_model(model, peft.LoraConfig(r=2, **targets, **options), "tuned")


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("dora", [False, True])
def test_a_base_then_an_adapter_equal_pefts_own_loading(inside, dora, tmp_path):
    trained(llama).save_pretrained(tmp_path / "base")
    trained(lambda: adapted(llama(), use_dora=dora), seed=5).save_pretrained(tmp_path)
    if inside:
        model = lazily(lambda: adapted(llama(), use_dora=dora))
    else:
        model = adapted(lazily(llama), use_dora=dora)
    materialize(model, weights=[tmp_path / "base", tmp_path / "tuned"], strict=True)
    base = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")
    assert_same(model, peft.PeftModel.from_pretrained(base, tmp_path / "tuned", "tuned", True))


def test_a_new_adapter_on_a_loaded_base_keeps_its_initial_values(tmp_path):
    trained(llama).save_pretrained(tmp_path)
    model = lazily(lambda: adapted(llama()))
    with pytest.warns(UserWarning, match=r"8 parameter.*lora_A"):
        materialize(model, weights=tmp_path)

    def build():
        (base := llama()).load_state_dict(state)
        return adapted(base)

    state = state_of(trained(llama))
    assert_same(model, plainly(build))


def test_a_diffusers_folder_loads(tmp_path):
    diffusers = pytest.importorskip("diffusers")

    def build():
        return diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)

    trained(build).save_pretrained(tmp_path, max_shard_size="10KB")
    materialize(model := lazily(build), weights=str(tmp_path), strict=True)
    assert_same(model, diffusers.AutoencoderKL.from_pretrained(tmp_path))


@pytest.mark.cuda
def test_weights_reach_the_gpu(tmp_path):
    trained(llama).save_pretrained(tmp_path)
    materialize(model := lazily(llama), weights=tmp_path, device="cuda")
    assert model.lm_head.weight.device == torch.device("cuda", 0)
    assert_same(model, trained(llama))
