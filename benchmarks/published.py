"""`plan` beside the peaks that torchtitan published for Llama 3 on H100s in December 2024.

make benchmark-published

The model, its checkpointing and its tensor-parallel plan are those of torchtitan 0.1.0, the first
release after those runs. It published the memory that CUDA's allocator had reserved, where a plan
counts tensors, so the traced allocations are also replayed through a model of that allocator.
"""

import dataclasses
import itertools
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple
from unittest import mock

import torch
from torch import nn
from torchtitan.components.loss import cross_entropy_loss
from torchtitan.models import llama3
from torchtitan.models.llama3.infra import parallelize

import paraminit
from paraminit.planner import estimator, timeline
from paraminit.recompute.meter import Meter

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


class CachingMeter(Meter):
    """Also keeps the segments of a caching allocator, which takes the smallest hole that fits."""

    segments: ClassVar[list[list[list[Any]]]] = []
    """Each is a list of blocks: a size, and the storage in it or None."""

    def _follow(self, storage: torch.UntypedStorage) -> None:
        super()._follow(storage)
        if (size := storage.nbytes()) < 2**20:  # which has a small pool of its own
            return
        holes = [
            (b, blocks) for blocks in self.segments for b in blocks if not b[1] and b[0] >= size
        ]
        if not holes:
            self.segments.append([[size, None]])
            holes = [(self.segments[-1][0], self.segments[-1])]
        hole, blocks = min(holes, key=lambda pair: pair[0][0])
        hole[0] -= size
        blocks.insert(next(n for n, b in enumerate(blocks) if b is hole), [size, id(storage)])

    def _release(self, key: int, watcher: Any) -> None:
        super()._release(key, watcher)
        for blocks in self.segments:
            runs = itertools.groupby(blocks, lambda block: block[1] if block[1] != key else None)
            blocks[:] = [[sum(block[0] for block in run), holder] for holder, run in runs]


def main() -> None:
    for run in RUNS:
        with torch.device("meta"):
            model = Trained(run)
        sharding = {"param_dtype": "bf16", "reduce_dtype": "fp32"}
        CachingMeter.segments.clear()
        with (
            mock.patch.object(timeline, "Meter", CachingMeter),
            mock.patch.object(estimator, "EqualBlocks", return_value=None),
        ):
            sizes = paraminit.plan(
                model,
                {"sharding": sharding | {"tensor_parallel": run.tensor_parallel}},
                world_size=run.ranks,
                example_inputs=torch.zeros(run.batch, TOKENS, dtype=torch.long),
                device="cuda",
                tp_plan=tensor_parallel_plan(model),
            ).per_rank_bytes
        # FSDP2 gathers and reduces on streams of their own, and each stream has its own cache.
        reserved = sum(sizes[part] for part in ("parameters", "gradients", "optimizer", "gathered"))
        reserved += sum(block[0] for blocks in CachingMeter.segments for block in blocks)
        print(f"{run.model} on {run.ranks} ranks: published {run.published_gib} GiB", end="")
        for name, size in (("planned", sizes["peak"]), ("with the allocator's cache", reserved)):
            print(f"; {name} {size / 2**30:.1f} ({size / 2**30 / run.published_gib:.2f})", end="")
        print(flush=True)


if __name__ == "__main__":
    main()
