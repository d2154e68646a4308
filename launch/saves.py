"""Save and resume. A save gets its name only when all of it is on disk."""

import contextlib
import json
import os
import re
import shutil
import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from transformers import PreTrainedConfig

import paraminit
from corpus import Corpus
from jobs import Job
from models import count_parameters

PROGRESS, SIZES = "progress.pt", "sizes.json"
MODEL, DEEPSPEED = "model", "deepspeed"


class Trainer(Protocol):
    model: Any
    optimizer: Any


class Save(NamedTuple):
    folder: Path
    setup: dict[str, str]
    step: int
    position: int
    generators: dict[int, dict[str, torch.Tensor]]  # by data rank, then by type of device


class Saves:
    """The folder that --checkpoints names. Every rank calls each method."""

    def __init__(
        self, options: Namespace, config: PreTrainedConfig, corpus: Corpus, job: Job
    ) -> None:
        self._root: Path = options.checkpoints
        self._corpus, self._job = corpus, job
        self._generators = {job.device.type: torch.get_device_module(job.device), "cpu": torch}
        # What a run must have in common with the one that it resumes.
        self._setup = {
            "model": f"{count_parameters(config, options.lora):,} parameters",
            "data": corpus.description,
            "seed": f"seed {options.seed}",
        }
        if options.lora:  # a save has the adapters only, so the base must come as it did
            base = options.pretrained or ", ".join(map(str, options.weights or ()))
            self._setup["base"] = f"adapters on {base or 'a new model'}"
        # paraminit cannot reach state on NVMe, so there DeepSpeed saves and loads it.
        self._is_on_nvme = options.engine == "deepspeed" and _offloads_to_nvme(options.deepspeed)

    def find_last(self) -> Save | None:
        """The last whole save, as rank 0 sees it."""
        if self._root is None:
            return None
        last = [max(map(_step_of, self._root.glob("step-*")), default=0)]
        dist.broadcast_object_list(last)
        if not last[0]:
            return None
        folder = self._root / f"step-{last[0]}"
        _require_everywhere(folder / PROGRESS)
        try:
            _check_sizes(folder)
            save = Save(folder, **torch.load(folder / PROGRESS, weights_only=True))
        except (OSError, EOFError, RuntimeError, ValueError) as error:
            sys.exit(f"{folder} is damaged: {error}\nRemove it, to resume from the save before.")
        for key, ours in self._setup.items():
            if save.setup.get(key, ours) != ours:  # the first release noted no data and no seed
                sys.exit(
                    f"{folder} is of {save.setup[key]}, but this run is of {ours}. Resume with "
                    "the flags that saved it. To begin a new run from its model, add --export to "
                    "those, and pass the result as --weights with other --checkpoints."
                )
        return save

    def restore(self, save: Save, trainer: Trainer) -> int:
        """With the data position and this rank's generators. Returns the steps done."""
        if not self._is_on_nvme:
            paraminit.load(trainer.model, _checkpoint_in(save.folder), optimizer=trainer.optimizer)
        elif not (save.folder / DEEPSPEED).is_dir():
            sys.exit(f"{save.folder} was saved without offload to NVMe. Resume it without.")
        elif trainer.model.load_checkpoint(str(save.folder), DEEPSPEED)[0] is None:
            sys.exit(f"DeepSpeed could not load {save.folder}. Use the config that saved it.")
        self._corpus.position = save.position
        states = save.generators.get(self._job.data_rank, {})  # a new rank keeps its own seed
        for kind in states.keys() & self._generators.keys():
            self._generators[kind].set_rng_state(states[kind])
        self._job.say(f"Resumed from {save.folder}")
        return save.step

    def write(self, step: int, trainer: Trainer) -> None:
        unfinished, folder = self._root / "unfinished", self._root / f"step-{step}"
        progress = self._progress(step)
        if dist.get_rank() == 0:
            if unfinished.exists():
                shutil.rmtree(unfinished)
            unfinished.mkdir(parents=True)
            torch.save(progress, unfinished / PROGRESS)
        dist.barrier()
        _require_everywhere(unfinished / PROGRESS)
        if self._is_on_nvme:
            trainer.model.save_checkpoint(str(unfinished), DEEPSPEED)
        else:
            paraminit.save(trainer.model, unfinished / MODEL, optimizer=trainer.optimizer)
        dist.barrier()
        if dist.get_rank() == 0:
            files = [path for path in unfinished.rglob("*") if path.is_file()]
            sizes = {str(path.relative_to(unfinished)): path.stat().st_size for path in files}
            (unfinished / SIZES).write_text(json.dumps(sizes))
            _flush(*unfinished.rglob("*"), unfinished)
            unfinished.rename(folder)
            _flush(self._root)
        self._job.say(f"Saved {folder}")

    def _progress(self, step: int) -> dict[str, Any]:
        states = {kind: module.get_rng_state() for kind, module in self._generators.items()}
        generators: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(generators, (self._job.data_rank, states))
        return {
            "setup": self._setup,
            "step": step,
            "position": self._corpus.position,
            "generators": dict(generators),
        }


def require_writable(flag: str, folder: Path | None) -> None:
    """Find out now, and not after training, whether all ranks can write to one `folder`."""
    if folder is None:
        return
    home = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    with contextlib.ExitStack() as stack:
        problem = probe = None
        try:
            probe = stack.enter_context(tempfile.NamedTemporaryFile(dir=home)).name
        except OSError as error:
            problem = f"{flag} {folder} cannot be written: {home}: {error.strerror}."
        told: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(told, (problem, probe))
        if problems := [problem for problem, _ in told if problem]:
            sys.exit(problems[0])
        _require_everywhere(home / Path(told[0][1]).name, flag, folder)


def _check_sizes(folder: Path) -> None:
    """A copy between machines may have been cut short. The first release wrote no list."""
    sizes = json.loads((folder / SIZES).read_bytes()) if (folder / SIZES).exists() else {}
    for name, size in sizes.items():
        if (found := (folder / name).stat().st_size) != size:
            raise ValueError(f"{name} has {found:,} bytes, and was saved with {size:,}.")


def _checkpoint_in(folder: Path) -> Path:
    """Earlier releases wrote DeepSpeed's own folder, or `model/` with `optimizer/` beside it."""
    if (folder / DEEPSPEED).is_dir():
        return folder / DEEPSPEED
    return folder if (folder / "optimizer").is_dir() else folder / MODEL


def _offloads_to_nvme(config: dict[str, Any]) -> bool:
    zero = config.get("zero_optimization", {})
    offloads = (zero.get(key) or {} for key in ("offload_optimizer", "offload_param"))
    return any(offload.get("device") == "nvme" for offload in offloads)


def _step_of(folder: Path) -> int:
    match = re.fullmatch(r"step-([1-9][0-9]*)", folder.name)
    return int(match[1]) if match else 0


def _require_everywhere(path: Path, flag: str = "--checkpoints", shown: Path | None = None) -> None:
    seen = [None] * dist.get_world_size()
    dist.all_gather_object(seen, path.exists())
    if blind := [rank for rank, exists in enumerate(seen) if not exists]:
        own = "" if shown else ", and its step-N folders must be train.py's own"
        sys.exit(
            f"Ranks {blind} cannot find {shown or path} as the first rank sees it. {flag} must be "
            f"a folder that all nodes share{own}."
        )


def _flush(*paths: Path) -> None:
    """Without this, a power cut could keep the rename and lose the files."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
