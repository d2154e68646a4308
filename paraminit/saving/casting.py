"""Cast the saved tensors to the `dtype=` that was passed to `save`."""

import contextlib
import math
import re
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from paraminit.base.boxes import Region, parts_of, shape_of
from paraminit.base.source import Source
from paraminit.context.keep_fp32 import float32_patterns
from paraminit.modules.holdings import registered, walk

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_BUFFER_BYTES = 4 << 20
_spare_buffers: list[torch.Tensor] = []


class Cast(Source):
    """The values of `source` in another dtype. A value that would become infinite is an error."""

    def __init__(self, name: str, source: Source, dtype: torch.dtype) -> None:
        self.name, self.source, self.shape, self.dtype = name, source, source.shape, dtype
        self._may_overflow = torch.finfo(dtype).max < torch.finfo(source.dtype).max

    def read(self, region: Region, out: torch.Tensor) -> None:
        for part, within in parts_of(region, _BUFFER_BYTES // self.source.dtype.itemsize):
            with _buffer(shape_of(part), self.source.dtype) as before:
                self.source.read(part, before)
                self._convert(before, out[within])

    def _convert(self, before: torch.Tensor, out: torch.Tensor) -> None:
        values = out.copy_(before) if out.dtype == self.dtype else before.to(self.dtype)
        if self._may_overflow and not _is_finite(values):
            if (lost := before[values.isinf() & before.isfinite()]).numel():
                raise ValueError(
                    f"{self.name} holds {lost[0].item():g}, which {self.dtype} would turn into "
                    "infinity. Save it in a dtype with a wider range, or in its own."
                )
        if values is not out:
            out.copy_(values)


@contextlib.contextmanager
def _buffer(shape: Sequence[int], dtype: torch.dtype) -> Iterator[torch.Tensor]:
    """Lend a reusable buffer. Thousands of short-lived tensors would fragment the heap."""
    try:
        memory = _spare_buffers.pop()
    except IndexError:
        memory = torch.empty(_BUFFER_BYTES, dtype=torch.uint8, device="cpu")
    yield memory.view(dtype)[: math.prod(shape)].view(shape)
    _spare_buffers.append(memory)


def cast(name: str, source: Source, dtype: torch.dtype | None) -> Source:
    """Return `source` cast to `dtype`, or unchanged if it is not a float of at least 16 bits.

    8-bit floats are codes that belong with a scale, so they keep their dtype.
    """
    original = source.dtype
    if (
        dtype is None
        or dtype == original
        or not original.is_floating_point
        or original.itemsize == 1
    ):
        return source
    return Cast(name, source, dtype)


def kept_in_float32(model: nn.Module, dtype: torch.dtype | None) -> set[int]:
    """Return the ids of the tensors that `from_pretrained(dtype=dtype)` would load in float32."""
    ids: set[int] = set()
    if dtype is None or dtype.itemsize >= 4:
        return ids
    for _, module in walk(model):
        if patterns := "|".join(float32_patterns(module, dtype)):
            holdings = registered(walk(module, every_name=True))
            ids.update(
                id(holding.tensor) for holding in holdings if re.search(patterns, holding.name)
            )
    return ids


def _is_finite(values: torch.Tensor) -> bool:
    """Return whether all values are finite, in one pass and without a full-size temporary."""
    return all(end.isfinite() for end in values.aminmax())
