"""Save and resume. A save gets its name only when all of it is on disk."""

import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from corpus import Corpus
from jobs import Job

PROGRESS = "progress.pt"


class Trainer(Protocol):
    def save(self, folder: Path) -> None:
        """Write the model and the optimizer. Every rank calls it."""


class Save(NamedTuple):
    folder: Path
    step: int
    position: int
    generators: dict[int, dict[str, torch.Tensor]]  # by data rank, then by type of device


def find_last(root: Path | None) -> Save | None:
    """The last whole save, as rank 0 sees it."""
    if root is None:
        return None
    steps = [_step_of(folder) for folder in root.glob("step-*")]
    last = [max(steps, default=0)]
    dist.broadcast_object_list(last)
    if not last[0]:
        return None
    folder = root / f"step-{last[0]}"
    _require_everywhere(folder / PROGRESS)
    return Save(folder, **torch.load(folder / PROGRESS, weights_only=True))


def restore(save: Save, corpus: Corpus, job: Job) -> int:
    """Put back the data position and this rank's generators. Returns the steps done."""
    corpus.position = save.position
    states = save.generators.get(job.data_rank, {})  # a rank that is new keeps its own seed
    for kind, module in _generator_modules(job).items():
        if kind in states:
            module.set_rng_state(states[kind])
    job.say(f"Resumed from {save.folder}")
    return save.step


def write(root: Path, step: int, trainer: Trainer, corpus: Corpus, job: Job) -> None:
    unfinished, folder = root / "unfinished", root / f"step-{step}"
    states = {kind: module.get_rng_state() for kind, module in _generator_modules(job).items()}
    generators = [None] * dist.get_world_size()
    dist.all_gather_object(generators, (job.data_rank, states))
    if dist.get_rank() == 0:
        if unfinished.exists():
            shutil.rmtree(unfinished)
        unfinished.mkdir(parents=True)
        progress = {"step": step, "position": corpus.position, "generators": dict(generators)}
        torch.save(progress, unfinished / PROGRESS)
    dist.barrier()
    _require_everywhere(unfinished / PROGRESS)
    trainer.save(unfinished)
    dist.barrier()
    if dist.get_rank() == 0:
        _flush(*unfinished.rglob("*"), unfinished)
        unfinished.rename(folder)
        _flush(root)
    job.say(f"Saved {folder}")


def _step_of(folder: Path) -> int:
    match = re.fullmatch(r"step-([1-9][0-9]*)", folder.name)
    return int(match[1]) if match else 0


def _generator_modules(job: Job) -> dict[str, Any]:
    return {job.device.type: torch.get_device_module(job.device), "cpu": torch}


def _require_everywhere(path: Path) -> None:
    seen = [None] * dist.get_world_size()
    dist.all_gather_object(seen, path.exists())
    if blind := [rank for rank, exists in enumerate(seen) if not exists]:
        sys.exit(
            f"Ranks {blind} cannot find {path}. --checkpoints must be a folder that all nodes "
            "share, and its step-N folders must be train.py's own."
        )


def _flush(*paths: Path) -> None:
    """Without this, a power cut could keep the rename and lose the files."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
