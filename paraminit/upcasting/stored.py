"""Define how one weight is stored: as a parameter of scales and a parameter of codes.

The scales are whole numbers below 256, which every compute dtype represents exactly. The scales
parameter has the compute dtype and comes first. So whatever casts the model (`module.to`, FSDP2's
mixed precision, DeepSpeed) sets the compute dtype, and code that reads the dtype of a model's first
parameter gets it. For the same reason, an unscaled weight still has one scale, which is never read.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paraminit import engines, tape
from paraminit._compat import torch_module
from paraminit.base.source import Source
from paraminit.ranks.dtensor import is_dtensor
from paraminit.upcasting import codec, sharded
from paraminit.upcasting.channels import Channels
from paraminit.upcasting.sources import Codes, Decoded, Scales, Unreachable, Unscaled


def parameter_names(name: str) -> list[str]:
    return [f"{name}_scales", f"{name}_codes"]


@dataclass(eq=False)
class Format:
    """How to interpret a weight's scales and codes. Tied weights share one format."""

    channels: Channels
    storage: torch.dtype
    original: torch.dtype
    """The dtype that the weight had. New values pass through it, as they would in a stock layer."""
    scaled: bool
    attributes: dict[str, Any] = field(default_factory=dict)
    """The attributes that other libraries had set on the original parameter."""
    restored: nn.Parameter | None = None
    """The parameter that replaced the stored weight when the hook was removed."""
    ticket: Tensor | None = None
    """While copies of the weight are watched, the id with which compiled code checks them."""
    on_load: Callable[["Format"], None] | None = None
    """While copies of the weight are watched, the callback for when `paraminit.load` fills it."""

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the fields about watched copies: a copy of the model has no state dict yet."""
        return {k: value for k, value in vars(self).items() if k not in ("ticket", "on_load")}

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.channels.shape)

    def nbytes(self, compute: torch.dtype) -> int:
        scales = self.channels.count if self.scaled else 1
        return scales * compute.itemsize + self.shape.numel() * self.storage.itemsize

    def sources(self, values: Source, compute: torch.dtype) -> list[Source]:
        """Return the sources of the scales and of the codes for `values`."""
        if not self.scaled:
            return [Unscaled(compute), Codes(values, self.original, self.storage, None)]
        scales = Scales(values, self.original, self.storage, self.channels, compute)
        return [scales, Codes(values, self.original, self.storage, scales)]


class Bytes(NamedTuple):
    """A stored weight's format with its current parameters, which may be whole or sharded."""

    format: Format
    scales: Tensor
    codes: Tensor

    @classmethod
    def encode(cls, format: Format, values: Tensor, compute: torch.dtype) -> "Bytes":
        """Encode `values`. The codes are sharded as `values` is, and every rank gets all scales.

        Lazy values give lazy scales and codes. All ranks that share `values` must call it.
        """
        if tape.is_pending(values):
            sources = format.sources(tape.source_of(values), compute)
            return cls(format, *[tape.from_source(source, values.device) for source in sources])
        values = values.detach().to(format.original)
        scales, local_scales = torch.full((1,), codec.BIAS, device=values.device), None
        if format.scaled:
            scales = sharded.find_scales(format.channels, values, format.storage)
            local_scales = sharded.local_scales(format.channels, values, scales)
        codes = codec.encode(sharded.to_local(values), local_scales, format.storage)
        shape = codec.codes_shape(format.shape, format.storage)
        return cls(format, scales.to(compute), sharded.wrap(codes, values, shape))

    @property
    def tensors(self) -> list[Tensor]:
        return [self.scales, self.codes]

    @property
    def compute(self) -> torch.dtype:
        return self.scales.dtype

    @property
    def is_released(self) -> bool:
        """Whether ZeRO-3 has partitioned the parameters, so that they cannot be read now."""
        return any(engines.owner_of(tensor).is_released(tensor) for tensor in self.tensors)

    def local_scales(self) -> Tensor | None:
        if not self.format.scaled:
            return None
        return sharded.local_scales(self.format.channels, self.codes, self.scales)

    def decode_local(self, dtype: torch.dtype) -> Tensor:
        """Return the values of this rank's shard, as a placeholder if the codes are lazy."""
        codes, storage = sharded.to_local(self.codes), self.format.storage
        if tape.is_pending(codes):
            source = Decoded(tape.source_of(codes), self._lazy_scales(), storage, dtype)
            return tape.from_source(source, codes.device)
        return codec.decode(codes, self.local_scales(), storage, dtype)

    def _lazy_scales(self) -> Source | None:
        format = self.format
        if not format.scaled:
            return None
        if is_dtensor(self.scales) and not sharded.holds_whole_channels(
            format.channels, self.codes, self.scales
        ):
            return Unreachable(len(format.shape))
        return tape.source_of(sharded.local_scales(format.channels, self.codes, self.scales))

    def decode(self, dtype: torch.dtype) -> Tensor:
        """Return the weight's values, as a DTensor if the codes are one."""
        return sharded.wrap(self.decode_local(dtype), self.codes, self.format.shape)


@dataclass(frozen=True)
class StoredWeight:
    """A stored weight's name in one module, and its format.

    This implements the `Encoding` protocol of modules/stored.py, which the loader uses.
    """

    name: str
    format: Format

    @property
    def shape(self) -> torch.Size:
        return self.format.shape

    @property
    def parameter_names(self) -> list[str]:
        return parameter_names(self.name)

    def bytes_in(self, module: nn.Module) -> Bytes:
        return Bytes(self.format, *[getattr(module, name) for name in self.parameter_names])

    def compute_in(self, module: nn.Module) -> torch.dtype:
        """Return the weight's compute dtype in `module`."""
        return torch_module.parameter_without_gather(module, self.parameter_names[0]).dtype

    def accept_writes(self) -> None:
        """Record that the weight was loaded, so earlier writes to its copies are not lost."""
        if self.format.on_load:
            self.format.on_load(self.format)

    def encode(self, source: Source) -> dict[str, Source]:
        """Return the sources of the scales and codes for `source`, by parameter name."""
        sources = self.format.sources(source, torch.float32)
        return dict(zip(self.parameter_names, sources, strict=True))
