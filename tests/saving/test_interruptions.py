"""Whenever a save is killed, fails or meets another, one whole save is on the disk."""

import contextlib
import errno
import fcntl
import functools
import itertools
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import peft
import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import paraminit
from paraminit.disk import lock
from tests.oracle import assert_same, llama, plainly
from tests.ranks import run_ranks
from tests.saving.bad_luck import (
    KEYS,
    before_call,
    contents,
    failing,
    is_killed_before_call,
    is_system_call,
    is_tidy,
    loaded_version,
    object_store,
    save_version,
    version_in,
)

OVERLAPS = 40


def fail_to_save(folder):
    with mock.patch.object(os, "pwrite", failing(errno.ENOSPC)), pytest.raises(OSError):
        save_version(folder, 3)


def earlier_save(folder, files):
    folder.mkdir(parents=True)
    (folder / "notes.txt").write_text("mine")
    if files:
        save_version(folder, 1, files)
    return folder


def killed_copies(start, work):
    """Copies of the folder `start`, in which `work` was killed before each call in turn."""
    for number in itertools.count():
        folder = shutil.copytree(start, start.with_name(f"{start.name}-{number}"))
        if not is_killed_before_call(number, functools.partial(work, folder)):
            return
        yield folder


def kill_before_each_call(root, old_files, new_files):
    tempfile.tempdir = str(root)  # a killed save cannot remove its temporary folder
    save_version(root / "imports", 0)
    start, seen = earlier_save(root / "out", old_files), []
    for folder in killed_copies(start, lambda folder: save_version(folder, 2, new_files)):
        after_kill = version_in(folder)
        retried = shutil.copytree(folder, root / f"retried-{folder.name}")
        fail_to_save(retried)
        recovered = version_in(retried)
        assert after_kill in (None, recovered)
        if recovered is not None:
            assert loaded_version(folder) == version_in(folder) == recovered
        save_version(folder, 3, 2)
        assert version_in(folder) == 3
        for each in (folder, retried):
            assert is_tidy(each) and (each / "notes.txt").read_text() == "mine"
        seen.append((after_kill, recovered))
    return [outcome for outcome, _ in itertools.groupby(seen)]


@pytest.mark.parametrize(
    ("old_files", "new_files"),
    [(2, 2), *(pytest.param(*n, marks=pytest.mark.slow) for n in [(1, 1), (0, 2)])],
)
def test_a_kill_before_any_call_leaves_one_whole_save(old_files, new_files, in_memory):
    (seen,) = run_ranks(1, kill_before_each_call, in_memory, old_files, new_files, backend=None)
    before = [(1, 1), (None, 1)] if old_files else [(None, None)]
    assert seen == [*before, (None, 2), (2, 2)]


def stop_at_move(count, work):
    """As if `work` had been killed after it had moved that many files into or out of its folder."""

    def rename(source, target):
        if os.path.basename(source).endswith((".safetensors", ".json")) and next(moves) == count:
            os._exit(0)
        stock(source, target)

    stock, moves = os.rename, itertools.count()
    if not (child := os.fork()):
        with contextlib.suppress(BaseException), mock.patch.object(os, "rename", rename):
            work()
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def kill_recovery_before_each_call(root, moves):
    start = earlier_save(root / "out", 2)
    loaded_version(start)  # so that no child has to import anything
    stop_at_move(moves, lambda: save_version(start, 2, 2))
    assert version_in(start) is None
    versions = []
    for folder in killed_copies(start, loaded_version):
        assert version_in(folder) in (None, loaded_version(folder))
        versions.append(version_in(folder))
    return versions


@pytest.mark.parametrize(("moves", "version"), [(3, 1), pytest.param(5, 2, marks=pytest.mark.slow)])
def test_a_kill_during_recovery_changes_nothing(moves, version, in_memory):
    (versions,) = run_ranks(1, kill_recovery_before_each_call, in_memory, moves, backend=None)
    assert len(versions) > 10 and set(versions) == {version}


def write_over_an_interrupted_save(root):
    for moves in (3, 5):
        folder = earlier_save(root / str(moves), 2)
        stop_at_move(moves, functools.partial(save_version, folder, 2, 2))
        save_file({key: torch.full([4], 9.0) for key in KEYS}, folder / "model.safetensors")
        before = sorted(filter(None, contents(folder).values()))
        for call in (loaded_version, functools.partial(save_version, version=3)):
            with pytest.raises(FileExistsError, match=r"model\.safetensors has been written there"):
                call(folder)
        assert sorted(filter(None, contents(folder).values())) == before


def test_recovery_never_overwrites_weights_that_were_written_since(tmp_path):
    run_ranks(1, write_over_an_interrupted_save, tmp_path, backend=None)


def kill_before_each_call_of_one_file(root):
    paraminit.save(nn.Linear(1, 1), start := root / "out")
    copies = killed_copies(start, functools.partial(paraminit.save, nn.Linear(1, 2)))
    return {len(load_file(folder / "model.safetensors")["bias"]) for folder in copies}


def test_a_single_file_is_never_missing(in_memory):
    assert run_ranks(1, kill_before_each_call_of_one_file, in_memory, backend=None) == [{1, 2}]


def test_old_files_that_were_being_deleted_never_come_back(tmp_path):
    save_version(tmp_path, 1, 2)
    with mock.patch.object(shutil, "rmtree"):
        save_version(tmp_path, 2, 2)
    for path in tmp_path.glob("[!.]*"):
        path.unlink()
    fail_to_save(tmp_path)
    assert contents(tmp_path) == {}


def lora():
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    return peft.get_peft_model(llama(), config, adapter_name="named")


def load_with_libraries_after_a_kill(root):
    def interrupted(name, model, moves):
        paraminit.save(model, root / name)
        stop_at_move(moves, lambda: paraminit.save(model, root / name))
        assert not any((root / name / at).exists() for at in ("config.json", config))
        return root / name

    model, adapted, config = plainly(llama), plainly(lora), "named/adapter_config.json"
    folders = [interrupted(name, model, 3) for name in ("block", "line", "file")]
    adapter = interrupted("adapter", adapted, 2)
    with paraminit.InitContext():
        in_block = transformers.AutoModelForCausalLM.from_pretrained(folders[0])
        assert "model.norm.weight" in load_file(folders[2] / "model.safetensors")
        with_adapter = peft.PeftModel.from_pretrained(
            plainly(llama), adapter / "named", "named", is_trainable=True
        )
    with paraminit.enable():
        with_line = transformers.AutoModelForCausalLM.from_pretrained(folders[1])
    paraminit.materialize(with_line)
    for loaded, expected in ((in_block, model), (with_line, model), (with_adapter, adapted)):
        assert_same(loaded, expected)


def test_from_pretrained_recovers_too(tmp_path):
    run_ranks(1, load_with_libraries_after_a_kill, tmp_path, backend=None)


def test_an_error_in_any_call_leaves_the_earlier_save_or_is_harmless(in_memory):
    before, outcomes = contents(start := earlier_save(in_memory / "out", 2)), set()
    for number in itertools.count():
        folder = shutil.copytree(start, in_memory / str(number))
        try:
            with before_call(number, failing()) as calls:
                save_version(folder, 2, 3)
        except OSError:
            assert before.items() <= contents(folder).items() and version_in(folder) == 1, calls
        else:
            assert version_in(folder) == 2, calls
        outcomes.add(version_in(folder))
        if len(calls) <= number:
            break
    assert outcomes == {1, 2}


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failed_write_leaves_no_trace(error, tmp_path):
    earlier_save(tmp_path / "out", 2)
    before = contents(tmp_path)
    for folder in (tmp_path / "out", tmp_path / "new" / "deeper"):
        with mock.patch.object(os, "pwrite", side_effect=error), pytest.raises(type(error)):
            save_version(folder, 2)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("renames", "version"), [(3, 1), (7, 2)])
def test_a_failed_rollback_deletes_nothing(renames, version, tmp_path):
    folder, stock = earlier_save(tmp_path / "out", 2), os.rename
    calls = itertools.chain([stock] * renames, itertools.repeat(failing()))
    with mock.patch.object(os, "rename", lambda *paths: next(calls)(*paths)):
        with pytest.raises(OSError, match="Do not delete"):
            save_version(folder, 2, 2)
        with pytest.raises(OSError, match="Input/output"):
            save_version(folder, 3)
    assert version_in(folder) is None
    assert loaded_version(folder) == version


def test_a_second_save_waits_for_the_first_and_gives_up_in_the_end(tmp_path, monkeypatch):
    is_waiting = threading.Event()
    monkeypatch.setattr(lock.logger, "warning", lambda message: is_waiting.set())
    with ThreadPoolExecutor(1) as other, lock.locked(tmp_path):
        with mock.patch.object(lock, "PATIENCE_SECONDS", -1), pytest.raises(TimeoutError):
            other.submit(save_version, tmp_path, 1).result()
        with pytest.raises(RuntimeError, match="This thread is saving"):
            save_version(tmp_path, 1)
    with ThreadPoolExecutor(1) as other:
        with lock.locked(tmp_path):
            second = other.submit(save_version, tmp_path, 2)
            assert is_waiting.wait(60) and version_in(tmp_path) is None
        second.result()
    assert version_in(tmp_path) == 2 and is_tidy(tmp_path)


def take_turns(folder, order):
    """Two saves, whose system calls come in that order. Returns the versions that succeeded."""
    turns, running, changed = iter(order), {2, 3}, threading.Condition()
    current = [next(turns)]

    def job(version):
        def profile(frame, event, function):
            if is_system_call(frame, event, function):
                with changed:
                    changed.wait_for(lambda: current[0] == version or len(running) == 1)
                    current[0] = next(turns)
                    changed.notify_all()

        sys.setprofile(profile)
        try:
            save_version(folder, version, 2)
            return version
        except OSError:
            return None
        finally:
            sys.setprofile(None)
            with changed:
                running.remove(version)
                changed.notify_all()

    with ThreadPoolExecutor(2) as jobs:
        return set(jobs.map(job, (2, 3))) - {None}


def random_turns(seed):
    draw = random.Random(seed)
    while True:
        yield from [draw.choice((2, 3))] * draw.choice((1, 2, 5, draw.randrange(120)))


@pytest.mark.parametrize("can_rename", [True, False])
def test_without_locks_two_saves_at_once_never_mix(can_rename, in_memory, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOLCK))
    outcomes = set()
    for seed in range(OVERLAPS):
        folder = earlier_save(in_memory / str(seed), 2 if can_rename else 0)
        with contextlib.nullcontext() if can_rename else object_store():
            succeeded = take_turns(folder, random_turns(seed))
        found = version_in(folder)
        # A save that is taken over near its end raises, and is finished by the other.
        assert found in (succeeded or (None, 1, 2, 3)), seed
        assert found or not can_rename, seed
        outcomes.add(found)
    assert outcomes >= {2, 3}


@pytest.mark.parametrize("locks", ["none", "each machine's own"])
def test_a_load_waits_for_a_save_that_another_machine_is_finishing(locks, tmp_path, monkeypatch):
    def rename(source, target):
        stock(source, target)
        if "/old/" in str(target) and not loads:
            monkeypatch.setattr(socket, "gethostname", lambda: "another")
            loads.append(reader.submit(loaded_version, tmp_path))
            assert is_waiting.wait(60)

    save_version(tmp_path, 1, 2)
    stock, loads, is_waiting = os.rename, [], threading.Event()
    monkeypatch.setattr(fcntl, "flock", failing() if locks == "none" else mock.Mock())
    monkeypatch.setattr(time, "sleep", lambda seconds: is_waiting.set())
    with ThreadPoolExecutor(1) as reader, mock.patch.object(os, "rename", rename):
        save_version(tmp_path, 2, 2)
    assert loads[0].result() == 2


def test_a_signal_handler_that_saves_runs_after_the_save_that_it_lands_in(tmp_path):
    def on_signal(*_):
        found.append(version_in(tmp_path))
        save_version(tmp_path, 2)

    found, before = [], signal.signal(signal.SIGTERM, on_signal)
    try:
        with before_call(20, lambda: os.kill(os.getpid(), signal.SIGTERM)):
            save_version(tmp_path, 1)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert (found, version_in(tmp_path)) == ([1], 2)


SAVE_AT_EXIT = """
import atexit, sys, torch, paraminit
paraminit.save(torch.nn.Linear(1, 1), sys.argv[1])
atexit.register(paraminit.save, torch.nn.Linear(2, 3), sys.argv[1])
"""


def test_a_save_works_while_python_exits(tmp_path):
    subprocess.run([sys.executable, "-c", SAVE_AT_EXIT, tmp_path], check=True)
    assert load_file(tmp_path / "model.safetensors")["weight"].shape == (3, 2)


def test_a_save_that_lands_between_two_shards_fails_the_load(tmp_path):
    def open_shard(number):
        return safe_open(tmp_path / f"model-0000{number}-of-00002.safetensors", "pt")

    save_version(tmp_path, 1, 2)
    with paraminit.InitContext(lazy=True):
        open_shard(1), open_shard(2)
        save_version(tmp_path, 2, 2)
        open_shard(1)
        save_version(tmp_path, 3, 2)
        with pytest.raises(paraminit.WeightsError, match="saved over while it was being opened"):
            open_shard(2)
