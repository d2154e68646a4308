"""How one weight is stored."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paraminit import tape
from paraminit.precision.upcasting import codec, sharded
from paraminit.precision.upcasting.channels import Channels
from paraminit.precision.upcasting.sources import Codes, Scales


@dataclass(eq=False)
class Format:
    """What a weight's bytes mean. Tied weights share one."""

    channels: Channels
    storage: torch.dtype
    compute: torch.dtype
    original: torch.dtype
    """The dtype that the weight had. New values pass through it, as they would in a stock layer."""
    scaled: bool
    attributes: dict[str, Any] = field(default_factory=dict)
    """What others had put on the parameter."""
    restored: nn.Parameter | None = None
    """The parameter that took its place when the cast was removed."""

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.channels.shape)

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.storage.itemsize + self.scaled * self.channels.count

    def sources(self, values: tape.Source) -> list[tape.Source]:
        """The codes and any scales of `values`."""
        if not self.scaled:
            return [Codes(values, self.original, self.storage, None)]
        scales = Scales(values, self.original, self.storage, self.channels)
        return [Codes(values, self.original, self.storage, scales), scales]


class Bytes(NamedTuple):
    """A stored weight: its parameters as they stand, whole or sharded."""

    format: Format
    codes: Tensor
    scales: Tensor | None = None

    @classmethod
    def encode(cls, format: Format, values: Tensor) -> "Bytes":
        """The codes are laid out as `values` is. Every rank gets all the scales."""
        if tape.is_pending(values):
            sources = format.sources(tape.recording(values))
            return cls(format, *[tape.from_source(source, values.device) for source in sources])
        values = values.detach().to(format.original)
        scales = own = None
        if format.scaled:
            scales = sharded.find_scales(format.channels, values, format.storage)
            own = sharded.local_scales(format.channels, values, scales)
        codes = codec.encode(sharded.local(values), own, format.storage)
        shape = codec.codes_shape(format.shape, format.storage)
        return cls(format, sharded.wrap(codes, values, shape), scales)

    @property
    def tensors(self) -> list[Tensor]:
        return [self.codes] if self.scales is None else [self.codes, self.scales]

    def local_scales(self) -> Tensor | None:
        if self.scales is None:
            return None
        return sharded.local_scales(self.format.channels, self.codes, self.scales)

    def decode_local(self, dtype: torch.dtype) -> Tensor:
        codes = sharded.local(self.codes)
        return codec.decode(codes, self.local_scales(), self.format.storage, dtype)

    def decode(self, dtype: torch.dtype) -> Tensor:
        return sharded.wrap(self.decode_local(dtype), self.codes, self.format.shape)


@dataclass(frozen=True)
class StoredWeight:
    """An entry of a module's `_paraminit_stored`: a state_dict key and the parameters behind it."""

    name: str
    format: Format

    @property
    def shape(self) -> torch.Size:
        return self.format.shape

    @property
    def parameter_names(self) -> list[str]:
        codes, scales = f"{self.name}_codes", f"{self.name}_scales"
        return [codes, scales] if self.format.scaled else [codes]

    def bytes_in(self, module: nn.Module) -> Bytes:
        return Bytes(self.format, *[getattr(module, name) for name in self.parameter_names])

    def encode(self, source: tape.Source) -> dict[str, tape.Source]:
        """Sources for the module's parameters, by name, from a source of the weight's values."""
        return dict(zip(self.parameter_names, self.format.sources(source), strict=True))
