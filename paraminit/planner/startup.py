"""Estimate the host memory and checkpoint reads that a job needs before its first step."""

import math
from typing import Any

import torch
from torch import nn

from paraminit.base.views import View
from paraminit.planner.ledger import Ledger
from paraminit.tape.replay.upload import BUFFER_BYTES, MAX_BUFFERS
from paraminit.weights.files import bytes_to_read

NODE_RANKS = 8


def startup_of(
    model: nn.Module, world_size: int, costs: list[Ledger], unstored: list[Ledger]
) -> dict[str, Any]:
    """Return the figures of `Plan.startup`.

    Each list has one ledger for each pipeline stage. `unstored` has the weights as a checkpoint
    does: neither in low-precision storage nor quantized.
    """
    ranks, dtype = min(world_size, NODE_RANKS), _checkpoint_dtype(model)
    return {
        "node_ranks": ranks,
        "node_host_bytes": ranks * max(map(_host_bytes, costs)),
        "checkpoint_dtype": str(dtype).removeprefix("torch."),
        "rank_read_bytes": max(_read_bytes(ledger, dtype.itemsize) for ledger in unstored),
    }


def _checkpoint_dtype(model: nn.Module) -> torch.dtype:
    """Guess the checkpoint's dtype from the model's config, or from its largest weight."""
    if isinstance(dtype := getattr(getattr(model, "config", None), "dtype", None), torch.dtype):
        return dtype
    floating = (parameter for parameter in model.parameters() if parameter.is_floating_point())
    return max(floating, key=torch.numel, default=torch.empty(0)).dtype


def _read_bytes(ledger: Ledger, itemsize: int) -> int:
    """Return the bytes that the first rank reads, if saved floats have `itemsize` bytes."""
    total = 0
    for weight in ledger.inventory.weights:
        part, whole = ledger.part_of(weight), weight.whole or weight.shape
        if math.prod(part):
            strides = View.contiguous(whole if len(part) == len(whole) else part).strides
            size = itemsize if weight.floating else weight.itemsize
            total += bytes_to_read(View(part, strides), size)
    return total


def _host_bytes(ledger: Ledger) -> int:
    """Return one rank's host memory at start-up.

    A CPU job needs its parameters and buffers. A GPU job needs the pinned buffers for copies to the
    device, and the parts that are offloaded to the host.
    """
    tensor_bytes = ledger.most["parameters"] + ledger.inventory.buffer_bytes
    if ledger.job.on_cpu:
        return tensor_bytes
    pinned = min(MAX_BUFFERS, -(-tensor_bytes // BUFFER_BYTES)) * BUFFER_BYTES
    return pinned + sum(ledger.most[part] for part in ledger.job.offloaded - ledger.job.on_disk)
