"""TRL's trainers on two GPUs, with and without `paraminit.enable()`."""

import pytest
import torch
from transformers import set_seed

import paraminit
from tests.gpu import run_on_gpus
from tests.integrations.trainers.common import (
    SLACK,
    TOKENS,
    assert_each_rank_paid_for_its_part,
    be_script,
    size_of,
    with_and_without,
)
from tests.integrations.trainers.scripts import arguments_for, causal_lm, train

pytest.importorskip("trl")

from datasets import Dataset
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

TEXTS = [" ".join(f"w{token}" for token in row) for row in TOKENS.tolist()]


def sft(watch, folder, output, engine, dtype, resume=False):
    options = {"model_init_kwargs": {"dtype": dtype}}
    arguments = arguments_for(watch, output, engine, dtype, SFTConfig, **options)
    set_seed(0)
    data = Dataset.from_dict({"text": TEXTS})
    lora = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    train(watch, SFTTrainer(folder, arguments, train_dataset=data, peft_config=lora), resume)


def dpo(watch, folder, output, engine, dtype, resume=False):
    arguments = arguments_for(watch, output, engine, dtype, DPOConfig)
    columns = {"prompt": TEXTS, "chosen": [f" {text}" for text in TEXTS[::-1]]}
    data = Dataset.from_dict(columns | {"rejected": [f" {text}" for text in TEXTS]})
    trainer = DPOTrainer(
        causal_lm(folder, dtype), causal_lm(folder, dtype), arguments, train_dataset=data
    )
    train(watch, trainer, resume, second=[trainer.ref_model])


def dpo_with_trls_reference(watch, folder, output):
    arguments = arguments_for(watch, output, "fsdp2", torch.float32, DPOConfig)
    data = Dataset.from_dict(dict.fromkeys(("prompt", "chosen", "rejected"), TEXTS))
    trainer = DPOTrainer(causal_lm(folder, torch.float32), None, arguments, train_dataset=data)
    watch.ready(trainer.ref_model)


def test_the_reference_model_that_trl_loads_is_never_whole(llama, tmp_path):
    expected = paraminit.fingerprint(causal_lm(llama, torch.float32))
    for outcome in run_on_gpus(2, be_script, dpo_with_trls_reference, True, llama, tmp_path):
        assert outcome.watch.fingerprints == [expected]
        assert outcome.watch.peak <= 1.05 * outcome.watch.shard + SLACK


def case(script, engine, dtype, marks=pytest.mark.slow):
    return pytest.param(script, engine, dtype, id=f"{script.__name__}-{engine}", marks=marks)


@pytest.mark.parametrize(
    ("script", "engine", "dtype"),
    [
        case(sft, "fsdp2-efficient", torch.bfloat16, marks=()),
        case(sft, "fsdp2", torch.float32),
        case(sft, "zero3", torch.bfloat16),
        case(sft, "ddp", torch.float32),
        case(dpo, "fsdp2", torch.float32),
        case(dpo, "zero3", torch.bfloat16),
        case(dpo, "fsdp1", torch.float32),
        case(dpo, "ddp", torch.bfloat16),
    ],
)
def test_training_saving_and_resuming_are_the_scripts_own(script, engine, dtype, llama, tmp_path):
    first = with_and_without(script, llama, tmp_path, engine, dtype)
    stored, parts = size_of(llama) * (1 + (script is dpo)), 1 if engine == "ddp" else 2
    assert_each_rank_paid_for_its_part(
        first, stored, parts=parts, peak=engine not in ("ddp", "fsdp1")
    )
    strays = (script, engine) == (sft, "ddp")  # PEFT reads a saved adapter onto the first GPU
    resumed = with_and_without(script, llama, tmp_path, engine, dtype, resume=True, strays=strays)
    assert resumed[0].watch.losses[-1] == first[0].watch.losses[-1]
