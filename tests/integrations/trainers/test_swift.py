"""ms-swift, a published tool on `Trainer`, unmodified. `make test-swift` installs it."""

import json
import os
import runpy
import sys

import pytest

from paraminit.cli.commands import main
from tests.gpu import run_on_gpus
from tests.integrations.trainers.common import TOKENS, size_of
from tests.weights.deferral.common import counting_reads

pytest.importorskip("swift.pipelines.train.sft")

TOOL = "swift.cli.sft"
OPTIONS = """
--model_type llama --template default --use_hf true --check_model false --torch_dtype float32
--tuner_type lora --fsdp fsdp2 --max_steps 3 --logging_steps 1 --learning_rate 1e-2
--gradient_accumulation_steps 1 --save_strategy no --report_to none --add_version false
--dataloader_num_workers 0 --gradient_checkpointing false
"""


def sft(enabled, arguments):
    os.environ["CI"] = "1"  # or TRL reports its use to the Hub
    with counting_reads() as sizes:
        if enabled:
            main(["run", "-m", TOOL, *arguments])
        else:
            sys.argv[1:] = arguments
            runpy.run_module(TOOL, run_name="__main__", alter_sys=True)
    return sum(sizes)


def test_it_gives_its_own_losses_and_each_rank_reads_its_half(llama, tmp_path):
    with open(data := tmp_path / "chats.jsonl", "w") as file:
        for row in TOKENS.tolist():
            text = " ".join(f"w{token}" for token in row)
            chat = [{"role": role, "content": text} for role in ("user", "assistant")]
            print(json.dumps({"messages": chat}), file=file)
    losses, read = {}, {}
    for enabled in (False, True):
        output = tmp_path / str(enabled)
        places = ["--model", llama, "--dataset", str(data), "--output_dir", str(output)]
        read[enabled] = run_on_gpus(2, sft, enabled, [*places, *OPTIONS.split()], timeout=600)
        log = map(json.loads, (output / "logging.jsonl").read_text().splitlines())
        losses[enabled] = [entry["loss"] for entry in log if "loss" in entry]
    assert len(set(losses[False])) == 3 and losses[True] == losses[False]
    assert all(0.4 < size / size_of(llama) < 0.53 for size in read[True])
