"""Read this rank's part of the state into memory that the optimizer does not see until `commit`.

A new optimizer has no moments yet, so they are read straight into new tensors on the device. Values
for memory that already exists, such as master weights, wait on the CPU.
"""

from typing import Any

import torch

from paraminit import tape
from paraminit.base.boxes import whole
from paraminit.base.source import Source
from paraminit.ranks.dtensor import local
from paraminit.resuming import settings
from paraminit.resuming.matching import Assignment
from paraminit.resuming.own_format import LocalPart
from paraminit.resuming.placements import as_dtensor
from paraminit.resuming.saved import COUNTERS, State, is_source, map_leaves
from paraminit.resuming.slots import Member, Slot


class StagedState:
    """State that waits for `commit`.

    Add to it inside a `tape.replaying` block. The reads are complete only when that block ends.
    """

    def __init__(self) -> None:
        self._states: list[tuple[Slot, State]] = []
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def add_state(self, assignment: Assignment, weights: dict[str, Source]) -> None:
        """Stage one slot's state.

        `weights` has the saved weights or masters that are being loaded, by name. Only their dtypes
        are used, to choose the moments' dtypes.
        """
        slot, parts, state = assignment.slot, assignment.parts, {}
        if assignment.uncut_state is not None:
            for key, value in assignment.uncut_state.items():
                is_counter = key in COUNTERS
                state[key] = _counter(slot, key, value) if is_counter else _read_all(slot, value)
        # FSDP1 gives no state to a parameter of which this rank holds nothing.
        elif parts and (slot.tensor.numel() or slot.members[0].local_range is None):
            first, saved = parts[0]
            of_weight = weights.get(first.name, first.whole.like).dtype
            for key, value in saved.items():
                if key in COUNTERS or value is None:
                    state[key] = _counter(slot, key, value)
                else:
                    dtype = _moment_dtype(slot, value.dtype, of_weight)
                    state[key] = self._moment(slot, key, dtype, parts)
        self._states.append((slot, state))

    def add_master(self, slot: Slot, member: Member, source: Source) -> None:
        self._read_for_later(slot, member, source, slot.tensor)

    def commit(self) -> None:
        """Copy the waiting values into place, and give each slot its new state."""
        while self._copies:
            memory, values = self._copies.pop()
            memory.copy_(values)
        for slot, state in self._states:
            slot.optimizer.state.pop(slot.tensor, None)
            if state:
                slot.optimizer.state[slot.tensor] = state

    def _moment(
        self, slot: Slot, key: str, dtype: torch.dtype, parts: list[tuple[Member, State]]
    ) -> torch.Tensor:
        """Stage the moment `key`, and return its tensor. A suitable existing tensor is reused."""
        old: Any = slot.state.get(key)
        if slot.is_laid_out_like(old) and old.dtype == dtype and len(parts) == len(slot.members):
            for member, state in parts:
                self._read_for_later(slot, member, state[key], old)
            return old
        new = torch.zeros_like(slot.tensor.detach(), dtype=dtype)
        for member, state in parts:
            for box, memory in slot.shard(member, new).boxes:
                tape.read_source(state[key], box, memory)
        return new

    def _read_for_later(self, slot: Slot, member: Member, source: Source, to: torch.Tensor) -> None:
        """Read the member's regions onto the CPU, for `commit` to copy into `to`."""
        for box, memory in slot.shard(member, to).boxes:
            values = torch.empty(memory.shape, dtype=memory.dtype, device="cpu")
            tape.read_source(source, box, values)
            self._copies.append((memory, values))


def _moment_dtype(slot: Slot, saved: torch.dtype, of_weight: torch.dtype) -> torch.dtype:
    """Return a moment's dtype: its parameter's, unless the optimizer chooses another."""
    if getattr(slot.optimizer, "fp32_optimizer_states", False):
        return torch.float32
    is_known = settings.is_of_torch(slot.optimizer) or settings.is_deepspeed_adam(slot.optimizer)
    return slot.tensor.dtype if is_known or saved == of_weight else saved


def _counter(slot: Slot, key: str, value: Any) -> Any:
    """Convert a saved counter to the type and device that the live optimizer expects.

    torch counts in a tensor, and DeepSpeed's Adams count in an int.
    """
    if value is None:
        return None
    if settings.is_deepspeed_adam(slot.optimizer):
        return int(value)
    is_tensor = isinstance(value, torch.Tensor)
    if not is_tensor:
        is_sparse = isinstance(slot.optimizer, torch.optim.SparseAdam)
        if is_sparse or not settings.is_of_torch(slot.optimizer):
            return value
    options = slot.optimizer.defaults | slot.group
    is_on_device = options.get("fused") or options.get("capturable")
    device = local(slot.tensor).device if is_on_device else "cpu"
    dtype = value.dtype if is_tensor and not is_on_device else torch.float32
    return torch.as_tensor(value).to(device, dtype, copy=True)


def _read_all(slot: Slot, value: Any) -> Any:
    """Return `value` with each source in it read whole, onto the slot's device."""

    def read(leaf: Any) -> Any:
        if isinstance(leaf, LocalPart):
            return as_dtensor(leaf._replace(local=read(leaf.local)), slot.tensor)
        if not is_source(leaf):
            return leaf
        values = torch.empty(leaf.shape, dtype=leaf.dtype, device=local(slot.tensor).device)
        tape.read_source(leaf, whole(leaf.shape), values)
        return values

    return map_leaves(value, read)
