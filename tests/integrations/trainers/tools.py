"""Run a published training tool, unmodified, on two GPUs: plainly, and under `paraminit run`."""

import json
import os
import runpy
import sys
from pathlib import Path

import datasets
import torch
from safetensors.torch import load_file

from paraminit.cli.commands import main
from tests.gpu import run_on_gpus
from tests.integrations.trainers.common import TOKENS, be_script, size_of
from tests.integrations.trainers.scripts import STEPS, launch_with_fsdp

TEXTS = [" ".join(f"w{token}" for token in row) for row in TOKENS.tolist()]
ZERO3 = {
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": 100_000,
        "stage3_param_persistence_threshold": 0,
        "stage3_gather_16bit_weights_on_model_save": True,
    },
    "bf16": {"enabled": "auto"},
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
}
TRAINING = f"""
--max_steps {STEPS} --save_steps {STEPS} --logging_steps 1 --learning_rate 1e-2 --report_to none
--per_device_train_batch_size 2 --gradient_accumulation_steps 1 --disable_tqdm true
"""


def write_rows(file, rows):
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def options_for(engine, folder):
    """The options of `TrainingArguments` that choose `engine`. Its config is put in `folder`."""
    config = folder / "engine.json"
    if engine == "zero3":
        config.write_text(json.dumps(ZERO3))
        return ["--deepspeed", str(config), "--bf16", "true"]
    settings = {"version": 2, "cpu_ram_efficient_loading": engine.endswith("efficient")}
    config.write_text(json.dumps(settings))
    return ["--fsdp", "full_shard auto_wrap", "--fsdp_config", str(config), "--bf16", "false"]


def be_tool(watch, module, arguments, engine, output, under_paraminit):
    datasets.config.HF_DATASETS_CACHE = output / "cache"
    if engine.startswith("fsdp"):
        launch_with_fsdp(engine)
        os.environ["FSDP_STATE_DICT_TYPE"] = "FULL_STATE_DICT"
    arguments = [*arguments, "--output_dir", str(output)]
    if under_paraminit:
        main(["run", "-m", module, *arguments])
    else:
        sys.argv[1:] = arguments
        runpy.run_module(module, run_name="__main__", alter_sys=True)


def results_in(output):
    state = json.loads(Path(output, f"checkpoint-{STEPS}", "trainer_state.json").read_text())
    (weights,) = output.glob("*.safetensors")
    return [entry["loss"] for entry in state["log_history"] if "loss" in entry], load_file(weights)


def assert_paraminit_changes_only_the_cost(
    module, arguments, engine, *, model, loads, folder, plainly=()
):
    """The tool reads the checkpoint `model` as often as `loads` says, and writes in `folder`.

    `plainly` are further arguments, without which it fails if paraminit is off.
    """
    arguments = [*arguments, *TRAINING.split(), *options_for(engine, folder)]

    def run(under_paraminit):
        output = folder / ("ours" if under_paraminit else "plain")
        given = arguments if under_paraminit else [*arguments, *plainly]
        call = be_tool, False, module, given, engine, output, under_paraminit
        outcomes = run_on_gpus(2, be_script, *call, timeout=600)
        return outcomes, *results_in(output)

    (_, plain_losses, plain_weights), (ours, losses, weights) = run(False), run(True)
    assert len(set(plain_losses)) == STEPS and losses == plain_losses
    assert plain_weights and all(tensor.numel() for tensor in plain_weights.values())
    torch.testing.assert_close(weights, plain_weights, rtol=0, atol=0)
    # A model that has to be made whole gets a line of another kind.
    assert {line.split()[0] for line in ours[0].lines} == {"Filled"}, ours[0].lines
    for outcome in ours:
        assert 0.4 < outcome.read / (loads * size_of(model)) < 0.53
