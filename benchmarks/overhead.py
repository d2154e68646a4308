"""What paraminit costs where it has nothing to save: small models, training steps, the import."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import torch
from torch import nn

from benchmarks import models
from benchmarks.harness import table
from paraminit import InitContext
from paraminit.ranks.devices import job_device


def _medians(works: list[Callable[[], object]], rounds: int) -> list[float]:
    """In milliseconds. The works take turns, so that drift falls on all of them alike."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(rounds + 1):
        for work, taken in zip(works, times, strict=True):
            began = time.perf_counter()
            work()
            taken.append(1e3 * (time.perf_counter() - began))
    return [statistics.median(taken[1:]) for taken in times]


def _stepper(model: nn.Module) -> Callable[[], object]:
    optimizer = torch.optim.AdamW(model.to(job_device()).parameters())
    tokens = torch.arange(64, device=job_device())[None]

    def step() -> float:
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def _import_milliseconds(statement: str) -> float:
    code = (
        f"import time, torch\nt = time.perf_counter()\n{statement}\nprint(time.perf_counter() - t)"
    )
    return 1e3 * min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3))


def overheads() -> str:
    plain = models.llama("10M")
    ours = InitContext()(plain)
    pairs = {
        "Build a Llama of 10M parameters": _medians([plain, ours], 15),
        "One AdamW step of it": _medians([_stepper(plain()), _stepper(ours())], 40),
    }
    rows = [[name, f"{a:.1f}", f"{b:.1f}", f"{b / a:.2f}"] for name, (a, b) in pairs.items()]
    for statement in ("import paraminit", "from paraminit import InitContext, materialize, shard"):
        rows.append([f"`{statement}`", "", f"{_import_milliseconds(statement):.1f}", ""])
    return table(["Work", "Plain, ms", "Ours, ms", "Ours / plain"], rows)
