"""The folder is complete, of one piece, and costs the user no file."""

import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from paraminit.saving import streaming
from tests.converting.common import (
    assert_holds,
    config_of,
    convert,
    refused,
    snapshot,
    trained,
    weights,
    write_files,
)
from tests.oracle import llama

OF_MODEL = {"config.json", "generation_config.json", "model.safetensors"}


def saved(folder, files, **options):
    llama(**options).save_pretrained(folder)
    write_files(folder, dict.fromkeys(files, folder))


@pytest.mark.parametrize("source", ["m", "m/model.safetensors"])
def test_all_tokenizer_and_processor_files_come_and_no_trainer_state(source):
    wanted = {"vocab.json", "source.spm", "bpe.codes", "tokenizer.model.v3", "merges.txt"}
    wanted |= {"additional_chat_templates/tools.jinja", "preprocessor_config.json"}
    wanted |= {"qformer_tokenizer/vocab.txt", "modules.json", "1_Pooling/config.json"}
    saved(
        "m",
        [*wanted, "trainer_state.json", "zero_to_fp32.py", "zero_to_torch.py", "eval_results.json"],
    )
    torch.save({"lr": 1}, "m/training_args.bin")
    said = convert(source, "out")
    assert set(snapshot("out")) == wanted | OF_MODEL
    assert "trainer_state.json, training_args.bin" in said


def test_a_folder_without_a_config_gives_none_of_its_other_files():
    write_files(".", {"secrets.json": "{}", "train.py": "", "vocab.txt": ""})
    torch.save({"weight": torch.ones(2)}, "last.pt")
    convert("last.pt", "out")
    assert os.listdir("out") == ["model.safetensors"]


def test_a_checkpoints_tokenizer_wins_over_the_named_models():
    saved("base", ["tokenizer.json", "added_tokens.json", "preprocessor_config.json"])
    saved("run", ["tokenizer.json"])
    convert("run", "out", "--model", "base")
    assert set(os.listdir("out")) == {"tokenizer.json", "preprocessor_config.json", *OF_MODEL}
    assert Path("out/tokenizer.json").read_text() == "run"


def test_an_earlier_conversion_leaves_and_the_users_files_stay():
    saved("a", ["tokenizer.json", "additional_chat_templates/x.jinja", "own.py", "notes.txt"])
    saved("b", [], num_hidden_layers=1)
    convert("a", "out")
    write_files("out", {"README.md": "mine", "scores.json": "{}", "notes.txt": "edited"})
    assert "Removed" in convert("b", "out")
    assert set(snapshot("out")) == {"README.md", "scores.json", "notes.txt", *OF_MODEL}
    assert_holds("out", weights("b"))


def test_a_tokenizer_that_was_there_is_replaced_whole_or_is_never_lost():
    saved("out", ["tokenizer.json", "special_tokens_map.json"])
    saved("other", [], num_hidden_layers=1)
    assert "nothing would replace its special_tokens_map.json" in refused("other", "out")
    saved("same", [])
    assert "tokenizer.json did not come with the new ones" in refused("same", "out")
    convert("same", "out", "--model", "out")
    write_files("other", {"tokenizer.json": "other"})
    convert("other", "out")
    assert set(os.listdir("out")) == {"tokenizer.json", *OF_MODEL}


def test_a_failure_while_writing_leaves_the_companions_too(monkeypatch):
    saved("a", ["tokenizer.json", "merges.txt"])
    saved("b", ["tokenizer.json"])
    convert("a", "out")

    def fail(*_):
        raise OSError("The disk is full.")

    monkeypatch.setattr(streaming.Streams, "write", fail)
    assert "disk is full" in refused("b", "out")


def test_a_folder_is_converted_in_place():
    saved("m", ["tokenizer.json", "trainer_state.json"])
    before, state = snapshot("m"), weights("m")
    convert("m", "m", "--dtype", "bf16")
    assert_holds("m", {key: value.bfloat16() for key, value in state.items()})
    assert snapshot("m").keys() == before.keys()


def test_a_model_and_an_adapter_never_take_each_others_place():
    saved("base", [])
    trained(llama(), "adapter")
    assert "model.safetensors" in refused("adapter", "base")
    assert "adapter_config.json" in refused("base", "adapter", "--adapter", "adapter")

    state, adapter = weights("base"), weights("adapter", "adapter_model")
    torch.save(adapter, "base/adapter_model.bin")
    os.rename("adapter/adapter_config.json", "base/adapter_config.json")
    for flags in ([], ["--model", "base"]):
        assert "both a model and the adapter" in refused("base", "out", *flags)
    convert("base/model.safetensors", "model")
    assert set(os.listdir("model")) == OF_MODEL
    convert("base", "merged", "--adapter", "base")
    assert set(os.listdir("merged")) == OF_MODEL
    convert("base/adapter_model.bin", "base")
    assert_holds("base", state)
    assert_holds("base", adapter, "adapter_model")


def test_an_adapter_beside_its_bases_config_stays_an_adapter():
    trained(model := llama(), "in")
    model.config.save_pretrained("in")
    convert("in", "out", "--dtype", "bf16")
    assert sorted(os.listdir("out")) == ["adapter_config.json", "adapter_model.safetensors"]
    expected = {key: each.bfloat16() for key, each in weights("in", "adapter_model").items()}
    assert_holds("out", expected, "adapter_model")


def test_a_diffusers_model_gets_its_librarys_file_name():
    write_files("in", {"config.json": '{"_diffusers_version": "0.43.0"}'})
    save_file(state := {"weight": torch.ones(2)}, "in/diffusion_pytorch_model.safetensors")
    convert("in", "out")
    assert_holds("out", state, "diffusion_pytorch_model")


def test_other_weights_in_a_models_folder_are_named_and_can_be_converted_alone():
    saved("m", ["tokenizer.json"])
    torch.save(state := {"v_head.weight": torch.ones(1, 32)}, "m/value_head.bin")
    assert "Not copied from" in (said := convert("m", "model")) and "value_head.bin" in said
    convert("m/value_head.bin", "head")
    assert_holds("head", state)
    assert os.listdir("head") == ["model.safetensors"]
    assert "holds another model" in refused("m/value_head.bin", "m")


def test_a_whole_model_beside_an_adapters_config_is_no_adapter():
    trained(llama(), "run")
    torch.save(llama().state_dict(), "run/merged.pt")
    convert("run/merged.pt", "out")
    assert os.listdir("out") == ["model.safetensors"]


def test_files_that_are_only_named_like_a_tokenizers_are_not_taken_for_one():
    saved("m", ["tokenizer.json"])
    write_files("out", mine := dict.fromkeys(["label_vocab.json", "x.model", "vocab.txt"], "mine"))
    convert("m", "out")
    assert set(os.listdir("out")) == {"tokenizer.json", *mine, *OF_MODEL}
    saved("run", ["label_vocab.json"])
    convert("run", "other", "--model", "m")
    assert set(os.listdir("other")) == {"tokenizer.json", "label_vocab.json", *OF_MODEL}


def test_a_merge_never_leaves_its_adapter_beside_it():
    saved("m", [])
    trained(llama(), "m")
    assert "adapter_config.json" in refused("m", "m", "--adapter", "m")


def test_another_file_does_not_replace_the_model_of_its_own_folder():
    os.mkdir("run")
    save_file({"weight": torch.ones(2)}, "run/model.safetensors")
    torch.save({"projector": torch.ones(2)}, "run/projector.pt")
    assert "holds another model" in refused("run/projector.pt", "run")


def test_newer_image_settings_win_over_those_inside_a_processor():
    saved("base", [])
    write_files("base", {"processor_config.json": '{"patch_size": 4, "image_processor": {}}'})
    saved("run", ["preprocessor_config.json"])
    convert("run", "out", "--model", "base")
    assert config_of("out", "processor_config.json") == {"patch_size": 4}


def test_a_diffusers_folder_may_give_the_config():
    write_files("base", {"config.json": '{"_diffusers_version": "0.43.0"}'})
    torch.save(state := {"weight": torch.ones(2)}, "last.pt")
    assert "not checked" in convert("last.pt", "out", "--model", "base")
    assert_holds("out", state, "diffusion_pytorch_model")
