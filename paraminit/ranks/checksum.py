"""A 64-bit sum over a tensor's elements, each mixed with its place in the whole tensor.

Sums do not care how their terms are grouped, so ranks can add up the parts that they hold.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from paraminit.tape.geometry import View

MODULUS = 1 << 64
_CHUNK = 1 << 16
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# SplitMix64's constants.
_GOLDEN, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


class Placed(NamedTuple):
    """Some of a tensor's values, and the view that finds them in the flattened whole."""

    values: torch.Tensor
    places: View

    @staticmethod
    def whole(tensor: torch.Tensor) -> "Placed":
        return Placed(tensor, View.contiguous(tensor.shape))


def checksum(placed: Placed, key: int = 0) -> int:
    """Any change to one element changes the sum, since each step of the mix can be undone."""
    values = placed.values.detach()
    if values.is_quantized or values.layout != torch.strided:
        values = values.dequantize() if values.is_quantized else values.to_dense()
    if values.is_complex():
        parts = enumerate((values.real, values.imag))
        return sum(checksum(Placed(part, placed.places), key + n) for n, part in parts) % MODULUS
    bits = values.resolve_neg().view(_INTEGERS[values.element_size()])
    return sum(_mixed_sum(chunk, key) for chunk in _chunks(Placed(bits, placed.places))) % MODULUS


def signed(number: int) -> int:
    """The int64 that has the same low 64 bits."""
    return (number + MODULUS // 2) % MODULUS - MODULUS // 2


def _chunks(placed: Placed) -> Iterator[Placed]:
    values, places = placed
    limit = _CHUNK if values.is_cpu else _CHUNK << 6
    if values.numel() <= limit:
        yield placed
        return
    dim = next(dim for dim, size in enumerate(values.shape) if size > 1)
    step = max(limit * values.size(dim) // values.numel(), 1)
    for start in range(0, values.size(dim), step):
        box = (*[slice(None)] * dim, slice(start, min(start + step, values.size(dim))))
        yield from _chunks(Placed(values[box], places.box(box)))


def _mixed_sum(chunk: Placed, key: int) -> int:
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
    """`words ^= words >> shift`, as if unsigned."""
    return words.bitwise_xor_((words >> shift).bitwise_and_((1 << 64 - shift) - 1))
