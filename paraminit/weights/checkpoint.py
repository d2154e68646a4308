"""`Checkpoint`, which every format is read into, and the way to make one from a state dict."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from paraminit import tape
from paraminit._compat import torch_ops, torch_tensor
from paraminit.base.boxes import Region
from paraminit.base.source import Source
from paraminit.base.views import View
from paraminit.errors import WeightsError
from paraminit.weights import nesting
from paraminit.weights.hashing import BLOCK_BYTES, bytes_of, hash_of
from paraminit.weights.identity import CheckpointTensor, read_sample


@dataclass
class Checkpoint:
    """The tensors of one checkpoint, as sources by key, and what else is known about it.

    Attributes:
        label: The checkpoint's name in messages.
        notes: Remarks about the checkpoint for the report.
        quantization: The saved `quantization_config`. It is emptied when codes are dequantized.
        sections: For a key that was in nested dicts, the prefix that those dicts gave it.
        optimizer: The keys that are an optimizer's state.
        extra_state: Modules' extra state, unless that is a single tensor.
        versions: The metadata that `state_dict()` saved for load hooks, by the module's prefix.
            It is None for a distributed checkpoint, which saves none. The hooks then get the
            model's own metadata, as they do when torch loads that format.
        folder: The folder that the checkpoint was found in, where its config would be.
        adapter: The file of an adapter that lies beside these weights.
        tied: For each name that the file says was left out for a tie, the key that has its values.
        has_inferred_shapes: Whether the shapes were inferred from the ranks' pieces, so that a
            missing file would only make the tensors look smaller.
        may_lack_files: Whether the last rank's file could be missing without any sign of that.
    """

    label: str
    tensors: dict[str, Source]
    notes: list[str] = field(default_factory=list)
    quantization: Mapping[str, Any] = field(default_factory=dict)
    sections: dict[str, str] = field(default_factory=dict)
    optimizer: set[str] = field(default_factory=set)
    extra_state: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, Any] | None = field(default_factory=dict)
    folder: Path | None = None
    adapter: Path | None = None
    tied: dict[str, str] = field(default_factory=dict)
    has_inferred_shapes: bool = False
    may_lack_files: bool = False

    def weights(self) -> dict[str, Source]:
        """Return the tensors that are not an optimizer's state."""
        return {key: source for key, source in self.tensors.items() if key not in self.optimizer}

    def add(self, shard: "Checkpoint") -> None:
        """Merge in another file of the same save. A key that is here already keeps its source."""
        for key, source in shard.tensors.items():
            self.tensors.setdefault(key, source)
        self.notes += shard.notes
        self.sections |= shard.sections
        self.tied |= shard.tied
        self.optimizer |= shard.optimizer
        self.extra_state |= shard.extra_state
        self.versions = (self.versions or {}) | (shard.versions or {})


def load_error(name: object, cause: str) -> WeightsError:
    """Return, for the caller to raise, the error that says why `name` cannot be loaded."""
    return WeightsError(f"Cannot load {name}: {cause}")


def saved_over(name: object) -> WeightsError:
    """Return the error for a checkpoint that was overwritten while it was being opened."""
    return load_error(name, "it was saved over while it was being opened. Load it again.")


class MemoryTensor(CheckpointTensor):
    """A source for a tensor in the caller's memory.

    A copy would double the memory, so the tensor itself is kept, and a read raises if it has
    changed.
    """

    def __init__(self, tensor: torch.Tensor, label: str) -> None:
        self.shape, self.dtype, self.label = tensor.shape, tensor.dtype, label
        self.device, self._tensor = tensor.device, tensor.detach()
        self._version, self._sample = torch_tensor.version(tensor), self._sample_now()
        self._hash: torch.Tensor | None = None

    def watch_all_values(self) -> None:
        """Hash all values, so that `read` notices any change, even a write through `.data`.

        Call this if the user's code will run before the tensor is read.
        """
        with torch_ops.plain_torch():
            if self._hash is None and self._tensor.numel():
                self._tensor = self._tensor.resolve_conj().resolve_neg().contiguous()
                self._hash = hash_of(self._bytes())

    def sample(self) -> bytes:
        return self._sample

    def read(self, region: Region, out: torch.Tensor) -> None:
        if self._has_changed(region):
            raise load_error(
                self.label,
                "one of its tensors was changed after paraminit.load, and before it was read. "
                "Call paraminit.materialize first, or load a copy.",
            )
        self._copy(region, out)

    def _has_changed(self, region: Region) -> bool:
        """Return whether the tensor was written to. With a hash, only `region` is checked.

        A hash overrules torch's version counter, which also counts writes to other views of a
        storage.
        """
        if self._hash is None:
            is_written = torch_tensor.version(self._tensor) != self._version
            # On an accelerator, even reading a sample would stall the copies.
            return is_written or (self._tensor.is_cpu and self._sample_now() != self._sample)
        view, size = View.contiguous(self.shape).box(region), self.dtype.itemsize
        first, last = view.offset * size // BLOCK_BYTES, -(-view.end * size // BLOCK_BYTES)
        with torch_ops.plain_torch():
            now = hash_of(self._bytes()[first * BLOCK_BYTES : last * BLOCK_BYTES])
            return not torch.equal(now, self._hash[first:last])

    def _bytes(self) -> torch.Tensor:
        start = self._tensor.storage_offset() * self.dtype.itemsize
        return bytes_of(self._tensor.untyped_storage())[start : start + self._tensor.nbytes]

    def _sample_now(self) -> bytes:
        return read_sample(self.shape, self.dtype, self._copy)

    def _copy(self, region: Region, out: torch.Tensor) -> None:
        out.copy_(self._tensor[region])


def from_state_dict(state: Mapping[Any, Any], label: str = "the state dict") -> Checkpoint:
    def source_of(key: str, value: Any) -> Source | None:
        return _source(key, value, label) if isinstance(value, torch.Tensor) else None

    checkpoint = from_leaves(label, nesting.leaves(state), source_of)
    checkpoint.versions = nesting.versions(state)
    return checkpoint


def from_leaves(
    label: str,
    leaves: Mapping[nesting.KeyPath, Any],
    source_of: Callable[[str, Any], Source | None],
) -> Checkpoint:
    """Make a checkpoint from the leaves of nested dicts, as trainers save, with dotted keys.

    `source_of(key, value)` must return None for a value that is not a tensor.
    """
    checkpoint, of_optimizers = Checkpoint(label, {}), nesting.of_optimizers(leaves)
    first_places: dict[str, nesting.KeyPath] = {}
    for own_place, value in leaves.items():
        key = ".".join(own_place)
        place = first_places.setdefault(key, own_place)
        if (source := source_of(key, value)) is not None:
            # A dotted key and nested ones can spell one name. The later tensor is then listed
            # beside the first, so that it counts as unused wherever the first is loaded.
            while key in checkpoint.tensors:
                key += nesting.AGAIN
            checkpoint.tensors[key] = source
            if place in of_optimizers:
                checkpoint.optimizer.add(key)
        elif nesting.is_extra_state(key):
            checkpoint.extra_state[key] = value
        else:
            continue
        if len(place) > 1:
            checkpoint.sections[key] = nesting.prefix_of(place[:-1])
    return checkpoint


def is_dense(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` is an ordinary strided tensor, with no dispatch of its own."""
    is_special = tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested
    return not (is_special or torch_tensor.has_own_dispatch(type(tensor)))


def _source(key: str, tensor: torch.Tensor, label: str) -> Source:
    """Return a source for a state dict's tensor. A lazy tensor stays lazy."""
    if tape.is_pending(tensor):
        return tape.source_of(tensor)
    tensor = tape.settle(tensor, "weights=") if isinstance(tensor, tape.Placeholder) else tensor
    if tensor.is_meta:
        raise load_error(label, f"{key} is on the meta device, and has no values.")
    if not (is_dense(tensor) or isinstance(tensor, tape.Placeholder)):
        raise load_error(
            label,
            f"{key} is a sharded, sparse or quantized tensor ({type(tensor).__name__}). Pass whole "
            "dense tensors, or save sharded ones with torch.distributed.checkpoint and pass that "
            "folder.",
        )
    return MemoryTensor(tensor, label)
