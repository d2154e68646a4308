"""bitsandbytes' 4-bit quantization, replayed by region.

The quantizer cuts the flattened weight into quantization blocks, which is what "block" means in
this file. It gives each block a scale, and packs two codes into a byte. No block depends on
another, so a region of the codes needs only the blocks that it touches. These blocks go through
bitsandbytes' own operator, on the device that the plain code would use.

Every rank needs all the scales. A scale that is computed along with codes is cached, and ranks may
exchange their cached scales (fill/scales.py). A missing scale is computed when it is read.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch

from paraminit.base.boxes import Region
from paraminit.base.source import Source

CHUNK = 1 << 20
"""How many elements are quantized at a time. This is a multiple of every block size."""
UNKNOWN = -1
"""Marks a scale that is not computed yet. The bits of a real scale are never negative."""
Quantizer = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


class Scales(Source):
    """The float32 scale of each block of the flat `values`."""

    is_thread_safe = False  # the scales are collected as the blocks are read
    dtype = torch.float32

    def __init__(self, values: Source, block: int, quantize: Quantizer, settings: object) -> None:
        """`quantize` returns packed bytes and scales. `settings` is whatever else decides them."""
        self.inputs, self.settings = (values,), settings
        self.block, self._quantize = block, quantize
        self.shape = torch.Size([math.ceil(values.shape[0] / block)])
        self._known: dict[int, np.ndarray] = {}
        """Runs of consecutive scales, as int32 bits, keyed by the index of their first block."""

    def read(self, region: Region, out: torch.Tensor) -> None:
        (blocks,) = region
        bits = self.known_bits()
        unknown = np.flatnonzero(np.diff(bits[blocks] == UNKNOWN, prepend=False, append=False))
        for first, end in (unknown + blocks.start).reshape(-1, 2).tolist():
            for start, _ in self.quantized(first, end):
                bits[start : start + len(self._known[start])] = self._known[start]
        out.copy_(torch.from_numpy(bits[blocks]).view(self.dtype))

    def quantized(self, first: int, end: int) -> Iterator[tuple[int, torch.Tensor]]:
        """Quantize the blocks [first, end) in chunks, and cache their scales.

        Yields the index of each chunk's first block, and the chunk's packed bytes.
        """
        (values,), step = self.inputs, CHUNK // self.block
        for start in range(first, end, step):
            low, high = start * self.block, min(start + step, end) * self.block
            high = min(high, values.shape[0])
            chunk = torch.empty(high - low, dtype=values.dtype, device="cpu")
            values.read((slice(low, high),), chunk)
            packed, scales = self._quantize(chunk)
            if len(scales) > len(self._known.get(start, ())):
                self._known[start] = scales.cpu().view(torch.int32).numpy()
            yield start, packed.view(-1)

    def known_bits(self) -> np.ndarray:
        """Return the bits of every scale, with `UNKNOWN` for the scales that are not cached."""
        bits = np.full(self.shape[0], UNKNOWN, np.int32)
        for start, run in self._known.items():
            bits[start : start + len(run)] = run
        return bits

    @property
    def is_known(self) -> bool:
        return bool((self.known_bits() != UNKNOWN).all())

    def learn(self, bits: np.ndarray) -> None:
        """Replace the cache with `bits` from another rank, which include this rank's scales."""
        edges = np.flatnonzero(np.diff(bits != UNKNOWN, prepend=False, append=False))
        self._known = {first: bits[first:end] for first, end in edges.reshape(-1, 2).tolist()}

    def forget(self) -> None:
        """Free the cache, once the scales have been written to their tensors."""
        self._known = {}


class Codes(Source):
    """The packed bytes as a flat tensor of `dtype`, which is bitsandbytes' `quant_storage`."""

    is_thread_safe = False  # the scales are collected as the blocks are read

    def __init__(self, scales: Scales, dtype: torch.dtype) -> None:
        self.inputs, self.settings = scales.inputs, scales.settings
        self.dtype, self._scales = dtype, scales
        self.shape = torch.Size([math.ceil(self.inputs[0].shape[0] / 2) // dtype.itemsize])

    def read(self, region: Region, out: torch.Tensor) -> None:
        (elements,), size = region, self.dtype.itemsize
        first, end, per_block = elements.start * size, elements.stop * size, self._scales.block // 2
        for block, packed in self._scales.quantized(first // per_block, math.ceil(end / per_block)):
            start = block * per_block
            low, high = max(first, start), min(end, start + len(packed))
            wanted = packed[low - start : high - start].view(self.dtype)
            out[(low - first) // size : (high - first) // size].copy_(wanted)
