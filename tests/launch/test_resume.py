import functools
import os
import signal

import pytest
import torch.distributed as dist
import transformers

from paraminit.disk.writing import NewFile
from tests.launch.running import (
    STEPS,
    TINY,
    ZERO,
    assert_exported_plainly,
    losses,
    refusal,
    train,
)


def die_while_saving_step(step):
    """The first rank gets SIGKILL with the header of one of its files written."""
    import saves

    write, append = saves.Saves.write, NewFile.append

    def append_and_die(self, data):
        append(self, data)
        if len(data):
            os.kill(os.getpid(), signal.SIGKILL)

    def write_and_die(self, now, *arguments):
        if now == step and dist.get_rank() == 0:
            NewFile.append = append_and_die
        write(self, now, *arguments)

    saves.Saves.write = write_and_die


def train_until_killed(ranks, flags, folder):
    with pytest.raises(AssertionError, match=r"died|Connection (closed|reset)"):
        train(ranks, *flags, prepare=functools.partial(die_while_saving_step, 4))
    assert sorted(path.name for path in folder.iterdir()) == ["step-2", "unfinished"]
    assert list((folder / "unfinished").rglob("*.safetensors")), "the save had not begun"


def assert_goes_on_from_step_2(output, plain):
    rest = {step: loss for step, loss in plain.losses.items() if step > 2}
    assert losses(output) == pytest.approx(rest, abs=1e-4)


@pytest.mark.parametrize(
    ("before", "ranks", "after"),
    [
        ("deepspeed", 3, "fsdp2"),
        pytest.param("fsdp2", 3, "deepspeed", marks=pytest.mark.slow),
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


def save_as_on_nvme():
    """Earlier releases saved so under every DeepSpeed config."""
    import saves

    saves._offloads_to_nvme = lambda config: True


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_save_of_deepspeed_s_own_resumes_with_its_code_and_with_ours(stage, plain, tmp_path):
    common = [*TINY, "--checkpoints", tmp_path, "--save-every", 2]
    flags = [*common, "--deepspeed", ZERO / f"stage{stage}.json"]
    first = train(2, *flags, "--steps", 2, prepare=save_as_on_nvme)
    second = train(2, *flags, "--steps", 4, prepare=save_as_on_nvme)
    assert (tmp_path / "step-4" / "deepspeed").is_dir()
    third = train(3, *common, "--steps", STEPS)
    assert losses(first + second + third) == pytest.approx(plain.losses, abs=1e-4)
    assert "saved without offload to NVMe" in refusal(2, *flags, prepare=save_as_on_nvme)


@pytest.mark.slow
def test_adapters_resume_only_on_the_base_that_they_were_trained_on(tmp_path):
    train(1, *TINY, "--steps", 1, "--export", tmp_path / "base")
    flags = [*TINY, "--lora", 2, "--steps", 4, "--save-every", 2, "--checkpoints", tmp_path]
    based = [*flags, "--weights", tmp_path / "base"]
    unbroken = losses(train(2, *based))
    (tmp_path / "step-4").rename(tmp_path / "step-4.old")
    assert "but this run is of adapters on a new model" in refusal(1, *flags)
    resumed = losses(train(3, *based, "--engine", "deepspeed"))
    assert resumed == pytest.approx({3: unbroken[3], 4: unbroken[4]}, abs=1e-4)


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
    os.truncate(tmp_path / "step-1/model/optimizer_state/state.safetensors", 100)
    assert "state.safetensors has 100 bytes, and was saved with" in refusal(1, *flags)


@pytest.mark.parametrize("flag", ["--export", "--checkpoints"])
def test_a_folder_that_cannot_be_written_is_refused_before_training(flag, tmp_path):
    (tmp_path / "file").touch()
    message = refusal(2, *TINY, flag, tmp_path / "file" / "out")
    assert message.startswith(f"{flag} {tmp_path}/file/out cannot be written")
