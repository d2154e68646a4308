"""Every tensor is written, or named in what the command prints, or the command fails."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

from paraminit.tape.graph import Write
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
    snapshot,
    weights,
    write_files,
)
from tests.oracle import ENCODER, MODELS, llama
from tests.saving.common import assert_same_folder, mixtral


@pytest.mark.parametrize("build", [*MODELS, mixtral], ids=lambda build: build.__name__)
def test_a_state_dict_gives_the_folder_of_save_pretrained(build):
    (model := build()).save_pretrained("expected")
    torch.save(model.state_dict(), "state.pt")
    convert("state.pt", "out", "--model", "expected")
    assert_same_folder("out", "expected")


def test_a_folder_is_cast_and_keeps_its_config_and_tokenizer():
    (model := mixtral()).save_pretrained("in", max_shard_size="20KB")
    model.to(torch.bfloat16).save_pretrained("expected")
    for name in ("in", "expected"):
        write_files(name, {"tokenizer.model": "words"})
    convert("in", "out", "--dtype", "bf16")
    assert_same_folder("out", "expected")


def test_each_tensor_keeps_its_dtype_however_the_model_is_named():
    llama().save_pretrained("m")
    state = edit_weights("m", {"model.norm.weight": torch.randn(32).half()})
    edit_config("m", dtype="bfloat16")
    ways = [[], ["--model", "m"], ["--model", "m/"], ["--model", "m/config.json"]]
    for number, flags in enumerate(ways):
        convert("m", f"out{number}", *flags)
        assert snapshot(f"out{number}") == snapshot("out0")
    assert_holds("out0", state)
    assert config_of("out0")["dtype"] == "float32"


def test_the_config_keeps_the_layout_that_it_was_written_in():
    llama().save_pretrained("in")
    old = {k: v for k, v in config_of("in").items() if k not in ("rope_parameters", "dtype")}
    old |= {"rope_theta": 5e5, "torch_dtype": "float32"}
    Path("in/config.json").write_text(json.dumps(old), encoding="utf-8-sig")
    convert("in", "out", "--dtype", "fp16")
    assert config_of("out") == old | {"torch_dtype": "float16"}


@pytest.mark.parametrize("key", ["mtp.layers.0.fc.weight", "v_head.summary.weight"])
def test_a_part_that_the_class_does_not_use_is_carried_over(key):
    llama().save_pretrained("in")
    state = edit_weights("in", {key: torch.randn(3, 32)})
    assert f"does not use them: {key}" in convert("in", "out")
    assert_holds("out", state)


@pytest.mark.parametrize(
    ("add", "remove", "cause"),
    [
        ("model.layers.2.mlp.up_proj.weight", "", "1 unused: model.layers.2.mlp.up_proj.weight"),
        ("model.layers.0.mlp.up_proj.bias", "", "1 unused: model.layers.0.mlp.up_proj.bias"),
        ("", "model.layers.1.mlp.up_proj.weight", "1 missing: model.layers.1.mlp.up_proj.weight"),
        ("", "model.embed_tokens.weight", "2 missing: model.embed_tokens.weight"),
        ("model.ln.weight", "model.norm.weight", "model.norm.weight. 1 unused: model.ln.weight"),
        ("model.embed_tokens.weight", "", "is (32,) there and (101, 32) in the model"),
    ],
)
def test_what_is_left_over_is_an_error(add, remove, cause):
    llama().save_pretrained("in")
    edit_weights("in", {add: torch.ones(32)} if add else {}, [remove])
    assert cause in refused("in", "out")


@pytest.mark.parametrize("setting", [{"hidden_size": "32"}, {"hidden_act": "Silu"}], ids=str)
def test_a_config_that_transformers_rejects_is_an_error(setting):
    llama().save_pretrained("in")
    edit_config("in", **setting)
    assert "config.json" in refused("in", "out")


def test_rename_matches_names_and_must_find_them():
    llama().save_pretrained("in")
    state = weights("in")
    edit_weights("in", {"model.ln.weight": state["model.norm.weight"]}, ["model.norm.weight"])
    convert("in", "out", "--rename", "ln=norm")
    assert_holds("out", state)
    assert "finds no lnf" in refused("in", "out", "--rename", "lnf=norm")
    assert "one name" in refused("in", "out", "--rename", "up_proj=gate_proj")
    assert "OLD=NEW" in refused("in", "out", "--rename", "ln")


def test_only_what_the_published_checkpoint_lacks_too_stays_absent():
    config = transformers.BertConfig(vocab_size=11, **ENCODER)
    transformers.BertModel(config).save_pretrained("whole")
    transformers.BertModel(config, add_pooling_layer=False).save_pretrained("published")
    torch.save(weights("published"), "trained.pt")
    for source, *flags in (["published"], ["trained.pt", "--model", "published"]):
        assert "as in the published checkpoint: pooler.dense" in convert(source, "out", *flags)
        assert_holds("out", weights("published"))
    assert "2 missing: pooler.dense" in refused("trained.pt", "out", "--model", "whole")


@pytest.mark.parametrize("task", ["SequenceClassification", "QuestionAnswering"])
def test_a_model_with_another_head_does_not_pass_for_a_tied_language_model(task):
    (base := llama()).save_pretrained("base")
    model = getattr(transformers, f"LlamaFor{task}")(base.config)
    model.save_pretrained("expected")
    torch.save(model.state_dict(), "run.pt")
    refused("run.pt", "out", "--model", "base")
    convert("run.pt", "out", "--model", "expected")
    assert_holds("out", weights("expected"))


@pytest.mark.parametrize(("head", "flags"), [("score", []), ("value_head", ["--model", "base"])])
def test_a_head_in_place_of_the_models_own_is_left_out_only_if_asked(head, flags):
    for folder in ("base", "run"):
        llama().save_pretrained(folder)
    state = weights("run")
    edit_weights("run", {f"{head}.weight": torch.ones(1, 32)})
    assert f"it has the head {head}.weight" in refused("run", "out", *flags)
    convert("run", "out", *flags, "--rename", f"{head}=None")
    assert_holds("out", state)


def test_tied_names_with_different_values_are_both_kept():
    llama().save_pretrained("in")
    head = weights("in")["model.embed_tokens.weight"].clone()
    head[37, 5] += 1
    state = edit_weights("in", {"lm_head.weight": head})
    convert("in", "out")
    assert_holds("out", state)
    assert torch.equal(reopened("out")(TOKENS).logits, AUTO.from_pretrained("in")(TOKENS).logits)
    assert config_of("out")["tie_word_embeddings"] is False


OWN_CODE = """
import pathlib, torch, transformers

pathlib.Path("it-ran").touch()

class OwnConfig(transformers.PreTrainedConfig):
    model_type = "own"

class OwnModel(transformers.PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.layer = torch.nn.Linear(2, 2)
        self.post_init()
"""


def test_a_models_own_code_runs_only_if_it_is_trusted(monkeypatch, tmp_path):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "c"))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}
    config = {"model_type": "own", "architectures": ["OwnModel"], "auto_map": classes}
    write_files("in", {"config.json": json.dumps(config), "own.py": OWN_CODE})
    state = {"layer.weight": torch.randn(2, 2), "layer.bias": torch.randn(2)}
    torch.save({f"module.{key}": value for key, value in state.items()}, "in/pytorch_model.bin")
    assert "not checked" in convert("in", "unchecked")
    assert "--trust-remote-code" in refused("in", "out", "--model", "in")
    assert not Path("it-ran").exists()
    convert("in", "out", "--trust-remote-code")
    assert_holds("out", state)
    assert Path("out/own.py").read_text() == OWN_CODE


def resnet():
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic"}
    return transformers.ResNetModel(transformers.ResNetConfig(**sizes))


def encoder():
    return transformers.BertModel(transformers.BertConfig(vocab_size=11, **ENCODER))


@pytest.mark.parametrize(("build", "part"), [(encoder, "embeddings."), (resnet, "running_mean")])
def test_a_run_beside_its_own_config_does_not_excuse_what_it_left_out(build, part):
    build().save_pretrained("run")
    edit_weights("run", remove=[key for key in weights("run") if part in key])
    assert part in refused("run", "out")


def test_the_history_that_experts_share_is_not_searched_again_for_each():
    def visits(experts):
        sizes = {"vocab_size": 9, "num_key_value_heads": 2, "num_local_experts": experts}
        config = transformers.MixtralConfig(**ENCODER | sizes | {"num_hidden_layers": 1})
        transformers.MixtralForCausalLM(config).save_pretrained("in")
        with mock.patch.object(Write, "parents", autospec=True, side_effect=Write.parents) as spy:
            convert("in", "out")
        assert_holds("out", weights("in"))
        return spy.call_count

    assert visits(32) < 5 * visits(8)
