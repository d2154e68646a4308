"""A save asks little of the file system, and leaves the rest of its folder alone."""

import contextlib
import functools
import itertools
import os
import resource
import shutil
import stat
import sys
import tempfile
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import paraminit
from paraminit.saving import streaming
from tests.engines import jobs
from tests.oracle import assert_same, llama, plainly
from tests.ranks import run_ranks
from tests.saving.bad_luck import (
    before_call,
    contents,
    is_killed_before_call,
    is_tidy,
    loaded_version,
    object_store,
    save_version,
    version_in,
)
from tests.saving.common import assert_same_folder, read

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")


@pytest.fixture
def folder(tmp_path):
    """An earlier save in shards, with other files beside it."""
    llama().save_pretrained(folder := tmp_path / "my model [1]", max_shard_size="20KB")
    (folder / "logs").mkdir()
    (folder / "logs" / "run.txt").write_text("loss")
    (folder / "tokenizer.model").write_text("words")
    return folder


def test_old_shards_go_and_other_files_stay(folder):
    save_file({"mine": torch.ones(1)}, folder / "model-00009-of-00009.safetensors")
    others = [folder, folder / "logs", folder / "tokenizer.model"]
    inodes = [path.stat().st_ino for path in others]
    paraminit.save(model := plainly(llama), folder)
    assert list(read(folder)) == [
        "config.json",
        "generation_config.json",
        "logs/run.txt",
        "model-00009-of-00009.safetensors",
        "model.safetensors",
        "tokenizer.model",
    ]
    assert [path.stat().st_ino for path in others] == inodes
    assert list(folder.parent.iterdir()) == [folder] and is_tidy(folder)
    assert_same(transformers.LlamaForCausalLM.from_pretrained(folder), model)


def test_the_shards_that_the_old_index_names_go_whatever_they_are_called(tmp_path):
    save_version(tmp_path, 1, 2)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model-0000", "part_"))
    for path in tmp_path.glob("model-*"):
        path.rename(tmp_path / path.name.replace("model-0000", "part_"))
    save_version(tmp_path, 2)
    assert sorted(os.listdir(tmp_path)) == ["config.json", "model.safetensors"]


def test_a_file_that_appears_during_the_save_is_kept(in_memory):
    for number in itertools.count():
        save_version(in_memory, 1, 2)
        with before_call(number, (in_memory / f"log-{number}").touch) as calls:
            save_version(in_memory, 2, 2)
        if len(calls) <= number:
            break
    assert len(list(in_memory.glob("log-*"))) == number > 40


def test_the_folders_other_files_cost_no_call(tmp_path):
    def looks():
        with (
            mock.patch.object(os, "scandir", side_effect=os.scandir) as scandir,
            before_call(None, None) as calls,
        ):
            save_version(tmp_path, 1, 2)
        assert mock.call(tmp_path) not in scandir.call_args_list and "listdir" not in calls
        return sorted(calls)

    save_version(tmp_path, 1, 2)
    alone = looks()
    for number in range(20):
        (tmp_path / f"run-{number}" / "events").mkdir(parents=True)
    assert looks() == alone


def test_the_working_directory_can_be_the_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    paraminit.save(llama(), ".")
    assert Path("model.safetensors").exists() and Path("tokenizer.model").exists()


def test_a_link_to_a_blob_is_replaced_and_the_blob_is_kept(tmp_path):
    save_version(tmp_path / "blobs", 1)
    (folder := tmp_path / "snapshot").mkdir()
    for blob in (tmp_path / "blobs").iterdir():
        (folder / blob.name).symlink_to(Path("..", "blobs", blob.name))
    save_version(folder, 2)
    assert (version_in(tmp_path / "blobs"), version_in(folder)) == (1, 2)


def test_an_adapters_subfolder_on_another_volume_is_refused(tmp_path, in_memory):
    if tmp_path.stat().st_dev == in_memory.stat().st_dev:
        pytest.skip("there is only one volume")
    model = peft.get_peft_model(llama(), peft.LoraConfig(), adapter_name="other")
    (tmp_path / "other").symlink_to(in_memory)
    with pytest.raises(OSError, match="on another volume"):
        paraminit.save(model, tmp_path)


def test_a_file_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="which is a file"):
        paraminit.save(llama(), tmp_path / "file")


def test_new_weights_are_as_private_as_the_old_ones(tmp_path):
    save_version(tmp_path, 1)
    (tmp_path / "model.safetensors").chmod(0o600)
    save_version(tmp_path, 2, 2)
    assert [stat.S_IMODE(p.stat().st_mode) for p in tmp_path.glob("*.safetensors")] == [0o600] * 2


@as_root
def test_a_teams_folder_keeps_its_owner_and_passes_on_its_group(folder):
    for path in (folder, folder / "logs"):
        os.chown(path, 1234, 4321)
        path.chmod(0o2770)
    paraminit.save(nn.Linear(2, 2), folder / "logs")
    for path in (folder, folder / "logs"):
        assert (path.stat().st_uid, path.stat().st_gid) == (1234, 4321)
    assert (folder / "logs" / "model.safetensors").stat().st_gid == 4321


def save_as_a_user(root):
    for name in ("mine", "protected", "protected file"):
        save_version(root / name, 1)
        os.chown(root / name, 12345, 12345)
    (root / "protected").chmod(0o555)
    (root / "protected file" / "model.safetensors").chmod(0o444)
    (root / "team").mkdir()
    os.chown(root / "team", 0, 4321)
    (root / "team").chmod(0o2777)
    root.chmod(0o711)
    os.setuid(12345)
    save_version(root / "team", 1)
    assert (root / "team" / "model.safetensors").stat().st_gid == 4321
    save_version(root / "mine", 2)
    for name in ("protected", "protected file"):
        with pytest.raises(PermissionError):
            save_version(root / name, 2)
    return [version_in(root / name) for name in ("mine", "protected", "protected file")]


@as_root
def test_a_save_needs_the_right_to_write_to_its_folder_and_no_other():
    with tempfile.TemporaryDirectory() as root:  # other users cannot enter pytest's folders
        assert run_ranks(1, save_as_a_user, Path(root), backend=None) == [[2, 1, 1]]


def test_without_renames_a_new_folder_is_saved_and_an_old_one_is_kept(tmp_path):
    with object_store():
        save_version(tmp_path, 1, 3)
        before = contents(tmp_path)
        with pytest.raises(FileExistsError, match="Save to a new folder"):
            save_version(tmp_path, 2, 3)
    assert version_in(tmp_path) == 1 and is_tidy(tmp_path) and contents(tmp_path) == before


def kill_on_an_object_store(root):
    tempfile.tempdir = str(root)
    save_version(root / "whole", 1, 2)
    whole = {path.name: path.stat().st_size for path in root.glob("whole/*.safetensors")}
    outcomes = set()
    with object_store():
        for number in itertools.count():
            folder = root / str(number)
            if not is_killed_before_call(number, functools.partial(save_version, folder, 1, 2)):
                return outcomes
            sizes = {path.name: path.stat().st_size for path in folder.glob("*.safetensors")}
            if is_whole := sizes == whole:
                with mock.patch.object(shutil, "copystat"):
                    copy = shutil.copytree(folder, root / "copy")
                assert loaded_version(copy) == version_in(copy) == 1
                shutil.rmtree(copy)
            with contextlib.suppress(FileExistsError):
                save_version(folder, 2, 3)
            assert version_in(folder) == (1 if is_whole else 2) and is_tidy(folder)
            outcomes.add(version_in(folder))


def test_without_renames_a_killed_save_is_finished_or_cleared(in_memory):
    assert run_ranks(1, kill_on_an_object_store, in_memory, backend=None) == [{1, 2}]


def write_after_a_kill_on_an_object_store(folder):
    def die_at_the_second_shard():
        def pwrite(*args):
            return os._exit(0) if len(list(folder.glob("*.safetensors"))) == 2 else stock(*args)

        stock = os.pwrite
        with object_store(), mock.patch.object(os, "pwrite", pwrite):
            paraminit.save(jobs.plain(), folder, max_shard_size="20KB")

    assert not is_killed_before_call(None, die_at_the_second_shard) and not is_tidy(folder)
    jobs.plain().bfloat16().save_pretrained(folder, max_shard_size="10KB")
    before = {path: path.read_bytes() for path in folder.glob("*.*") if path.is_file()}
    with object_store(), pytest.raises(FileExistsError):
        paraminit.save(jobs.plain(), folder)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_without_renames_a_checkpoint_that_was_written_after_a_kill_is_kept(tmp_path):
    run_ranks(1, write_after_a_kill_on_an_object_store, tmp_path, backend=None)


def watch_writes(folder):
    """The files that this rank opened for writing, with the bytes that it appended to each."""
    opened, appended, stock = [], {}, os.pwrite

    def on_event(event, arguments):
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            opened.append(Path(str(arguments[0])))

    def pwrite(descriptor, data, position):
        name = Path(os.readlink(f"/proc/self/fd/{descriptor}")).name
        assert position == appended.get(name, 0)
        done = stock(descriptor, data[:300], position)  # a write may be cut short
        appended[name] = position + done
        return done

    paraminit.materialize(model := paraminit.shard(jobs.lazy()))
    sys.addaudithook(on_event)
    with mock.patch.object(os, "pwrite", pwrite), mock.patch.object(streaming, "CHUNK_BYTES", 512):
        paraminit.save(model, folder, max_shard_size="20KB")
    return [path.name for path in opened if path.is_relative_to(folder)], appended


def test_each_file_has_one_writer_which_writes_it_in_order(tmp_path):
    ranks = run_ranks(3, watch_writes, tmp_path / "ours")
    jobs.plain().save_pretrained(tmp_path / "theirs", max_shard_size="20KB")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")
    opened = [name for names, _ in ranks for name in names]
    assert len(opened) == len(set(opened))
    for path in (tmp_path / "ours").iterdir():
        writers = [appended[path.name] for names, appended in ranks if path.name in names]
        assert writers == [path.stat().st_size]
    assert all(any(name.endswith(".safetensors") for name in names) for names, _ in ranks)


def save_from_odd_places(root):
    model, rank = paraminit.shard(jobs.lazy()), dist.get_rank()
    (root / f"node-{rank // 2}").mkdir(exist_ok=True)
    os.chdir(root / f"node-{rank // 2}")
    paraminit.save(model, "out", max_shard_size="20KB")
    if rank:
        os.chdir(gone := tempfile.mkdtemp())
        os.rmdir(gone)
    paraminit.save(model, root / "absolute", max_shard_size="20KB")
    with object_store():
        paraminit.save(model, root / "store", max_shard_size="20KB")


def test_local_disks_a_lost_working_directory_and_an_object_store_on_ranks(tmp_path):
    run_ranks(3, save_from_odd_places, tmp_path)
    jobs.plain().save_pretrained(tmp_path / "theirs", max_shard_size="20KB")
    for folder in ("node-0/out", "absolute", "store"):
        assert_same_folder(tmp_path / folder, tmp_path / "theirs")
    assert not os.listdir(tmp_path / "node-1")


def save_over_many_shards(folder):
    def build():
        return nn.ParameterList(torch.full([4], float(number)) for number in range(100))

    paraminit.save(build(), folder, max_shard_size=16)
    limit = len(os.listdir("/proc/self/fd")) + 30
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    resource.setrlimit(resource.RLIMIT_AS, (1 << 40, 1 << 40))
    with paraminit.InitContext(lazy=True):
        paraminit.load(model := build(), folder)
    paraminit.save(model, folder)
    saved = load_file(folder / "model.safetensors")
    shutil.rmtree(folder)
    paraminit.materialize(model)
    for state in (saved, model.state_dict()):
        torch.testing.assert_close(dict(state), dict(build().state_dict()), rtol=0, atol=0)


def test_a_lazy_model_outlives_more_files_than_may_be_open(tmp_path):
    run_ranks(1, save_over_many_shards, tmp_path / "out", backend=None)
