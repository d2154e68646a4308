"""A checkpoint that a kill left unfinished is not resumed from, nor kept for a whole one."""

import os
import shutil
import time
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import ProjectConfiguration
from transformers.trainer_utils import get_last_checkpoint, rotate_checkpoints

import paraminit
from paraminit.integrations.trainers import unfinished
from paraminit.integrations.trainers.checkpoint_folders import MARKER
from tests.gpu import run_on_gpus
from tests.integrations.trainers.common import be_script, rank
from tests.integrations.trainers.saved import names_in, trainer_for


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    paraminit.disable()


def two_checkpoints(watch, output, folder):
    trainer_for(watch, folder, output, "ddp", save_steps=1).train()


@pytest.fixture(scope="module")
def stock_run(llama, tmp_path_factory):
    output = tmp_path_factory.mktemp("run")
    run_on_gpus(2, be_script, two_checkpoints, False, output, llama)
    return output


@pytest.fixture
def run(stock_run, tmp_path):
    shutil.copytree(stock_run, tmp_path / "run")
    paraminit.enable()
    return tmp_path / "run"


@pytest.mark.parametrize(
    ("name", "keeps"),
    [
        *((name, None) for name in ("trainer_state.json", "rng_state_1.pth")),
        *((name, 0.5) for name in ("trainer_state.json", "model.safetensors", "optimizer.pt")),
        ("rng_state_1.pth", 0),
    ],
)
def test_a_stock_checkpoint_with_a_file_missing_or_cut_is_passed_over(name, keeps, run):
    assert get_last_checkpoint(run) == f"{run}/checkpoint-2"
    path = run / "checkpoint-2" / name
    path.unlink() if keeps is None else os.truncate(path, int(path.stat().st_size * keeps))
    with pytest.warns(UserWarning, match=f"checkpoint-2 is not taken .*{name}") as told:
        assert get_last_checkpoint(run) == get_last_checkpoint(str(run)) == f"{run}/checkpoint-1"
    assert len(told) == 1
    rotate_checkpoints(str(run), save_total_limit=1)
    assert os.listdir(run) == ["checkpoint-1"]


def test_the_stock_function_is_back_after_the_block(run):
    (run / "checkpoint-3").mkdir()
    paraminit.disable()
    assert get_last_checkpoint(run) == f"{run}/checkpoint-3"


def test_ranks_that_write_to_other_disks_are_not_missed(run):
    for path in run.glob("*/rng_state_1.pth"):
        path.unlink()
    assert get_last_checkpoint(run) == f"{run}/checkpoint-2"


def test_folders_in_a_scripts_own_format_are_left_alone(tmp_path):
    (tmp_path / "checkpoint-7").mkdir()
    torch.save({}, tmp_path / "checkpoint-7/optimizer.pt")
    paraminit.enable()
    assert get_last_checkpoint(tmp_path) == f"{tmp_path}/checkpoint-7"


class Killed(BaseException):
    pass


def killed_at_each_file(watch, output, folder, engine):
    """Rank 1 is slow. Rank 0 looks at the folder as a kill would leave it, before each write."""
    trainer = trainer_for(watch, folder, output, engine, save_steps=1, save_total_limit=1)
    stock_save, stock_delete, seen = torch.save, shutil.rmtree, []

    def look():
        if rank() == 0 and trainer.state.global_step == 2:
            seen.append(os.path.basename(get_last_checkpoint(output)))

    def save(value, path, *args):
        if rank() == 1 and "rng_state" in str(path):
            time.sleep(0.3)
        look()
        stock_save(value, path, *args)

    def delete(path, **options):
        assert (output / "checkpoint-2/rng_state_1.pth").exists()
        look()
        stock_delete(path, **options)

    with mock.patch.object(torch, "save", save), mock.patch.object(shutil, "rmtree", delete):
        trainer.train()
    assert rank() == 1 or (set(seen[:-1]), seen[-1]) == ({"checkpoint-1"}, "checkpoint-2")


@pytest.mark.parametrize("engine", ["ddp", pytest.param("fsdp2", marks=pytest.mark.slow)])
def test_a_checkpoint_counts_only_once_every_rank_has_written(engine, llama, tmp_path):
    run_on_gpus(2, be_script, killed_at_each_file, True, tmp_path, llama, engine)
    assert os.listdir(tmp_path) == ["checkpoint-2"]
    assert MARKER not in names_in(tmp_path / "checkpoint-2")


def failing_and_resuming(watch, output, folder):
    options = {"save_steps": 1, "save_total_limit": 1}
    trainer = trainer_for(watch, folder, output, "ddp", **options)
    stock = trainer._save_rng_state

    def save_rng_state(directory):
        if rank() == 1 and trainer.state.global_step == 2:
            raise Killed
        stock(directory)

    with mock.patch.object(trainer, "_save_rng_state", save_rng_state):
        with mock.patch.object(unfinished, "FINISH_SECONDS", 1):
            with pytest.raises((Killed, TimeoutError)):
                trainer.train()
    dist.barrier()
    trainer = trainer_for(watch, folder, output, "ddp", **options)
    trainer.train(resume_from_checkpoint=True)
    if rank() == 0:  # as scripts do under DDP
        trainer.accelerator.save_state(output / "alone")
        assert MARKER not in os.listdir(output / "alone")
        shutil.rmtree(output / "alone")


@pytest.mark.slow
def test_trainer_resumes_from_the_one_before(llama, tmp_path, stock_run):
    first, second = run_on_gpus(2, be_script, failing_and_resuming, True, tmp_path, llama)
    told = [each for each in first.warnings + second.warnings if "not taken" in each]
    assert len(told) == 1 and "checkpoint-2" in told[0] and "interrupted" in told[0]
    assert os.listdir(tmp_path) == ["checkpoint-2"]
    assert names_in(tmp_path / "checkpoint-2") == names_in(stock_run / "checkpoint-2")


def saving_twice_and_early(watch, output, folder):
    trainer = trainer_for(watch, folder, output, "fsdp2", save_steps=1)
    save_model = trainer.save_model

    def with_the_state_first(directory, **options):
        if rank() == 0:
            trainer.state.save_to_json(f"{directory}/trainer_state.json")
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                assert get_last_checkpoint(output) != directory
        save_model(directory, **options)

    with mock.patch.object(trainer, "save_model", with_the_state_first):
        trainer.train()
    with mock.patch.object(trainer, "save_model", side_effect=OSError("The disk is full")):
        with pytest.raises(OSError, match="full"):
            trainer._save_checkpoint(trainer.model, None)


@pytest.mark.slow
def test_an_early_state_or_a_failed_second_save_loses_no_checkpoint(llama, tmp_path):
    run_on_gpus(2, be_script, saving_twice_and_early, True, tmp_path, llama, timeout=120)
    paraminit.enable()
    assert get_last_checkpoint(tmp_path) == f"{tmp_path}/checkpoint-2"


class Counter:
    count, is_killed = 0, False

    def state_dict(self):
        if self.is_killed:
            raise Killed
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@pytest.fixture
def start(tmp_path):
    def start(limit, iteration=0):
        project = ProjectConfiguration(
            str(tmp_path), automatic_checkpoint_naming=True, total_limit=limit, iteration=iteration
        )
        accelerator = Accelerator(cpu=True, project_config=project)
        accelerator.prepare(torch.nn.Linear(2, 2))
        accelerator.register_for_checkpointing(counter := Counter())
        return accelerator, counter

    yield start
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("limit", [None, 1, 2])
def test_accelerate_keeps_the_folders_that_it_keeps_without_the_line(limit, start, tmp_path):
    def save_three():
        accelerator, _ = start(limit)
        results = [accelerator.save_state() for _ in range(3)]
        if limit == 1:  # the limit frees the name
            start(limit, iteration=2)[0].save_state()
        with pytest.raises(ValueError, match="already exists"):
            start(None, iteration=2)[0].save_state()
        return results, names_in(tmp_path)

    plain = save_three()
    shutil.rmtree(tmp_path / "checkpoints")
    paraminit.enable()
    assert save_three() == plain


@pytest.mark.parametrize(
    ("is_enabled", "limit", "iteration"), [(True, 1, 1), (True, 1, 0), (False, 2, 1)]
)
def test_load_state_takes_the_last_whole_one(is_enabled, limit, iteration, start, tmp_path):
    if is_enabled:
        paraminit.enable()
    accelerator, counter = start(limit)
    counter.count = 5
    accelerator.save_state()
    accelerator, counter = start(limit, iteration)
    counter.is_killed = True
    with pytest.raises(Killed):
        accelerator.save_state()

    paraminit.enable()
    accelerator, counter = start(1, iteration)
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        accelerator.load_state()
    assert counter.count == 5
    assert len([each for each in told if "not taken" in str(each.message)]) == iteration
    accelerator.save_state()
    assert os.listdir(tmp_path / "checkpoints") == [f"checkpoint_{iteration}"]


def test_a_folder_that_was_pruned_to_its_weights_is_not_deleted(start, tmp_path):
    start(None)[0].save_state()
    (tmp_path / "checkpoints/checkpoint_0/random_states_0.pkl").unlink()
    paraminit.enable()
    with pytest.warns(UserWarning, match="has been moved"):
        start(None)[0].save_state()
    assert len(list(tmp_path.glob("*/checkpoint_0/model.safetensors"))) == 2


def test_a_checkpoint_is_whole_without_an_object_that_the_script_has_dropped(start, tmp_path):
    accelerator, _ = start(None)
    accelerator.register_for_checkpointing(Counter())
    accelerator.save_state()
    accelerator, counter = start(None, iteration=1)
    counter.count = 5
    accelerator.save_state()
    paraminit.enable()
    accelerator, counter = start(None)
    accelerator.load_state()
    assert counter.count == 5


def test_a_checkpoint_of_fewer_ranks_is_whole(start, tmp_path, monkeypatch):
    accelerator, counter = start(None)
    first = Path(accelerator.save_state())
    shutil.copy(first / "random_states_0.pkl", first / "random_states_1.pkl")
    counter.count = 5
    accelerator.save_state()
    paraminit.enable()
    accelerator, counter = start(None)
    monkeypatch.setenv("WORLD_SIZE", "2")
    accelerator.load_state()
    assert counter.count == 5
