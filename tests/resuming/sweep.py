"""Stock `Trainer` saves under one engine. With the line, it resumes under another on other ranks.

python -m tests.resuming.sweep    runs every pair, on GPUs or simulated ones
python -m tests.resuming.sweep 7  runs every seventh

Each checkpoint is written once, and one launch of ranks resumes from many.
"""

import functools
import itertools
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.gpu import own_gpu, run_on_gpus
from tests.integrations.trainers.common import save_llama
from tests.ranks import run_cases
from tests.resuming.jobs import Run, assert_same_state
from tests.resuming.trainers import ENGINES, checkpoint_in, script, train, trainer_for

on_gpus = functools.partial(run_on_gpus, backend="nccl", strays=True, timeout=3000)


def save(run, root, **options):
    with script(enabled=False):
        expected = train(trainer_for(run, root / "base", root / str(run), **options))
        if dist.get_rank() == 0:
            torch.save(expected, root / f"{run}.pt")


def resume(before, after, root, lines=1, **options):
    others = set(range(torch.cuda.device_count())) - {own_gpu().index}
    for index in others:
        torch.cuda.reset_peak_memory_stats(index)
    with script(enabled=True) as said:
        trainer = trainer_for(after, root / "base", root / "unused", **options)
        state, losses = train(trainer, checkpoint_in(root / str(before)))
    expected_state, expected_losses = torch.load(root / f"{before}.pt")
    assert_same_state(state, expected_state)
    is_exact = before.precision == after.precision == "fp32"
    assert losses == pytest.approx(expected_losses, abs=1e-4 if is_exact else 2e-2) and losses
    assert not [each for each in said.warnings if "anew" in each or "global batch" in each]
    assert len(said.restored()) <= lines * (dist.get_rank() == 0)
    # PEFT's own loader reads an adapter onto the first GPU.
    assert before.engine == after.engine == "ddp" or not any(
        map(torch.cuda.max_memory_allocated, others)
    )
    return said


def saves(pairs, root):
    return {str(before): functools.partial(save, before, root) for before, _ in pairs}


def resumes(pairs, root):
    return {f"{a} to {b}": functools.partial(resume, a, b, root) for a, b in pairs}


def run_pairs(pairs, root, ranks):
    """Each save's and each resume's problem, or None. `ranks` are those before and after."""
    save_llama(root / "base")
    problems = run_cases(ranks[0], saves, pairs, root, run=on_gpus)
    return problems | run_cases(ranks[1], resumes, pairs, root, run=on_gpus)


def main(stride=1):
    failures = 0
    for precision, lora in itertools.product(("fp32", "bf16"), (False, True)):
        runs, began = [Run(engine, precision, lora) for engine in ENGINES], time.perf_counter()
        pairs = list(itertools.product(runs, runs))[::stride]
        # Each precision, and each kind of model, goes once to more ranks and once to fewer.
        ranks = (2, 3) if (precision == "fp32") != lora else (3, 2)
        with tempfile.TemporaryDirectory() as root:
            problems = run_pairs(pairs, Path(root), ranks)
        failed = {name: problem for name, problem in problems.items() if problem}
        for name, problem in failed.items():
            print(name, problem)
        print(
            f"{precision}, lora={lora}, from {ranks[0]} ranks onto {ranks[1]}: {len(failed)} of "
            f"{len(pairs)} pairs failed, in {time.perf_counter() - began:.0f} s",
            flush=True,
        )
        failures += len(failed)
    return bool(failures)


if __name__ == "__main__":
    from tests.resuming import sweep  # the ranks cannot unpickle what `__main__` defines

    sys.exit(sweep.main(*map(int, sys.argv[1:])))
