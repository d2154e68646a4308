"""`Source`: the interface for reading any region of a tensor from a file, a tape or a formula."""

import math
from collections.abc import Iterable

import torch

from paraminit.base.boxes import Region, overlap, relative, shape_of


class Source:
    """The values of one tensor, which can be read by region.

    A subclass sets `shape` and `dtype`, implements `read`, and overrides what else applies.
    """

    shape: torch.Size
    dtype: torch.dtype

    inputs: tuple["Source", ...] = ()
    """The sources that this one is computed from."""

    settings: object = None
    """Whatever decides the values besides the inputs. Ranks compare its `repr`."""

    device: torch.device = torch.device("cpu")
    """The device of the values. Only a source on an accelerator is asked to write to device memory.
    """

    label: str | None = None
    """The source's name in the report and in errors, such as its file's name."""

    slow_path: str | None = None
    """For the report: why the whole tensor had to be in memory."""

    def read(self, region: Region, out: torch.Tensor) -> None:
        """Write the box `region` into `out`, which may have any strides and dtype."""
        raise NotImplementedError

    @property
    def is_thread_safe(self) -> bool:
        """Whether worker threads may call `read`, several at once."""
        return all(source.is_thread_safe for source in self.inputs)

    @property
    def place(self) -> object:
        """Where the saved values lie, or None. Sources with equal places read the same bytes.

        Places can be compared between processes.
        """
        return None


def read_overlaps(parts: Iterable[tuple[Region, Source]], region: Region, out: torch.Tensor) -> int:
    """Fill `out`, which stands for `region`, from sources that each have one box of the tensor.

    Returns the number of elements that were read.
    """
    count = 0
    for box, source in parts:
        if (shared := overlap(region, box)) is not None:
            source.read(relative(shared, box), out[relative(shared, region)])
            count += math.prod(shape_of(shared))
    return count
