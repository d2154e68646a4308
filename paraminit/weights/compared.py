"""A tensor that two saves in one folder both hold, and that must be the same in both."""

import torch

from paraminit.errors import WeightsError
from paraminit.tape import Region, Source
from paraminit.weights.boxes import parts_of, shape_of
from paraminit.weights.identity import Derived

_CHUNK = 1 << 20


def common_dtype(first: Source, second: Source) -> torch.dtype:
    """One save may be the other's rounded copy, so they are compared in the narrower dtype."""
    return min(first.dtype, second.dtype, key=lambda each: each.itemsize)


class Compared(Derived):
    """The values of `source`. Whatever is read is checked, so a rank compares only its own part."""

    def __init__(self, source: Source, other: Source, complaint: str) -> None:
        super().__init__(source, other)
        self.shape, self.dtype, self._complaint = source.shape, source.dtype, complaint

    def read(self, region: Region, out: torch.Tensor) -> None:
        source, other = self.parts
        dtype = common_dtype(source, other)
        for part, within in parts_of(region, _CHUNK):
            source.read(part, values := torch.empty(shape_of(part), dtype=self.dtype, device="cpu"))
            other.read(part, others := torch.empty_like(values, dtype=dtype))
            if not _are_equal(values.to(dtype), others):
                raise WeightsError(self._complaint)
            out[within].copy_(values)


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Bit for bit, since NaN is not equal to itself."""
    return torch.equal(first.flatten().view(torch.uint8), second.flatten().view(torch.uint8))
