"""LlamaFactory, a published tool on `Trainer`, unmodified. `make test-llamafactory` installs it."""

import json

import pytest

pytest.importorskip("llamafactory")

from tests.integrations.trainers.tools import (
    TEXTS,
    assert_paraminit_changes_only_the_cost,
    write_rows,
)

PAIRS = {"prompt": "instruction", "chosen": "output", "rejected": "worse"}
DATASETS = {
    "sft": {"file_name": "rows.jsonl"},
    "dpo": {"file_name": "rows.jsonl", "ranking": True, "columns": PAIRS},
}


@pytest.mark.parametrize(
    ("stage", "kind", "engine"),
    [
        ("sft", "full", "fsdp2"),
        ("sft", "full", "zero3"),
        ("sft", "lora", "fsdp2-efficient"),
        ("sft", "lora", "zero3"),
        ("dpo", "full", "fsdp2"),
        ("dpo", "full", "zero3"),
    ],
)
def test_it_trains_as_it_does_plainly_and_each_rank_reads_its_half(
    stage, kind, engine, llama, tmp_path, monkeypatch
):
    rows = [
        {"instruction": text, "input": "", "output": other, "worse": text}
        for text, other in zip(TEXTS, TEXTS[::-1], strict=True)
    ]
    write_rows(tmp_path / "rows.jsonl", rows)
    (tmp_path / "dataset_info.json").write_text(json.dumps(DATASETS))
    monkeypatch.setenv("FORCE_TORCHRUN", "1")  # as `llamafactory-cli` needs for DeepSpeed
    options = f"--do_train --stage {stage} --dataset {stage} --finetuning_type {kind}"
    places = ["--model_name_or_path", llama, "--dataset_dir", str(tmp_path)]
    assert_paraminit_changes_only_the_cost(
        "llamafactory.launcher",
        [*places, *options.split(), "--template", "default"],
        engine,
        model=llama,
        loads=2 if stage == "dpo" else 1,
        folder=tmp_path,
    )
