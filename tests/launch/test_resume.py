import functools
import io
import os
import shlex
import signal
import sys

import pytest
import torch
import torch.distributed as dist
import transformers

from tests.launch.running import (
    STEPS,
    TINY,
    ZERO,
    assert_exported_plainly,
    losses,
    output_of,
    refusal,
    started,
    train,
)


def die_while_saving_step(step):
    """The last rank gets SIGKILL with half of one of its files written."""
    import saves

    write, save = saves.Saves.write, torch.save

    def save_half(value, file, *args, **kwargs):
        if isinstance(file, io.BytesIO):  # a message to other ranks
            return save(value, file, *args, **kwargs)
        save(value, file, *args, **kwargs)
        if isinstance(file, str):
            os.truncate(file, os.path.getsize(file) // 2)
        else:
            file.flush()
        os.kill(os.getpid(), signal.SIGKILL)

    def write_and_die(self, now, *arguments):
        if now == step and dist.get_rank() == dist.get_world_size() - 1:
            torch.save = save_half
        write(self, now, *arguments)

    saves.Saves.write = write_and_die


def train_until_killed(ranks, flags, folder):
    with pytest.raises(AssertionError, match=r"died|Connection (closed|reset)"):
        train(ranks, *flags, prepare=functools.partial(die_while_saving_step, 4))
    assert sorted(path.name for path in folder.iterdir()) == ["step-2", "unfinished"]
    written = [path for path in (folder / "unfinished").glob("*/*") if path.stat().st_size]
    assert written, "the save had not begun"


def assert_goes_on_from_step_2(output, plain):
    rest = {step: loss for step, loss in plain.losses.items() if step > 2}
    assert losses(output) == pytest.approx(rest, abs=1e-4)


@pytest.mark.parametrize(
    ("before", "ranks", "after"),
    [
        ("fsdp2", 3, "fsdp2"),
        pytest.param("fsdp2-tp", 1, "ddp", marks=pytest.mark.slow),
        pytest.param("ddp", 4, "fsdp2-tp", marks=pytest.mark.slow),
        pytest.param("fsdp1", 3, "fsdp1", marks=pytest.mark.slow),
        pytest.param("fsdp1", 4, "hsdp", marks=pytest.mark.slow),
    ],
)
def test_a_run_killed_while_saving_resumes_on_other_ranks(before, ranks, after, plain, tmp_path):
    flags = [*TINY, "--steps", STEPS, "--checkpoints", tmp_path, "--save-every", 2]
    train_until_killed(2, [*flags, "--engine", before], tmp_path)
    output = train(ranks, *flags, "--engine", after, "--export", tmp_path / "export")
    assert_goes_on_from_step_2(output, plain)
    assert_exported_plainly(tmp_path / "export", plain)
    assert sorted(os.listdir(tmp_path)) == ["export", "step-2", "step-4", "step-6"]


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeed_resumes_on_other_ranks_after_the_conversion_that_it_names(
    stage, plain, tmp_path
):
    common = [*TINY, "--steps", STEPS, "--checkpoints", tmp_path, "--save-every", 2]
    flags = [*common, "--deepspeed", ZERO / f"stage{stage}.json"]
    train_until_killed(2, flags, tmp_path)
    assert f"is of ZeRO stage {stage}, but this run is of torch's" in refusal(1, *common)
    other = ZERO / f"stage{stage % 3 + 1}.json"
    assert f"is of ZeRO stage {stage}, but" in refusal(2, *common, "--deepspeed", other)

    message = refusal(3, *flags)
    assert "partitioned for 2 rank(s), not 3" in message
    python, *command = shlex.split(message.strip().splitlines()[-1])
    assert python == "python"
    with started(sys.executable, *command) as conversion:
        output_of(conversion)
    assert_goes_on_from_step_2(train(3, *flags), plain)


def test_dropout_goes_on_as_in_an_unbroken_run(tmp_path):
    sizes = {"vocab_size": 256, "n_embd": 16, "n_layer": 1, "n_head": 2}
    transformers.GPT2Config(**sizes, resid_pdrop=0.5).save_pretrained(tmp_path / "model")
    flags = ["--model", tmp_path / "model", "--lr", 1e-2, "--steps", 4, "--save-every", 2]
    unbroken = losses(train(2, *flags, "--checkpoints", tmp_path))
    (tmp_path / "step-4").rename(tmp_path / "step-4.old")
    assert losses(train(2, *flags, "--checkpoints", tmp_path)) == {3: unbroken[3], 4: unbroken[4]}
    assert "parameters, but this run is of" in refusal(1, *TINY, "--checkpoints", tmp_path)


@pytest.mark.slow
def test_the_model_of_a_save_serves_as_weights(plain, tmp_path):
    train(2, *TINY, "--steps", STEPS, "--checkpoints", tmp_path)
    weights = tmp_path / f"step-{STEPS}" / "model"
    train(1, *TINY, "--steps", 0, "--weights", weights, "--export", tmp_path / "export")
    assert_exported_plainly(tmp_path / "export", plain)


def move_to_a_folder_of_this_rank(root):
    (root / os.environ["RANK"]).mkdir()
    os.chdir(root / os.environ["RANK"])


def test_a_folder_that_the_ranks_do_not_share_is_refused(tmp_path):
    prepare = functools.partial(move_to_a_folder_of_this_rank, tmp_path)
    message = refusal(2, *TINY, "--steps", 1, "--checkpoints", "saves", prepare=prepare)
    assert "Ranks [1] cannot find" in message


def test_another_seed_other_data_or_a_truncated_save_is_named(tmp_path):
    flags = [*TINY, "--no-compare", "--steps", 1, "--checkpoints", tmp_path]
    train(1, *flags)
    assert "is of seed 0, but this run is of seed 1" in refusal(1, *flags, "--seed", 1)
    (tmp_path / "text").write_text("other words " * 100)
    assert "this run is of 37 sequences" in refusal(1, *flags, "--text", tmp_path / "text")
    os.truncate(next(tmp_path.glob("step-1/optimizer/*.distcp")), 100)
    assert ".distcp has 100 bytes, and was saved with" in refusal(1, *flags)


@pytest.mark.parametrize("flag", ["--export", "--checkpoints"])
def test_a_folder_that_cannot_be_written_is_refused_before_training(flag, tmp_path):
    (tmp_path / "file").touch()
    message = refusal(2, *TINY, flag, tmp_path / "file" / "out")
    assert message.startswith(f"{flag} {tmp_path}/file/out cannot be written")
