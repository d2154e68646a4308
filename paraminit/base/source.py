"""A source gives any region of one tensor: a file's, a recording's, or one that is computed."""

import math
from collections.abc import Iterable

import torch

from paraminit.base.boxes import Region, overlap, relative, shape_of


class Source:
    """A subclass sets `shape` and `dtype`, implements `read`, and overrides what else applies."""

    shape: torch.Size
    dtype: torch.dtype

    inputs: tuple["Source", ...] = ()
    """The sources that this one is computed from."""

    settings: object = None
    """Whatever decides the values besides the inputs. Ranks compare its `repr`."""

    device: torch.device = torch.device("cpu")
    """Where the values are. Only a source on an accelerator is asked to write to one."""

    label: str | None = None
    """What the report and errors call the source, such as its file's name."""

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
        """Where the bytes lie, or None. Two processes that agree on it read the same bytes."""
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
