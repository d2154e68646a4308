"""Define which elements of a weight share a scale."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from paraminit.introspection import is_transformers_conv1d


@dataclass(frozen=True)
class Channels:
    """The output channels of a weight."""

    shape: tuple[int, ...]
    dim: int | None
    """The dimension that indexes the channels. It is None for a vector, which is one channel."""
    groups: int = 1
    """A transposed convolution has separate channels for each group of rows."""

    @classmethod
    def of(cls, module: nn.Module, name: str, shape: tuple[int, ...]) -> "Channels":
        """Return the channels of the parameter `name` of `module`, which has this `shape`."""
        if len(shape) == 1:
            return cls(shape, None)
        if name == "weight" and is_transformers_conv1d(module):
            return cls(shape, 1)
        if name == "weight" and isinstance(
            module, nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d
        ):
            return cls(shape, 1, module.groups)
        return cls(shape, 0)

    @property
    def count(self) -> int:
        return 1 if self.dim is None else self.groups * self.shape[self.dim]

    def spread(self, vector: Tensor) -> Tensor:
        """Reshape a vector with one value for each channel to broadcast against the weight."""
        shape = [-1 if dim == self.dim else 1 for dim in range(len(self.shape))]
        if self.groups == 1:
            return vector.view(shape)
        shape[0] = self.groups
        return vector.view(shape).repeat_interleave(self.shape[0] // self.groups, dim=0)

    def numbers(self, device: torch.device | str) -> Tensor:
        """Return each element's channel number, as a tensor that broadcasts against the weight."""
        return self.spread(torch.arange(self.count, device=device))

    def collect(self, scales: Tensor, numbers: Tensor) -> Tensor:
        """Return each channel's greatest scale, or 0. `numbers` has the channel of each scale."""
        vector = scales.new_zeros(self.count)
        return vector.scatter_reduce_(0, numbers.flatten(), scales.flatten(), "amax")
