"""A 64-bit checksum of a tensor that can be computed shard by shard.

Each element's bits are mixed with its index in the whole tensor, and the results are summed modulo
2**64. A sum does not depend on how its terms are grouped, so the checksums of the shards add up to
the checksum of the whole tensor.
"""

import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from paraminit._compat import torch_ops
from paraminit.base import boxes
from paraminit.base.views import View
from paraminit.ranks.launcher import default_threads
from paraminit.rng import native

MODULUS = 1 << 64
# How many elements to mix at a time. On a CPU, torch's temporaries must fit in the cache.
_CHUNK, _DEVICE_CHUNK = 1 << 16, 1 << 22
_STAGING_BYTES = 1 << 20
_this_thread = threading.local()
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# SplitMix64's constants.
_GOLDEN, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


class Placed(NamedTuple):
    """A part of a tensor. `places` gives each value's index in the flattened whole tensor."""

    values: torch.Tensor
    places: View

    @staticmethod
    def whole(tensor: torch.Tensor) -> "Placed":
        return Placed(tensor, View.contiguous(tensor.shape))


def checksum(placed: Placed, key: int = 0) -> int:
    """Return the checksum of `placed`. Each `key` gives a different checksum.

    Any change to one element changes the sum, since each step of the mix is invertible.
    """
    values = placed.values.detach()
    if values.is_quantized or values.layout != torch.strided:
        values = values.dequantize() if values.is_quantized else values.to_dense()
    if values.is_complex():
        parts = enumerate((values.real, values.imag))
        return sum(checksum(Placed(part, placed.places), key + n) for n, part in parts) % MODULUS
    bits = values.resolve_neg().view(_INTEGERS[values.element_size()])
    if type(bits) is torch.Tensor and bits.dim() and bits.numel() and native.kernel().library:
        return _native_sum(Placed(bits, placed.places), key) % MODULUS
    chunks = _chunks(Placed(bits, placed.places), _CHUNK if bits.is_cpu else _DEVICE_CHUNK)
    return sum(_mixed_sum(chunk, key) for chunk in chunks) % MODULUS


def signed(number: int) -> int:
    """Return the int64 that has the same low 64 bits as `number`."""
    return (number + MODULUS // 2) % MODULUS - MODULUS // 2


def _chunks(placed: Placed, limit: int) -> Iterator[Placed]:
    """Split `placed` into boxes of at most `limit` elements."""
    values, places = placed
    if values.numel() <= limit:
        yield placed
        return
    for box in boxes.steps(boxes.whole(values.shape), limit):
        yield Placed(values[box], places.box(box))


def _native_sum(placed: Placed, key: int) -> int:
    """Sum with the native kernel on CPU threads.

    That takes no memory on the accelerator, which the model may just have filled.
    """
    total, threads = 0, default_threads()
    chunks = _chunks(placed, _STAGING_BYTES // placed.values.element_size())
    running: deque[Future[int]] = deque()
    with ThreadPoolExecutor(threads) as pool, torch_ops.plain_torch():
        for number, (bits, (shape, strides, offset)) in enumerate(chunks):
            if not bits.is_cpu:
                bits = _staged(bits, number % (threads + 1))
            starts = np.full(1, signed(key + offset * _GOLDEN), np.int64)
            for size, stride in zip(shape[:-1], strides[:-1], strict=True):
                starts = starts[..., None] + np.arange(size) * signed(stride * _GOLDEN)
            arguments = bits.contiguous(), starts, signed(strides[-1] * _GOLDEN)
            if threads == 1 or placed.values.nbytes <= _STAGING_BYTES:
                total += native.mixed_sum(*arguments)
                continue
            running.append(pool.submit(native.mixed_sum, *arguments))
            if len(running) > threads:
                total += running.popleft().result()
        return total + sum(future.result() for future in running)


def _staged(bits: torch.Tensor, slot: int) -> torch.Tensor:
    """Copy `bits` to the CPU, into this thread's pinned buffer number `slot`.

    Chunks that are being summed at the same time must have different slots.
    """
    buffers = vars(_this_thread)
    if (name := str(slot)) not in buffers:
        # Pinning initializes the current device, so make that the tensor's device.
        with torch.accelerator.device_index(bits.device.index):
            buffers[name] = torch.empty(
                _STAGING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True
            )
    return buffers[name][: bits.nbytes].view(bits.dtype).view(bits.shape).copy_(bits)


def _mixed_sum(chunk: Placed, key: int) -> int:
    """Sum a chunk with torch's operators, where the native kernel cannot be used."""
    bits, (shape, strides, offset) = chunk
    mixed = torch.tensor(signed(key + offset * _GOLDEN), device=bits.device)
    for size, stride in zip(shape, strides, strict=True):
        steps = torch.arange(size, device=bits.device).mul_(signed(stride * _GOLDEN))
        mixed = mixed.unsqueeze(-1) + steps
    _fold(mixed, 30).mul_(signed(_FIRST)).bitwise_xor_(bits)
    _fold(mixed, 30).mul_(signed(_FIRST))
    _fold(mixed, 27).mul_(signed(_SECOND))
    return int(_fold(mixed, 31).sum())


def _fold(words: torch.Tensor, shift: int) -> torch.Tensor:
    """Compute `words ^= words >> shift` in place, as if the words were unsigned."""
    return words.bitwise_xor_((words >> shift).bitwise_and_((1 << 64 - shift) - 1))
