"""Save under one engine, and `load(optimizer=)` under another on another number of ranks.

python -m tests.resuming.pairs    runs every pair, on GPUs or simulated ones
python -m tests.resuming.pairs 7  runs every seventh
"""

import itertools
import sys
import tempfile
import traceback
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

import paraminit
from tests.gpu import run_on_gpus
from tests.resuming.jobs import ENGINES, SAVED_AT, STEPS, Job, Run, assert_same_state


class Pair(NamedTuple):
    before: Run
    how: str
    after: Run

    def __str__(self):
        return f"{self.before}-{self.how}-to-{self.after}"


def save_all(pairs, root):
    for run in dict.fromkeys(pair.before for pair in pairs):
        job = Job(run)
        job.train(range(SAVED_AT))
        for how in dict.fromkeys(pair.how for pair in pairs if pair.before == run):
            job.save(root / f"{run}-{how}", how)
        expected = job.state(), job.train(range(SAVED_AT, STEPS))
        if dist.get_rank() == 0:
            torch.save(expected, root / f"{run}.pt")


def resume(pair, root):
    job = Job(pair.after, is_new=True)
    paraminit.load(job.model, root / f"{pair.before}-{pair.how}", optimizer=job.optimizer)
    return job.state(), job.train(range(SAVED_AT, STEPS))


def resume_all(pairs, root):
    """Each pair's problem, or None. A refusal comes on all ranks, so they can go on after it."""
    problems = {}
    for pair in pairs:
        state, losses = torch.load(root / f"{pair.before}.pt")
        is_exact = pair.before.precision == pair.after.precision == "fp32"
        try:
            found, next_losses = resume(pair, root)
            assert_same_state(found, state)
            assert next_losses == pytest.approx(losses, abs=1e-5 if is_exact else 5e-3)
            problems[pair] = None
        except (AssertionError, paraminit.WeightsError):
            problems[pair] = traceback.format_exc(limit=-2)
    return problems


def run_pairs(pairs, root, run):
    """Two ranks save, and three resume. Tensor parallelism needs an even number, and gets four."""
    run(2, save_all, pairs, root)
    problems = {}
    for ranks in (3, 4):
        if chosen := [pair for pair in pairs if (pair.after.engine == "fsdp2-tp") == (ranks == 4)]:
            by_rank = run(ranks, resume_all, chosen, root)
            problems |= {p: next(filter(None, (own[p] for own in by_rank)), None) for p in chosen}
    return problems


def on_gpus(ranks, function, *arguments):
    return run_on_gpus(ranks, function, *arguments, backend="nccl", timeout=3000)


def every_pair(precision, lora):
    # transformers' plans for tensor parallelism do not cover PEFT's layers.
    runs = [Run(engine, precision, lora) for engine in ENGINES if not (lora and "tp" in engine)]
    for before, after in itertools.product(runs, runs):
        formats = ("ours", "stock", "sharded") if "fsdp" in before.engine else ("ours", "stock")
        yield from (Pair(before, how, after) for how in formats)


def main(stride=1):
    failures = 0
    for precision, lora in itertools.product(("fp32", "bf16"), (False, True)):
        with tempfile.TemporaryDirectory() as root:
            problems = run_pairs(list(every_pair(precision, lora))[::stride], Path(root), on_gpus)
        failed = {pair: problem for pair, problem in problems.items() if problem}
        for pair, problem in failed.items():
            print(pair, problem)
        print(f"{precision}, lora={lora}: {len(failed)} of {len(problems)} failed", flush=True)
        failures += len(failed)
    return bool(failures)


if __name__ == "__main__":
    from tests.resuming import pairs  # the ranks cannot unpickle what `__main__` defines

    sys.exit(pairs.main(*map(int, sys.argv[1:])))
