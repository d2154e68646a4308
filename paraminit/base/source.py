"""Sources."""

from typing import Protocol

import torch

from paraminit.base.boxes import Region


class Source(Protocol):
    """Anything that can give a region of a tensor.

    It may name other sources as `inputs`; one without may be read by several threads at once.
    If its values are on a device already, it names that as `device`, and `out` may be on one too.
    If more than its inputs decides its values, it names that as `settings`, which ranks compare.
    """

    @property
    def shape(self) -> torch.Size: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def read(self, region: Region, out: torch.Tensor) -> None:
        """Write the box `region` into `out`, which may have any strides and dtype."""
