"""Steps and checkpoints under FSDP2 in any layout, FSDP1 and DDP."""

from argparse import Namespace
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)

import paraminit
from jobs import Job
from saves import Save


class TorchTrainer:
    def __init__(self, model: nn.Module, job: Job, options: Namespace, save: Save | None) -> None:
        self._model, self._device, self._clip = model, job.device, options.clip
        self._autocast = torch.autocast(job.device.type, torch.bfloat16, enabled=options.bf16)
        # One kernel call cannot mix meshes, and split layers, experts and the rest each have one.
        by_mesh = defaultdict(list)
        for parameter in model.parameters():
            if parameter.requires_grad:
                by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
        groups = [{"params": parameters} for parameters in by_mesh.values()]
        self.optimizer = torch.optim.AdamW(groups, options.lr, fused=True)
        if save:
            self._load(save.folder)

    def step(self, tokens: torch.Tensor, weight: float) -> torch.Tensor:
        with self._autocast:
            loss = self._model(input_ids=tokens, labels=tokens, use_cache=False).loss * weight
        loss.backward()
        if self._clip:
            paraminit.clip_grad_norm_(self._model, self._clip)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss

    def save(self, folder: Path) -> None:
        for name, state in self._states().items():
            dcp.save(state, checkpoint_id=folder / name)

    def _load(self, folder: Path) -> None:
        states = self._states()
        dcp.load(states["model"], checkpoint_id=folder / "model")
        # The groups differ between engines, and their settings come from the command line.
        dcp.load({"state": states["optimizer"]["state"]}, checkpoint_id=folder / "optimizer")
        set_optimizer_state_dict(self._model, self.optimizer, states["optimizer"])
        # Through a wrapper, torch would look for stored weights under their parameters' names.
        is_ddp = isinstance(self._model, nn.parallel.DistributedDataParallel)
        set_model_state_dict(self._model.module if is_ddp else self._model, states["model"])

    def _states(self) -> dict[str, dict[str, Any]]:
        model, optimizer = get_state_dict(self._model, self.optimizer)
        return {"model": model, "optimizer": optimizer}
