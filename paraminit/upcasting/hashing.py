"""A hash of a storage's bytes that is cheap enough to take at each use of a weight.

Each block of 32-bit words is multiplied by fixed random 64-bit numbers, and summed. A change
leaves a block's sum as it was with a chance of at most 2**-32. This takes two operators on the
storage's own device, where the checksum of a fingerprint would copy it to the host.
"""

import functools

import torch
from torch import Tensor

_BLOCK_WORDS = 1 << 12
# Blocks at a time. On the CPU the products should stay in the cache.
_CPU_STEP, _DEVICE_STEP = 1 << 4, 1 << 10


def hash_of(memory: torch.UntypedStorage) -> Tensor:
    data = torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory)
    end = len(data) - len(data) % (4 * _BLOCK_WORDS)
    last = torch.nn.functional.pad(data[end:], (0, 4 * _BLOCK_WORDS - (len(data) - end)))
    steps = data[:end].view(-1, 4 * _BLOCK_WORDS).split(_CPU_STEP if data.is_cpu else _DEVICE_STEP)
    factors = _factors(data.device)
    return torch.cat([(each.view(torch.int32) * factors).sum(1) for each in (*steps, last[None])])


@functools.cache
def _factors(device: torch.device) -> Tensor:
    factors = torch.empty(_BLOCK_WORDS, dtype=torch.int64, device="cpu")
    return factors.random_(-(1 << 63), None, generator=torch.Generator().manual_seed(0)).to(device)
