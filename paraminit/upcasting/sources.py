"""Sources for codes and scales, so that a lazy or loaded weight is stored a few rows at a time.

`Scales` and `Codes` encode the values of another source, and `Decoded` does the reverse. A large
weight never exists whole in its original dtype.
"""

import math
from collections.abc import Iterator
from itertools import zip_longest

import torch
from torch import Tensor

from paraminit.base.boxes import Region
from paraminit.base.source import Source
from paraminit.errors import NotMaterializedError
from paraminit.upcasting import codec
from paraminit.upcasting.channels import Channels

# Elements per read. Each read of a random fill costs a jump in the generator's stream.
READ_STEP = 1 << 22


def _bounded(region: Region, shape: torch.Size) -> Region:
    """Return `region` with an explicit start and stop in each dimension."""
    return tuple(slice(*part.indices(size)[:2]) for part, size in zip(region, shape, strict=True))


def _within(broadcast: Tensor, region: Region) -> Tensor:
    """Index a tensor with `region`, except in the dimensions along which it is broadcast."""
    sizes = broadcast.shape
    return broadcast[tuple(p if n != 1 else slice(1) for p, n in zip(region, sizes, strict=True))]


def _boxes(region: Region) -> Iterator[Region]:
    """Cut `region` by rows into boxes of about `READ_STEP` elements."""
    row_size = math.prod(part.stop - part.start for part in region[1:])
    for rows in codec.row_steps(range(region[0].start, region[0].stop), row_size, READ_STEP):
        yield (rows, *region[1:])


def _read(source: Source, box: Region, dtype: torch.dtype) -> Tensor:
    """Read `box` from `source`. A dimension of size 1, or one that `box` lacks, is read whole."""
    parts = zip_longest(box, source.shape)
    box = tuple(slice(0, size) if part is None or size == 1 else part for part, size in parts)
    out = torch.empty([part.stop - part.start for part in box], dtype=dtype, device="cpu")
    source.read(box, out)
    return out


class _Encoded(Source):
    """The base of the sources that are computed from a source of floating values."""

    is_thread_safe = False  # The scales are cached as the values are read.

    def __init__(self, values: Source, original: torch.dtype, storage: torch.dtype) -> None:
        self.inputs = (values,)
        self.original = original
        self.storage = storage

    def _values(self, region: Region) -> Iterator[tuple[Region, Tensor]]:
        return ((box, _read(self.inputs[0], box, self.original)) for box in _boxes(region))


class Scales(_Encoded):
    """The scale of each channel. Scales are cached once found, and `Codes` uses the same cache."""

    def __init__(
        self,
        values: Source,
        original: torch.dtype,
        storage: torch.dtype,
        channels: Channels,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(values, original, storage)
        self.dtype = dtype
        self.channels = channels
        self.shape = torch.Size([channels.count])
        self._known = bytearray(channels.count)  # 0 means unknown, since no scale is 0.

    def read(self, region: Region, out: Tensor) -> None:
        if out.numel():
            out.copy_(self._find(torch.arange(self.channels.count, device="cpu")[region]))

    def of(self, box: Region, values: Tensor) -> Tensor:
        """Return the scales for the `values` of `box`. Whole channels are not read again."""
        numbers = _within(self.channels.numbers("cpu"), box)
        if self.channels.dim == 0 and values.shape[1:] == self.channels.shape[1:]:
            self._table()[numbers] = codec.find_scales(values, numbers.shape, self.storage)
        return self._find(numbers)

    def _table(self) -> Tensor:
        return torch.frombuffer(self._known, dtype=torch.uint8)

    def _find(self, wanted: Tensor) -> Tensor:
        """Return the scales of the channels `wanted`, and read values for those not yet known."""
        table = self._table()
        missing = wanted[table[wanted] == 0]
        if missing.numel():
            table[missing] = self._scan(missing)[missing]
        return table[wanted]

    def _scan(self, wanted: Tensor) -> Tensor:
        """Return scales by channel, from the smallest box that has the `wanted` channels whole."""
        channels = self.channels
        region = [slice(0, size) for size in channels.shape]
        if channels.dim is not None:
            positions = wanted % channels.shape[channels.dim]
            region[channels.dim] = slice(int(positions.min()), int(positions.max()) + 1)
        channel_scales = torch.zeros(channels.count, dtype=torch.uint8, device="cpu")
        for box, values in self._values(tuple(region)):
            numbers = _within(channels.numbers("cpu"), box)
            scales = codec.find_scales(values, numbers.shape, self.storage)
            channel_scales = channel_scales.maximum(channels.collect(scales, numbers))
        return channel_scales


class Unscaled(Source):
    """The single, constant scale of a weight that is stored by a plain cast."""

    shape = torch.Size([1])

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def read(self, region: Region, out: Tensor) -> None:
        out.fill_(codec.BIAS)


class Codes(_Encoded):
    """The stored bytes of a source of values."""

    dtype = torch.uint8

    def __init__(
        self, values: Source, original: torch.dtype, storage: torch.dtype, scales: Scales | None
    ) -> None:
        super().__init__(values, original, storage)
        self.scales = scales
        self.shape = codec.codes_shape(values.shape, storage)

    def read(self, region: Region, out: Tensor) -> None:
        if not out.numel():
            return
        region, ndim = _bounded(region, self.shape), len(self.inputs[0].shape)
        for box, values in self._values(region[:ndim]):
            scales = None if self.scales is None else self.scales.of(box, values)
            codes = codec.encode(values, scales, self.storage)
            if len(region) > ndim:  # The bytes of a 16-bit code.
                codes = codes[..., region[ndim]]
            out.narrow(0, box[0].start - region[0].start, len(codes)).copy_(codes)


class Decoded(Source):
    """The values of a stored weight that is still lazy. `scales` broadcasts against them."""

    is_thread_safe = False

    def __init__(
        self,
        codes: Source,
        scales: Source | None,
        storage: torch.dtype,
        dtype: torch.dtype,
    ) -> None:
        self.inputs = (codes,) if scales is None else (codes, scales)
        self.shape = codes.shape if storage.itemsize == 1 else codes.shape[:-1]
        self.storage = storage
        self.dtype = dtype

    def read(self, region: Region, out: Tensor) -> None:
        region = _bounded(region, self.shape)
        for box in _boxes(region):
            codes, *scales = (_read(source, box, source.dtype) for source in self.inputs)
            values = codec.decode(codes, scales[0] if scales else None, self.storage, self.dtype)
            out.narrow(0, box[0].start - region[0].start, len(values)).copy_(values)


class Unreachable(Source):
    """Stands for lazy scales that would have to be gathered from other ranks. Reading raises."""

    dtype = torch.float32

    def __init__(self, ndim: int) -> None:
        self.shape = torch.Size([1] * ndim)

    def read(self, region: Region, out: Tensor) -> None:
        raise NotMaterializedError(
            "This stored weight was taken from a lazy model whose ranks share its scales. "
            "Call paraminit.materialize(model) first, and take it again."
        )
