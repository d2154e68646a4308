"""A cheap hash of memory, to notice the writes that torch does not count, as through `.data`.

Each block of 32-bit words is multiplied by fixed random 64-bit numbers, and summed. A change
leaves a block's sum as it was with a chance of at most 2**-32. This takes two operators on the
memory's own device, while `ranks/checksum.py` would copy the bytes to the host.
"""

import functools

import torch
from torch import Tensor

BLOCK_BYTES = 1 << 14
# How many blocks of bytes are hashed at a time. On the CPU the products should stay in the cache.
_CPU_STEP, _DEVICE_STEP = 1 << 4, 1 << 10


def bytes_of(memory: torch.UntypedStorage) -> Tensor:
    """Return a uint8 tensor that views all of a storage."""
    return torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory)


def hash_of(data: Tensor) -> Tensor:
    """Return one int64 for each `BLOCK_BYTES` bytes of `data`."""
    sums, factors = [data.new_empty(0, dtype=torch.int64)], _factors(data.device)
    blocks_per_step = _CPU_STEP if data.is_cpu else _DEVICE_STEP
    for step in data.split(BLOCK_BYTES * blocks_per_step):
        if len(step) % BLOCK_BYTES or step.storage_offset() % 4:
            step = torch.cat([step, step.new_zeros(-len(step) % BLOCK_BYTES)])
        if len(step):
            sums.append((step.view(torch.int32).view(-1, len(factors)) * factors).sum(1))
    return torch.cat(sums)


@functools.cache
def _factors(device: torch.device) -> Tensor:
    factors = torch.empty(BLOCK_BYTES // 4, dtype=torch.int64, device="cpu")
    return factors.random_(-(1 << 63), None, generator=torch.Generator().manual_seed(0)).to(device)
