"""What every format is read into."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from paraminit import tape
from paraminit._compat import torch_tensor
from paraminit.errors import WeightsError
from paraminit.weights.identity import read_sample


@dataclass
class Checkpoint:
    """Sources by name. `label` names it in messages, and `notes` go into the report.

    `quantization` is the `quantization_config` that was saved with it, while it holds codes.
    """

    label: str
    tensors: dict[str, tape.Source]
    notes: list[str] = field(default_factory=list)
    quantization: Mapping[str, Any] = field(default_factory=dict)


def refuse(name: object, cause: str) -> WeightsError:
    return WeightsError(f"Cannot load {name}: {cause}")


class MemoryTensor:
    """The caller's own tensor. A copy would double its memory, so it is watched for changes."""

    def __init__(self, tensor: torch.Tensor, label: str) -> None:
        self.shape, self.dtype, self.label = tensor.shape, tensor.dtype, label
        self.device, self._tensor = tensor.device, tensor.detach()
        self._version, self._sample = torch_tensor.version(tensor), self._sample_now()

    def sample(self) -> bytes:
        return self._sample

    def read(self, region: tape.Region, out: torch.Tensor) -> None:
        # Writes through `.data` leave the version alone. On a device, a sample would stall copies.
        is_changed = self._tensor.is_cpu and self._sample_now() != self._sample
        if is_changed or torch_tensor.version(self._tensor) != self._version:
            raise refuse(
                self.label,
                "one of its tensors was changed after paraminit.load, and before it was read. "
                "Call paraminit.materialize first, or load a copy.",
            )
        self._copy(region, out)

    def _sample_now(self) -> bytes:
        return read_sample(self.shape, self.dtype, self._copy)

    def _copy(self, region: tape.Region, out: torch.Tensor) -> None:
        out.copy_(self._tensor[region])


def from_state_dict(state: Mapping[Any, Any], label: str = "the state dict") -> Checkpoint:
    return Checkpoint(label, {key: _source(key, value, label) for key, value in flatten(state)})


def flatten(state: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors of nested dicts, such as a trainer saves, under dotted names."""
    for key, value in state.items():
        if isinstance(value, torch.Tensor):
            yield f"{prefix}{key}", value
        elif isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")


def is_dense(tensor: torch.Tensor) -> bool:
    is_special = tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested
    return not (is_special or torch_tensor.has_own_dispatch(type(tensor)))


def _source(key: str, tensor: torch.Tensor, label: str) -> tape.Source:
    if tape.is_pending(tensor):
        return tape.recording(tensor)
    tensor = tape.settle(tensor, "weights=") if isinstance(tensor, tape.Placeholder) else tensor
    if tensor.is_meta:
        raise refuse(label, f"{key} is on the meta device, and has no values.")
    if not (is_dense(tensor) or isinstance(tensor, tape.Placeholder)):
        raise refuse(
            label,
            f"{key} is a sharded, sparse or quantized tensor ({type(tensor).__name__}). Pass whole "
            "dense tensors, or save sharded ones with torch.distributed.checkpoint and pass that "
            "folder.",
        )
    return MemoryTensor(tensor, label)
