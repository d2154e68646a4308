"""Whenever one rank of a job is killed in a save, the other raises, and one whole save is left."""

import itertools
import os
import shutil
import signal
import tempfile
import traceback
from datetime import timedelta

import pytest
import torch.distributed as dist

from tests.ranks import run_ranks
from tests.saving.bad_luck import before_call, is_tidy, loaded_version, save_version, version_in

RAISED = 3


def start_rank(rank, folder, killed_at):
    if child := os.fork():
        return child
    code = 1
    try:
        store = f"file://{folder}.store"
        dist.init_process_group("gloo", store, timedelta(minutes=5), world_size=2, rank=rank)
        signal.alarm(60)  # a rank that hangs ends with another code
        code = RAISED
        with before_call(killed_at, lambda: os.kill(os.getpid(), signal.SIGKILL)):
            save_version(folder, 2, 2)
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def kill_before_calls(root, victim, step):
    """Each rank writes one of the two files. Returns the saves that were left, in order."""
    tempfile.tempdir = str(root)  # a killed save cannot remove its temporary folder
    save_version(start := root / "out", 1, 2)
    left = [loaded_version(start)]
    for number in itertools.count(0, step):
        folder = shutil.copytree(start, root / str(number))
        ranks = [start_rank(rank, folder, number if rank == victim else None) for rank in (0, 1)]
        codes = [os.waitstatus_to_exitcode(os.waitpid(rank, 0)[1]) for rank in ranks]
        if codes == [0, 0]:
            return [version for version, _ in itertools.groupby([*left, version_in(folder)])]
        assert (codes[victim], codes[1 - victim]) == (-signal.SIGKILL, RAISED), number
        assert version_in(folder) in (None, loaded_version(folder)), number
        left.append(version_in(folder))
        save_version(folder, 3, 2)
        assert version_in(folder) == 3 and is_tidy(folder), number


@pytest.mark.parametrize(
    ("victim", "step"),
    [(0, 11), (1, 3), *(pytest.param(n, 1, marks=pytest.mark.slow) for n in (0, 1))],
)
def test_a_killed_rank_leaves_one_whole_save(victim, step, in_memory):
    assert run_ranks(1, kill_before_calls, in_memory, victim, step, backend=None) == [[1, 2]]
