"""A merged folder gives the adapted model's logits."""

import os
from pathlib import Path

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForSeq2SeqLM, AutoModelForSequenceClassification

from tests.converting.common import (
    AUTO,
    TOKENS,
    assert_holds,
    config_of,
    convert,
    edit_config,
    edit_weights,
    refused,
    reopened,
    trained,
    weights,
    write_files,
)
from tests.engines import jobs
from tests.oracle import bert, llama, t5
from tests.saving.common import assert_same_folder, mixtral

MERGE = ("base", "out", "--adapter", "adapter")


def assert_same_logits(adapted, auto=AUTO, **inputs):
    outputs = (model(input_ids=TOKENS, **inputs)[0] for model in (reopened("out", auto), adapted))
    torch.testing.assert_close(*outputs, atol=1e-5, rtol=1e-4)


def base(model, auto=AUTO, **options):
    model.save_pretrained("base")
    return auto.from_pretrained("base", **options)


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (llama, {"use_dora": True, "modules_to_save": ["norm"]}),
        (mixtral, {}),
        (mixtral, {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
    ids=["dora", "experts", "nested"],
)
def test_an_adapter_is_merged_as_peft_merges_it(build, options):
    (model := build().bfloat16()).generation_config.max_length = 77
    trained(base(model), "adapter", target_modules="all-linear", **options)
    merged = peft.PeftModel.from_pretrained(AUTO.from_pretrained("base"), "adapter")
    merged.merge_and_unload().save_pretrained("expected")
    convert(*MERGE)
    assert_same_folder("out", "expected")


@pytest.mark.parametrize(
    ("options", "stays_tied"),
    [
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens", "q_proj"]}, False),
        ({"modules_to_save": ["lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"trainable_token_indices": [4, 7]}, True),
        ({"init_lora_weights": "pissa"}, True),
    ],
    ids=str,
)
def test_a_tied_head_is_untied_if_the_adapter_parts_it(options, stays_tied):
    adapted = trained(base(llama()), "adapter", **options)
    convert(*MERGE)
    assert_same_logits(adapted)
    assert config_of("out")["tie_word_embeddings"] == stays_tied
    assert ("lm_head.weight" not in weights("out")) == stays_tied


def test_untying_does_not_change_how_t5_scales_its_output():
    adapted = trained(base(t5(), AutoModelForSeq2SeqLM), "adapter", target_modules=["lm_head"])
    convert(*MERGE)
    assert_same_logits(adapted, AutoModelForSeq2SeqLM, decoder_input_ids=TOKENS)


@pytest.mark.parametrize(
    ("is_tied", "options"),
    [
        (False, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (True, {}),
        (False, {"target_modules": ["embed_tokens", "lm_head"]}),
        (True, {"trainable_token_indices": [101, 102, 103]}),
    ],
    ids=str,
)
def test_added_tokens_are_merged(is_tied, options):
    model = base(llama(tie_word_embeddings=is_tied))
    model.resize_token_embeddings(104, mean_resizing=False)
    adapted = trained(model, "adapter", **options)
    convert(*MERGE)
    assert_same_logits(adapted)
    assert config_of("out")["vocab_size"] == 104


@pytest.mark.parametrize(
    ("is_tied", "indices"),
    [(True, [5, 101, 102]), (False, {"embed_tokens": [101, 102], "lm_head": [101, 102]})],
)
def test_added_tokens_need_no_saved_embedding_if_all_their_rows_were_trained(is_tied, indices):
    model = base(llama(tie_word_embeddings=is_tied))
    model.resize_token_embeddings(103, mean_resizing=False)
    adapted = trained(model, trainable_token_indices=indices)
    adapted.save_pretrained("adapter", save_embedding_layers=False)
    convert(*MERGE)
    assert_same_logits(adapted)


def test_a_tokenizer_with_more_tokens_than_the_embedding_has_rows_is_refused():
    trained(base(llama()), "adapter")
    write_files("adapter", tokenizer := {"tokenizer.json": '{"added_tokens": [{"id": 101}]}'})
    assert "adds the token 101" in refused(*MERGE)
    write_files("base", tokenizer)  # some published models have such a token
    convert(*MERGE)


def test_rows_that_nobody_saved_are_never_made_up():
    model = base(llama(tie_word_embeddings=False))
    model.resize_token_embeddings(104, mean_resizing=False)
    trained(model, "adapter")
    edit_weights("adapter", remove=["base_model.model.lm_head.weight"], stem="adapter_model")
    assert "lm_head.weight is (101, 32) there and (104, 32)" in refused(*MERGE)


@pytest.mark.parametrize(("build", "labels"), [(llama, 1), (bert, 3)])
def test_the_adapters_config_chooses_the_class(build, labels):
    auto = AutoModelForSequenceClassification
    model = base(
        build() if build is bert else build(tie_word_embeddings=False), auto, num_labels=labels
    )
    saved = ["pooler"] if build is bert else None
    adapted = trained(model, "adapter", task_type="SEQ_CLS", modules_to_save=saved)
    assert f"Left out, as the adapter is for {type(model).__name__}" in convert(*MERGE)
    assert_same_logits(adapted, auto)
    assert config_of("out")["architectures"] == [type(model).__name__]
    assert not Path("out/generation_config.json").exists()


def test_a_head_that_was_trained_on_an_unsaved_random_pooler_is_refused():
    trained(base(bert(), AutoModelForSequenceClassification), "adapter", task_type="SEQ_CLS")
    assert "2 missing: bert.pooler.dense" in refused(*MERGE)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "config",
    [peft.AdaLoraConfig(total_step=5), peft.IA3Config(), peft.VeraConfig(r=4)],
    ids=lambda config: type(config).__name__,
)
def test_other_methods_than_lora_are_merged(config):
    adapted = peft.get_peft_model(base(llama()), config).eval()
    for parameter in adapted.parameters():
        parameter.data.add_(0.1 * parameter.requires_grad * torch.randn_like(parameter))
    adapted.save_pretrained("adapter")
    convert(*MERGE)
    assert_same_logits(adapted)


def vision_language_model():
    text = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    rope = {"rope_theta": 1e4, "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]}
    text |= {"layer_types": ["full_attention"], "rope_parameters": {"rope_type": "default"} | rope}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2}
    vision |= {"out_hidden_size": 32, "patch_size": 2, "num_position_embeddings": 16}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    return transformers.AutoModelForImageTextToText.from_config(config)


@pytest.mark.parametrize("auto", [AUTO, transformers.AutoModelForImageTextToText])
def test_an_adapter_of_the_text_part_leaves_a_whole_vision_language_model(auto):
    model = base(vision_language_model(), auto)
    before = edit_weights("base", {"mtp.fc.weight": torch.randn(3, 3)})
    adapted = trained(model, "adapter", target_modules=["q_proj"], task_type="CAUSAL_LM")
    convert(*MERGE)
    assert_same_logits(adapted, auto)
    assert config_of("out") == config_of("base")
    after = weights("out")
    assert after.keys() == before.keys()
    assert all(torch.equal(after[key], before[key]) != ("q_proj" in key) for key in before)


def test_an_adapter_tensor_without_a_place_is_an_error():
    adapted = trained(base(llama()), "adapter")
    state = weights("adapter", "adapter_model")
    moved = {key.replace("layers", "blocks"): value for key, value in state.items()}
    edit_weights("adapter", moved, state, "adapter_model")
    assert "have no place: base_model.model.model.blocks.0" in refused(*MERGE)
    convert(*MERGE, "--rename", "blocks=layers")
    assert_same_logits(adapted)
    edit_weights("adapter", dict(list(state.items())[1:]), moved, "adapter_model")
    assert f"It lacks {next(iter(state))}" in refused(*MERGE)


def test_what_cannot_be_merged_is_refused():
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(base(llama()), prompt).save_pretrained("adapter")
    assert "cannot be merged" in refused(*MERGE)
    convert("adapter", "copy")
    assert_holds("copy", weights("adapter", "adapter_model"), "adapter_model")
    edit_config("adapter", "adapter_config.json", peft_type="LORE")
    assert "peft_type" in refused(*MERGE)
    assert "needs a PEFT adapter" in refused("base", "out", "--adapter", "base")
    assert "SOURCE is the base model" in refused("adapter", "out", "--adapter", "adapter")


@pytest.mark.parametrize(
    ("key", "value"),
    [("r", 2.0), ("lora_alpha", "8"), ("lora_dropout", None), ("use_rslora", "false")],
)
def test_a_setting_of_the_wrong_type_is_named(key, value):
    trained(base(llama()), "adapter")
    edit_config("adapter", "adapter_config.json", **{key: value})
    assert f"{key} in adapter_config.json of adapter is {value!r}" in refused(*MERGE)


def test_a_tensor_that_the_published_base_lacks_stays_absent():
    sizes = {"conv_dim": [8], "conv_kernel": [4], "conv_stride": [2], "vocab_size": 9}
    sizes |= {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Wav2Vec2Config(intermediate_size=8, num_conv_pos_embeddings=4, **sizes)
    model = base(transformers.Wav2Vec2ForCTC(config), transformers.Wav2Vec2ForCTC)
    published = edit_weights("base", remove=["wav2vec2.masked_spec_embed"])
    adapted = trained(model, "adapter", target_modules=["q_proj"])
    convert(*MERGE)
    assert weights("out").keys() == published.keys()
    merged, sound = type(model).from_pretrained("out"), torch.randn(1, 40)
    torch.testing.assert_close(merged(sound).logits, adapted(sound).logits)


def test_the_adapters_tokenizer_and_chat_template_win():
    trained(base(llama()), "adapter")
    of_base = ["tokenizer.json", "special_tokens_map.json", "additional_chat_templates/a.jinja"]
    write_files("base", dict.fromkeys([*of_base, "preprocessor_config.json"], "base"))
    of_adapter = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
    write_files("adapter", dict.fromkeys([*of_adapter, "trainer_state.json"], "adapter"))
    convert(*MERGE)
    of_model = ["config.json", "generation_config.json", "model.safetensors"]
    assert set(os.listdir("out")) == {*of_adapter, *of_model, "preprocessor_config.json"}
    assert {Path("out", name).read_text() for name in of_adapter} == {"adapter"}


def test_an_adapter_is_merged_into_a_plain_module():
    torch.save((model := jobs.mlp()).state_dict(), "base")
    expected = trained(model, "adapter", target_modules=["0"]).merge_and_unload().state_dict()
    convert(*MERGE, "--model", "tests.engines.jobs:mlp")
    assert_holds("out", expected)


def save_run(adapted):
    """The whole state dict, as an engine saves it."""
    adapted.peft_config["default"].save_pretrained("adapter")
    torch.save(adapted.state_dict(), "adapter/pytorch_model.bin")


def test_a_run_brings_what_it_trained_or_resized_of_the_base_model():
    model = base(bert(), transformers.AutoModelForMaskedLM)
    model.resize_token_embeddings(104, mean_resizing=False)
    adapted = trained(model, target_modules=["query"])
    model.bert.embeddings.LayerNorm.weight.data += 1
    adapted.peft_config["default"].base_model_name_or_path = "./gone"
    save_run(adapted)
    said = convert(*MERGE)
    assert "embeddings.LayerNorm.weight" in said and "intermediate" not in said
    assert_same_logits(adapted, transformers.AutoModelForMaskedLM)
    convert("adapter", "as-adapter")
    convert("base", "out", "--adapter", "as-adapter")
    assert reopened("out", transformers.AutoModelForMaskedLM).config.vocab_size == 104


def test_a_runs_tensors_show_its_class_if_its_config_names_no_task():
    auto = AutoModelForSequenceClassification
    save_run(adapted := trained(base(llama(), auto, num_labels=3)))
    convert(*MERGE)
    assert_same_logits(adapted, auto)


@pytest.mark.parametrize(
    ("options", "name"),
    [({"attention_bias": True}, "k_proj.bias"), ({"num_hidden_layers": 3}, "layers.2")],
)
def test_a_runs_tensor_without_a_place_is_an_error(options, name):
    save_run(trained(base(llama(), **options), layers_to_transform=[0]))
    assert name in refused(*MERGE).partition("have no place")[2]


@pytest.mark.parametrize("targets", [["q_proj"], ["lm_head"]])
def test_a_head_that_a_run_untied_is_merged_untied_and_gives_no_adapter(targets):
    model = base(llama())
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach() * 2)
    save_run(adapted := trained(model, target_modules=targets))
    convert(*MERGE)
    assert_same_logits(adapted)
    assert "which base ties" in refused("adapter", "as-adapter")


def test_a_run_of_a_method_that_only_peft_can_pick_out_is_refused():
    save_run(peft.get_peft_model(base(llama()), peft.VeraConfig(r=2)))
    assert "only PEFT can pick out" in refused("adapter", "out")


def test_a_run_on_experts_alone_gives_only_its_adapter():
    options = {"target_modules": [], "target_parameters": ["mlp.experts.down_proj"]}
    save_run(trained(base(mixtral()), "expected", **options))
    convert("adapter", "out")
    assert_holds("out", weights("expected", "adapter_model"), "adapter_model")


def test_a_tie_parts_also_in_a_class_that_always_ties():
    model = base(t5(), AutoModelForSeq2SeqLM)
    adapted = trained(model, "adapter", target_modules=["q", "shared"], task_type="SEQ_2_SEQ_LM")
    convert(*MERGE)
    assert_same_logits(adapted, AutoModelForSeq2SeqLM, decoder_input_ids=TOKENS)


def test_a_reward_model_keeps_its_padding_token():
    options = {"num_labels": 1, "pad_token_id": int(TOKENS[0, -1])}
    model = base(llama(pad_token_id=None), AutoModelForSequenceClassification, **options)
    adapted = trained(model, "adapter", task_type="SEQ_CLS")
    model.config.save_pretrained("adapter")
    convert(*MERGE)
    assert_same_logits(adapted, AutoModelForSequenceClassification)
