"""Keep the value that each adopted parameter's partition is to be made from.

Under `zero.Init`, neither a cast of an empty parameter nor a write to it changes its partition. So
each parameter's value is kept in a `Note` when the model is loaded, and the partition is made from
that value. Only in a script that would have failed under `zero.Init` (empty_calls.py) do the writes
reach the partitions.
"""

import contextlib
import dataclasses
import weakref

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from paraminit import tape
from paraminit._compat import zero
from paraminit._compat.zero_partitions import Partitions
from paraminit.base.boxes import whole
from paraminit.integrations.trainers import handover
from paraminit.integrations.trainers.zero3.script_state import Trial
from paraminit.ranks.checksum import Placed, checksum
from paraminit.tape.provenance import is_cast_of
from paraminit.tape.tensor.placeholder import ASSIGNED

_WRITE_IS_KEPT = "Writes outside GatheredParameters took effect, since zero.Init would have failed."
_WRITE_IS_LOST = (
    "Writes to parameters such as {} are lost, as under zero.Init. "
    "Make them under GatheredParameters, with a modifier_rank."
)
_NO_SUCH_WRITE = (
    "Under ZeRO-3 such a write either fails or is lost. Remove it, or make it under "
    "deepspeed.zero.GatheredParameters(parameter, modifier_rank=0)."
)


@dataclasses.dataclass
class Note:
    """The record of an adopted parameter, which is kept until an engine has the parameter."""

    name: str
    value: torch.Tensor
    """The whole value to partition. After `settle` it is empty, and gives only the dtype."""
    number: int
    """The `ds_id`. Ranks gather in this order, whatever the order in which they partitioned."""
    partitions: Partitions
    model: weakref.ref[nn.Module]
    trial: Trial
    checksum: int | None = None
    """The checksum of this rank's partition at the time when it was made from a lazy `value`."""
    is_settled: bool = False
    """Whether all ranks have partitions, and those are the only copy of its values."""

    def describes(self, parameter: torch.Tensor) -> bool:
        """Return whether the partition still matches `value`, as far as this rank can tell."""
        return self.checksum is not None and self.checksum == checksum_of(parameter)

    def settle(self) -> None:
        """Drop `value`, because the partitions are now the only copy of the parameter's values."""
        self.value = torch.empty(0, dtype=self.value.dtype, device="cpu")
        self.checksum, self.is_settled = None, True


# The `Note` of each adopted parameter.
notes = WeakIdKeyDictionary()


def checksum_of(parameter: torch.Tensor) -> int | None:
    """Return the checksum of this rank's partition, or None if the partition is quantized."""
    with contextlib.suppress(ValueError), zero.local_partition("", parameter) as (values, _, _):
        return checksum(Placed.whole(values))
    return None


def value_of(parameter: torch.Tensor) -> torch.Tensor:
    """Return the whole value that the partition is to be made from, and keep it in the note.

    That is the noted value, unless the script needs whole tensors and has written to the parameter.
    Raise for a write whose plain effect is unknown.
    """
    note = notes[parameter]
    _refuse_write_to_a_copy(note)
    if zero.has_partition(parameter):
        return note.value
    is_lazy = tape.is_pending(parameter) and tape.is_pending(note.value)
    if is_lazy and is_cast_of(tape.source_of(note.value).ref, tape.source_of(parameter).ref):
        return note.value
    if not (note.trial.needs_whole and parameter.numel()):
        if is_lazy or not _has_noted_values(parameter, note.value):
            _refuse_unseen_write(parameter, note)
            _add_remark(note, _WRITE_IS_LOST)
        return note.value
    if is_lazy:
        _add_remark(note, _WRITE_IS_KEPT)
    dtype = note.value.dtype if parameter.is_floating_point() else parameter.dtype
    value = parameter.data.to(dtype)
    note.value = tape.bound_copy(value, value.device) if tape.is_pending(value) else value
    tape.keep_lazy(note.value)
    return note.value


def _refuse_write_to_a_copy(note: Note) -> None:
    """Raise if the script has written to a copy that it got as the parameter's memory."""
    for loan in note.trial.loans.get(note.name, ()):
        if loan.was_written():
            raise RuntimeError(
                f"{loan.site} took the memory of {note.name}, which was then changed outside "
                f"GatheredParameters. {_NO_SUCH_WRITE}"
            )


def _refuse_unseen_write(parameter: torch.Tensor, note: Note) -> None:
    """Raise if the changed `parameter` had been filled early.

    A write to a filled tensor is not tried on an empty tensor, so its plain effect is unknown.
    """
    why = None if tape.is_pending(parameter) else tape.why_early(parameter)
    if why is not None and not why.startswith(ASSIGNED):
        raise RuntimeError(
            f"{note.name} was filled for {why}, and then changed outside GatheredParameters. "
            + _NO_SUCH_WRITE
        )


def _has_noted_values(parameter: torch.Tensor, noted: torch.Tensor) -> bool:
    """Return whether a parameter that was filled early has the noted values, or a cast of them."""
    if tape.is_pending(noted):
        recording, noted = tape.source_of(noted), torch.empty(noted.shape, dtype=noted.dtype)
        recording.read(whole(noted.shape), noted)
    return torch.equal(parameter.data.cpu(), noted.to("cpu", parameter.dtype))


def _add_remark(note: Note, remark: str) -> None:
    """Add `remark` to the model's log line, once. Only the first parameter is named there."""
    if (model := note.model()) is not None:
        remarks = handover.cost_of(model).notes
        if not any(earlier.startswith(remark.partition("{}")[0]) for earlier in remarks):
            remarks.append(remark.format(note.name))
