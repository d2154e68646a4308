"""Steps under FSDP2 in any layout, FSDP1 and DDP."""

from argparse import Namespace
from collections import defaultdict

import torch
from torch import nn

import paraminit
from jobs import Job


class TorchTrainer:
    def __init__(self, model: nn.Module, job: Job, options: Namespace) -> None:
        self.model, self._device, self._clip = model, job.device, options.clip
        self._autocast = torch.autocast(job.device.type, torch.bfloat16, enabled=options.bf16)
        # One kernel call cannot mix meshes, and split layers, experts and the rest each have one.
        by_mesh = defaultdict(list)
        for parameter in model.parameters():
            if parameter.requires_grad:
                by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
        groups = [{"params": parameters} for parameters in by_mesh.values()]
        self.optimizer = torch.optim.AdamW(groups, options.lr, fused=True)

    def step(self, tokens: torch.Tensor, weight: float) -> torch.Tensor:
        with self._autocast:
            loss = self.model(input_ids=tokens, labels=tokens, use_cache=False).loss * weight
        loss.backward()
        if self._clip:
            paraminit.clip_grad_norm_(self.model, self._clip)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss
