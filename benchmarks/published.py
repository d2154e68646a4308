"""`plan` beside the peaks that torchtitan published for Llama 3 on H100s in December 2024.

make benchmark-published

The model, its checkpointing and its tensor-parallel plan are those of torchtitan 0.1.0, the first
release after those runs. It published the memory that CUDA's allocator had reserved.
"""

import dataclasses
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn
from torchtitan.components.loss import cross_entropy_loss
from torchtitan.models import llama3
from torchtitan.models.llama3.infra import parallelize

import paraminit

TOKENS, VOCABULARY = 8192, 128256


class Run(NamedTuple):
    model: str
    ranks: int
    tensor_parallel: int
    batch: int
    checkpointing: str
    published_gib: float


RUNS = [
    Run("8B", 8, 1, 2, "selective", 82.4),
    Run("8B", 128, 1, 2, "selective", 67.0),
    Run("70B", 256, 8, 16, "full", 71.9),  # with torch.compile and float8
]


class Trained(nn.Module):
    def __init__(self, run: Run) -> None:
        super().__init__()
        sizes = llama3.llama3_configs[run.model]
        sizes = dataclasses.replace(sizes, vocab_size=VOCABULARY, max_seq_len=TOKENS)
        self.model = llama3.Transformer(sizes)
        policy = SimpleNamespace(mode=run.checkpointing, selective_ac_option="op")
        parallelize.apply_ac(self.model, policy)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return cross_entropy_loss(self.model(tokens), tokens)


def tensor_parallel_plan(trained: Trained) -> dict[str, Any]:
    """What torchtitan would hand to `parallelize_module`."""
    names, plan = {module: name for name, module in trained.named_modules()}, {}

    def note(module: nn.Module, device_mesh: None, parallelize_plan: dict[str, Any]) -> None:
        plan.update({f"{names[module]}.{key}": style for key, style in parallelize_plan.items()})

    with mock.patch.object(parallelize, "parallelize_module", note):
        parallelize.apply_tp(trained.model, None, True, False, False)
    return plan


def main() -> None:
    for run in RUNS:
        with torch.device("meta"):
            model = Trained(run)
        sharding = {"param_dtype": "bf16", "reduce_dtype": "fp32"}
        sizes = paraminit.plan(
            model,
            {"sharding": sharding | {"tensor_parallel": run.tensor_parallel}},
            world_size=run.ranks,
            example_inputs=torch.zeros(run.batch, TOKENS, dtype=torch.long),
            device="cuda",
            tp_plan=tensor_parallel_plan(model),
        ).per_rank_bytes
        print(f"{run.model} on {run.ranks} ranks: published {run.published_gib} GiB", end="")
        for name in ("peak", "reserved"):
            gib = (sizes[name] or 0) / 2**30
            print(f"; {name} {gib:.1f} ({gib / run.published_gib:.2f})", end="")
        print(flush=True)


if __name__ == "__main__":
    main()
