"""The `sft` and `dpo` scripts that come with TRL, unmodified. `make test-trl` runs them."""

import pytest

pytest.importorskip("trl")

from tests.integrations.trainers.tools import (
    TEXTS,
    assert_paraminit_changes_only_the_cost,
    write_rows,
)

pytestmark = pytest.mark.slow

ROWS = {
    "sft": [{"text": text} for text in TEXTS],
    "dpo": [
        {"prompt": text, "chosen": f" {other}", "rejected": f" {text}"}
        for text, other in zip(TEXTS, TEXTS[::-1], strict=True)
    ],
}


@pytest.mark.parametrize(
    ("script", "engine", "options"),
    [
        ("sft", "fsdp2", ""),
        ("sft", "zero3", ""),
        ("dpo", "fsdp2", ""),
        ("dpo", "zero3", ""),
        ("sft", "fsdp2-efficient", "--use_peft --dtype bfloat16"),
        ("dpo", "zero3", "--use_peft"),
    ],
)
def test_it_trains_as_it_does_plainly_and_each_rank_reads_its_half(
    script, engine, options, llama, tmp_path
):
    write_rows(tmp_path / "data" / "train.jsonl", ROWS[script])
    arguments = ["--model_name_or_path", llama, "--dataset_name", str(tmp_path / "data")]
    has_reference = script == "dpo" and "--use_peft" not in options
    assert_paraminit_changes_only_the_cost(
        f"trl.scripts.{script}",
        [*arguments, *options.split()],
        engine,
        model=llama,
        loads=1 + has_reference,
        folder=tmp_path,
        # Under FSDP, TRL spreads its models over all GPUs, and the reference model then fails.
        plainly=["--model_init_kwargs", '{"device_map": null}'],
    )
