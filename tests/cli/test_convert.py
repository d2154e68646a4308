"""`paraminit convert` gives what the scripts that it replaces give."""

import json

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file

import paraminit
from paraminit.cli.commands import main
from tests.engines import jobs
from tests.oracle import assert_same, llama, plainly
from tests.ranks import run_ranks
from tests.saving.common import assert_same_folder, mixtral
from tests.zero import quick_deepspeed, start_engine, zero_config

AUTO = transformers.AutoModelForCausalLM


def convert(*arguments):
    return main(["convert", *map(str, arguments)])


def assert_holds(folder, expected):
    saved = load_file(folder / "model.safetensors")
    torch.testing.assert_close(saved, dict(expected), rtol=0, atol=0)


def test_a_folder_is_cast_and_keeps_its_config_and_tokenizer(tmp_path):
    (model := plainly(mixtral)).save_pretrained(tmp_path / "in", max_shard_size="20KB")
    model.to(torch.bfloat16).save_pretrained(tmp_path / "expected")
    for name in ("in", "expected"):
        (tmp_path / name / "tokenizer.model").write_text("words")
    assert convert(tmp_path / "in", tmp_path / "out", "--dtype", "bf16") == 0
    assert_same_folder(tmp_path / "out", tmp_path / "expected")


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"modules_to_save": ["norm"]}])
def test_an_adapter_is_merged_as_peft_merges_it(options, tmp_path):
    (model := plainly(llama).bfloat16()).generation_config.max_length = 77
    model.save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **options)
    peft.get_peft_model(model, config).save_pretrained(tmp_path / "adapter")
    merged = peft.PeftModel.from_pretrained(
        AUTO.from_pretrained(tmp_path / "base"), tmp_path / "adapter"
    )
    merged.merge_and_unload().save_pretrained(tmp_path / "expected")
    assert convert(tmp_path / "base", tmp_path / "out", "--adapter", tmp_path / "adapter") == 0
    assert_same_folder(tmp_path / "out", tmp_path / "expected")


def train_under_zero3(folder):
    quick_deepspeed()
    engine = start_engine(jobs.plain(), zero_config(3))
    jobs.train_on_all_ranks(engine)
    engine.save_checkpoint(str(folder))
    return paraminit.fingerprint(engine)


def test_a_zero_checkpoint_gives_what_deepspeeds_script_does(tmp_path):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    trained, _ = run_ranks(2, train_under_zero3, tmp_path / "zero")
    assert convert(tmp_path / "zero", tmp_path / "keys") == 0
    assert_holds(tmp_path / "keys", get_fp32_state_dict_from_zero_checkpoint(tmp_path / "zero"))
    jobs.plain().config.save_pretrained(tmp_path / "config")
    assert convert(tmp_path / "zero", tmp_path / "model", "--model", tmp_path / "config") == 0
    assert paraminit.fingerprint(AUTO.from_pretrained(tmp_path / "model")) == trained


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_trainers_save_loses_its_optimizer(tmp_path):
    state = jobs.plain(jobs.mlp).state_dict()
    optimizer = {"state": {"0.weight": {"exp_avg": torch.ones(7, 5)}}}
    dcp.save({"model": state, "optimizer": optimizer}, checkpoint_id=tmp_path / "in")
    for name, flags in {"keys": [], "built": ["--model", "tests.engines.jobs:mlp"]}.items():
        assert convert(tmp_path / "in", tmp_path / name, *flags) == 0
        assert_holds(tmp_path / name, state)


@pytest.mark.parametrize("with_model", [False, True])
def test_a_quantized_folder_becomes_a_plain_one(with_model, tmp_path):
    (model := plainly(llama)).save_pretrained(source := tmp_path / "in")
    state, key = load_file(source / "model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    state |= {key: state[key].to(torch.float8_e4m3fn), f"{key}_scale_inv": torch.full((1, 1), 2.0)}
    save_file(state, source / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (source / "config.json").write_text(json.dumps(config))
    assert convert(source, tmp_path / "out", *["--model", source] * with_model) == 0
    model.get_parameter(key).data = state[key].float() * 2
    assert_same(AUTO.from_pretrained(tmp_path / "out"), model)


def test_weights_that_the_model_lacks_are_never_saved_as_random(tmp_path, capsys):
    llama(num_hidden_layers=1).save_pretrained(tmp_path / "in")
    llama().config.save_pretrained(tmp_path / "config")
    assert convert(tmp_path / "in", tmp_path / "out", "--model", tmp_path / "config") == 2
    assert "missing: model.layers.1" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
