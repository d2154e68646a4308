"""train.py with the configs of launch/zero under which DeepSpeed cuts the model."""

import pytest

from tests.launch.running import (
    STEPS,
    TINY,
    ZERO,
    assert_exported_plainly,
    losses,
    printed_fingerprint,
    refusal,
    train,
)

AUTOTP, AUTOEP = (("--deepspeed", ZERO / name) for name in ("autotp.json", "autoep.json"))
EXPERTS = ("--model", "moe-tiny", "--lr", "1e-2")


def test_autotp_starts_and_trains_as_one_process_would(plain):
    output = train(2, *TINY, *AUTOTP, "--steps", STEPS)
    assert printed_fingerprint(output) == plain.fingerprint
    assert losses(output) == pytest.approx(plain.losses, abs=1e-4)


@pytest.mark.slow
def test_autotp_beside_data_parallelism_resumes_and_exports(plain, tmp_path):
    flags = [*TINY, "--checkpoints", tmp_path / "saves", *AUTOTP]
    first = train(4, *flags, "--steps", 3)
    assert "Equal to a plain build" in first
    second = train(2, *flags, "--steps", STEPS, "--export", tmp_path / "export")
    assert losses(first) | losses(second) == pytest.approx(plain.losses, abs=1e-4)
    assert_exported_plainly(tmp_path / "export", plain)


@pytest.mark.slow
def test_autoep_trains_and_resumes_as_one_process_would(tmp_path):
    expected = train(1, *EXPERTS, "--engine", "ddp", "--steps", STEPS)
    flags = [*EXPERTS, "--checkpoints", tmp_path, *AUTOEP]
    first = train(4, *flags, "--steps", 3)
    assert printed_fingerprint(first) == printed_fingerprint(expected)
    second = train(2, *flags, "--steps", STEPS)
    assert losses(first) | losses(second) == pytest.approx(losses(expected), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(*TINY, *AUTOTP), (*EXPERTS, *AUTOEP)], ids=["autotp", "autoep"])
def test_bf16_starts_from_a_plain_builds_weights(flags):
    output = train(2, *flags, "--bf16", "--steps", 2)
    assert "Equal to a plain build" in output and len(losses(output)) == 2


@pytest.mark.slow
def test_a_degree_that_does_not_divide_the_ranks_is_named():
    assert "autotp_size 2 does not divide the 1 rank" in refusal(1, *TINY, *AUTOTP)
