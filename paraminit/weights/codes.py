"""Sources that dequantize a tensor as it is read. A region reads only its codes and scales."""

from collections.abc import Sequence
from math import prod

import torch

from paraminit.base.boxes import Region, relative, shape_of, steps
from paraminit.base.source import Source
from paraminit.weights.identity import Derived

# The values of the 4-bit float E2M1, by code. The codes from 8 on are their negatives.
_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Scaled(Derived):
    """The values `(codes - zeros) * scales`, where each scale covers one quantization `block`.

    The arithmetic is done in `precision`. `scales` and `zeros` have the shape of the grid of
    quantization blocks, perhaps without its trailing dimensions of size 1.
    """

    def __init__(
        self,
        codes: Source,
        scales: Source,
        zeros: Source | None,
        block: Sequence[int],
        precision: torch.dtype,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(codes, scales, *([] if zeros is None else [zeros]))
        self.shape, self.dtype = codes.shape, dtype
        self._block, self._precision = block, precision

    def read(self, region: Region, out: torch.Tensor) -> None:
        codes, scales, *zeros = self.inputs
        for box in steps(region):
            values = read_box(codes, box, self._precision)
            if zeros:
                values -= self._spread(zeros[0], box)
            values *= self._spread(scales, box, is_exponent=scales.dtype == torch.uint8)
            out[relative(box, region)].copy_(values.to(self.dtype).to(out.dtype))

    def _spread(self, grid: Source, box: Region, is_exponent: bool = False) -> torch.Tensor:
        """Return the entry of `grid` for each element of `box`, in a shape that broadcasts."""
        pairs = zip(box, self._block, strict=True)
        cells = tuple(slice(part.start // n, -(-part.stop // n)) for part, n in pairs)
        grid_box = (*cells, *[slice(0, 1)] * len(grid.shape))[: len(grid.shape)]
        values = read_box(grid, grid_box, self._precision).view(shape_of(cells))
        if is_exponent:
            values = (values - 127).exp2()
        for dim, (part, size) in enumerate(zip(box, self._block, strict=True)):
            if values.size(dim) > 1 and size > 1:
                first = part.start % size
                values = values.repeat_interleave(size, dim)
                values = values.narrow(dim, first, part.stop - part.start)
        return values


class Fp4(Derived):
    """Unpacks two 4-bit floats from each byte, the low half first.

    The last `dims` dimensions of the packed tensor are merged into one.
    """

    dtype = torch.float32

    def __init__(self, packed: Source, dims: int = 1) -> None:
        super().__init__(packed)
        self.shape = torch.Size([*packed.shape[:-dims], 2 * prod(packed.shape[-dims:])])
        self._inner = packed.shape[len(self.shape) :]

    def read(self, region: Region, out: torch.Tensor) -> None:
        (packed,), last, width = self.inputs, region[-1], 2 * prod(self._inner)
        groups = slice(last.start // width, -(-last.stop // width))
        box = (*region[:-1], groups, *(slice(0, size) for size in self._inner))
        numbers = read_box(packed, box, packed.dtype).view(torch.uint8).flatten().int()
        halves = torch.tensor(_FP4, dtype=self.dtype, device="cpu")
        halves = torch.cat([halves, -halves])
        pairs = torch.stack([halves.repeat(16), halves.repeat_interleave(16)], dim=1)
        values = pairs.view(torch.int64).flatten().index_select(0, numbers).view(self.dtype)
        values = values.view(*out.shape[:-1], -1)
        out.copy_(values.narrow(-1, last.start % width, last.stop - last.start))


class Transposed(Derived):
    """A source with the last two dimensions of another source swapped."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        *outer, rows, columns = source.shape
        self.shape, self.dtype = torch.Size([*outer, columns, rows]), source.dtype

    def read(self, region: Region, out: torch.Tensor) -> None:
        self.inputs[0].read((*region[:-2], region[-1], region[-2]), out.mT)


def read_box(source: Source, box: Region, dtype: torch.dtype) -> torch.Tensor:
    """Read `box` of `source` into a new CPU tensor of `dtype`."""
    values = torch.empty(shape_of(box), dtype=dtype, device="cpu")
    source.read(box, values)
    return values
