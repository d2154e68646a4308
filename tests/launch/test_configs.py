import json
import os

import peft
import pytest
import torch
import transformers

from tests.launch.running import (
    LAUNCH,
    STEPS,
    TINY,
    ZERO,
    losses,
    printed_fingerprint,
    refusal,
    train,
)
from tests.oracle import llama

CONFIGS = LAUNCH / "configs"


@pytest.fixture
def base(tmp_path):
    torch.manual_seed(0)
    llama(vocab_size=257).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def written(folder, config):
    (folder / "recipe.json").write_text(json.dumps(config))
    return folder / "recipe.json"


def test_every_example_has_a_test_here():
    examples = ["experts.yaml", "finetune.toml", "lora-fp8.yaml", "pretrain.yaml"]
    assert sorted(os.listdir(CONFIGS)) == examples


def test_the_experts_example_trains_as_one_process_would_and_resumes_in_another_layout(tmp_path):
    flags = ["--model", "moe-tiny", "--lr", "1e-2"]
    alone, saves = train(1, *flags, "--steps", 4), ["--checkpoints", tmp_path]
    first = train(2, *flags, *saves, "--config", CONFIGS / "experts.yaml", "--steps", 2)
    assert printed_fingerprint(first) == printed_fingerprint(alone)
    both = written(tmp_path, {"sharding": {"tensor_parallel": 2, "expert_parallel": 2}})
    second = train(2, *flags, *saves, "--config", both, "--steps", 4)
    assert losses(first) | losses(second) == pytest.approx(losses(alone), abs=0.01)


@pytest.mark.slow  # it compiles with Inductor
def test_the_pretraining_example_trains_as_one_process_would_in_bf16(plain):
    output = train(2, *TINY, "--config", CONFIGS / "pretrain.yaml", "--steps", 3)
    assert printed_fingerprint(output) == plain.fingerprint
    assert losses(output) == pytest.approx({s: plain.losses[s] for s in (1, 2, 3)}, abs=0.05)


def test_the_fine_tuning_example_trains_as_the_flags_do(base):
    flags = ["--weights", base, "--lr", "1e-2", "--steps", 3]
    output = train(2, "--config", CONFIGS / "finetune.toml", *flags)
    assert "with deepspeed" in output
    assert losses(output) == pytest.approx(losses(train(1, *flags)), abs=1e-4)


def test_the_lora_example_trains_resumes_and_exports_adapters_that_peft_opens(base, tmp_path):
    flags = ["--config", CONFIGS / "lora-fp8.yaml", "--weights", base, "--lora", 4, "--lr", "3e-2"]
    whole = losses(train(2, *flags, "--steps", STEPS, "--checkpoints", tmp_path, "--save-every", 3))
    assert whole[STEPS] < whole[1] - 0.05

    (tmp_path / f"step-{STEPS}").rename(tmp_path / "aside")
    export = ["--export", tmp_path / "adapters"]
    resumed = losses(train(2, *flags, "--steps", STEPS, "--checkpoints", tmp_path, *export))
    assert resumed == {step: whole[step] for step in (4, 5, 6)}
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    adapted = peft.PeftModel.from_pretrained(model, tmp_path / "adapters")
    assert {bool(p.any()) for name, p in adapted.named_parameters() if "lora_B" in name} == {True}


@pytest.mark.slow
@pytest.mark.parametrize(
    "sharding", [{"engine": "ddp"}, {"deepspeed": str(ZERO / "stage3.json")}], ids=["ddp", "zero3"]
)
def test_stored_weights_resume_and_export_under_the_other_engines(sharding, base, tmp_path):
    config = written(tmp_path, {"storage": True, "sharding": sharding})
    flags = ["--config", config, "--weights", base, "--lora", 4, "--checkpoints", tmp_path]
    train(2, *flags, "--steps", 1)
    assert list(losses(train(2, *flags, "--steps", 2, "--export", tmp_path / "adapters"))) == [2]
    assert (tmp_path / "adapters" / "adapter_model.safetensors").exists()


@pytest.mark.slow
def test_a_budget_and_an_inline_deepspeed_config_change_no_loss(plain, tmp_path):
    zero = {"zero_optimization": {"stage": 2, "reduce_bucket_size": 10**5}}
    config = {"checkpointing": {"budget": "400KB"}, "sharding": {"deepspeed": zero}}
    output = train(2, *TINY, "--config", written(tmp_path, config), "--steps", STEPS)
    assert losses(output) == pytest.approx(plain.losses, abs=1e-4)


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ({"version": 1}, ["--engine", "ddp"], "--engine cannot go with --config"),
        ({"sharding": {"engine": "none"}}, [], "needs an engine"),
        ({"shardin": {}}, [], "Did you mean 'sharding'"),
        ({"storage": True}, [], "Only frozen weights are stored"),
    ],
)
def test_a_bad_config_is_one_message(config, flags, message, tmp_path):
    assert message in refusal(1, *TINY, "--config", written(tmp_path, config), *flags)
