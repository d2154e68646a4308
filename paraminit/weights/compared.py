"""Compare checkpoint tensors with one another, bit for bit and a few rows at a time."""

import torch

from paraminit._compat import torch_ops
from paraminit.base.boxes import Region, relative, steps, whole
from paraminit.base.raw import as_bytes
from paraminit.base.source import Source
from paraminit.errors import WeightsError
from paraminit.weights.codes import read_box
from paraminit.weights.identity import Derived, sample


def common_dtype(first: Source | torch.Tensor, second: Source | torch.Tensor) -> torch.dtype:
    """Return the narrower dtype to compare in: one tensor may be the other's rounded copy."""
    return min(first.dtype, second.dtype, key=lambda dtype: dtype.itemsize)


def have_equal_values(first: Source, second: Source, dtype: torch.dtype) -> bool:
    """Return whether two sources are equal in `dtype`. This reads up to the first difference."""
    with torch_ops.plain_torch():
        return first.shape == second.shape and all(
            _have_equal_bits(read_box(first, box, dtype), read_box(second, box, dtype))
            for box in steps(whole(first.shape))
        )


class Compared(Derived):
    """A source that reads the first of several `copies`, and raises if another copy differs.

    The copies are compared in the dtype `common`, and `complaint` is the error's message. Only the
    region that is read is checked. So each rank compares its shard, and together they compare all.
    """

    def __init__(self, copies: list[Source], common: torch.dtype, complaint: str) -> None:
        super().__init__(*copies)
        self.shape, self.dtype = copies[0].shape, copies[0].dtype
        self._common, self._complaint = common, complaint

    @property
    def place(self) -> object:
        places = [source.place for source in self.inputs]
        return places if all(places) else None

    def read(self, region: Region, out: torch.Tensor) -> None:
        first, *others = self.inputs
        with torch_ops.plain_torch():
            for box in steps(region):
                values = read_box(first, box, self.dtype)
                common = values.to(self._common)
                for other in others:
                    if not _have_equal_bits(common, read_box(other, box, self._common)):
                        raise WeightsError(self._complaint)
                out[relative(box, region)].copy_(values)


class Unreadable(Source):
    """A tensor whose saved parts do not join. That is an error only if the tensor is read."""

    def __init__(self, complaint: str) -> None:
        self.shape, self.dtype, self._complaint = torch.Size([1]), torch.float32, complaint

    def read(self, region: Region, out: torch.Tensor) -> None:
        raise WeightsError(self._complaint)


def check_sample(source: Source) -> None:
    """Read a sample, so that a `Compared` or `Unreadable` source raises its error now.

    Call this before reporting a wrong shape: copies that differ may be shards of a larger tensor.
    """
    if isinstance(source, Compared | Unreadable):
        sample(source)


def _have_equal_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Compare the tensors as bytes, so that NaN equals NaN."""
    return torch.equal(as_bytes(first.contiguous()), as_bytes(second.contiguous()))
