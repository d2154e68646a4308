"""A folder appears whole or not at all."""

import errno
import os
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

import paraminit
from paraminit.saving import files, staging
from tests.engines import jobs
from tests.oracle import assert_same, llama, plainly
from tests.ranks import run_ranks
from tests.saving.common import read


def contents(folder):
    return {path: path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


@pytest.fixture(params=["exchange", "no exchange", "mount point"])
def folder(request, tmp_path, monkeypatch):
    """An earlier save in shards, with other files beside it."""
    if request.param == "no exchange":
        monkeypatch.setattr(staging, "_RENAME_EXCHANGE", 1 << 20)  # which the kernel refuses
    monkeypatch.setattr(staging, "_is_mount", lambda _: request.param == "mount point")
    llama().save_pretrained(folder := tmp_path / "my model [1]", max_shard_size="20KB")
    (folder / "logs").mkdir()
    (folder / "logs" / "run.txt").write_text("loss")
    (folder / "tokenizer.model").write_text("words")
    return folder


def test_old_shards_go_and_other_files_stay(folder):
    paraminit.save(model := plainly(llama), folder)
    kept = ["config.json", "generation_config.json", "logs/run.txt", "model.safetensors"]
    assert list(read(folder)) == [*kept, "tokenizer.model"]
    assert list(folder.parent.iterdir()) == [folder]
    assert_same(transformers.LlamaForCausalLM.from_pretrained(folder), model)


def test_a_lazy_model_is_saved_over_its_own_checkpoint_and_still_has_its_values(folder):
    plain = transformers.LlamaForCausalLM.from_pretrained(folder)
    with paraminit.InitContext(lazy=True):
        model = transformers.LlamaForCausalLM.from_pretrained(folder)
    for _ in range(2):
        paraminit.save(model, folder, dtype=torch.bfloat16, max_shard_size="20KB")
    paraminit.materialize(model)
    assert_same(model, plain)
    saved = transformers.LlamaForCausalLM.from_pretrained(folder)
    assert torch.equal(saved.lm_head.weight, plain.lm_head.weight.bfloat16())


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failure_leaves_the_earlier_save(folder, error):
    before = contents(folder.parent)
    with mock.patch.object(os, "pwrite", side_effect=error), pytest.raises(type(error)):
        paraminit.save(llama(), folder)
    assert contents(folder.parent) == before


def test_the_working_directory_can_be_the_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    paraminit.save(llama(), ".")
    assert Path("model.safetensors").exists() and Path("tokenizer.model").exists()


def test_a_file_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="which is a file"):
        paraminit.save(llama(), tmp_path / "file")


def told(*args):
    with pytest.raises(Exception) as caught:
        paraminit.save(*args)
    return str(caught.value)


def fail_on_rank_1(folder):
    model, rank = paraminit.shard(jobs.lazy(seed=5)), dist.get_rank()
    paraminit.materialize(model)
    full = OSError(errno.ENOSPC, "No space left")
    with mock.patch.object(os, "pwrite", side_effect=full if rank else os.pwrite):
        messages = [told(model, folder)]
    with mock.patch.object(staging, "_PATIENCE_SECONDS", 0), mock.patch.object(os, "pwrite", None):
        messages.append(told(model, folder.parent / f"node-{rank}" / "out"))
    return [*messages, told(jobs.lazy(seed=rank), folder)]


def test_one_failing_rank_stops_all(tmp_path):
    jobs.plain().save_pretrained(folder := tmp_path / "out")
    before = contents(tmp_path)
    for disk, unshared, seeds in run_ranks(2, fail_on_rank_1, folder):
        assert "No space left" in disk
        assert "a file system that all ranks share" in unshared
        assert "ranks would give them different values" in seeds
    assert contents(tmp_path) == before


def die_while_writing(folder, victim):
    model, write, calls = paraminit.shard(jobs.lazy(seed=5)), files.write, iter(range(99))

    def write_then_die(*args):
        write(*args)
        if dist.get_rank() == victim and next(calls) == 5:
            os.kill(os.getpid(), signal.SIGKILL)

    with mock.patch.object(files, "write", write_then_die):
        paraminit.save(model, folder)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_leaves_the_earlier_save_whole(victim, tmp_path):
    jobs.plain().save_pretrained(folder := tmp_path / "out")
    before = contents(folder)
    with pytest.raises(AssertionError, match=r"died|Connection"):
        run_ranks(2, die_while_writing, folder, victim)
    assert contents(folder) == before
    paraminit.save(jobs.plain(), folder)
    assert list(tmp_path.iterdir()) == [folder]
