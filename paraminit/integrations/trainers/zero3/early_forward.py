"""Let a model that is meant for ZeRO-3 run before the engine has it.

Such a forward pass fails under `zero.Init`. Here the model is made whole, on the device of its
inputs, and is partitioned again when the engine starts. A partitioned parameter that still has its
loaded value is read again, which one rank can do alone. A parameter that the script has changed
exists only in the ranks' partitions, so all ranks have to gather it.
"""

import collections
import datetime
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn

from paraminit import tape
from paraminit._compat import zero
from paraminit.base.boxes import whole
from paraminit.base.digests import short_hash
from paraminit.errors import RankMismatchError
from paraminit.integrations.trainers import handover
from paraminit.integrations.trainers.zero3 import emulation, noted_values
from paraminit.managed import laziness
from paraminit.managed.binding import bind
from paraminit.modules.holdings import registered, unregistered, walk
from paraminit.ranks import devices, peers

# How long a rank waits for the others to run the model too.
PATIENCE = datetime.timedelta(minutes=5)
# How often the ranks have met for each set of parameters, so that each meeting has new store keys.
_meetings: collections.Counter[int] = collections.Counter()


def prepare_to_run(module: nn.Module, model: nn.Module, inputs: Sequence[torch.Tensor]) -> None:
    """Give `module` the values that it needs to run on `inputs`.

    `module` is a part of `model`, which is adopted.
    """
    if not any(map(_would_be_empty, module.parameters())):  # as under `GatheredParameters`
        if laziness.is_lazy(module) or handover.is_recorded([module]):
            emulation.fill_beside_partitions(module)
            emulation.guard_all(module)  # it may run again when the parameters have been released
        return
    device = inputs[0].device if inputs else devices.CPU
    released = list(filter(_is_released, model.parameters()))
    _undo_partitions(released, device)
    # Restore the parameters to which the script has assigned an empty tensor.
    emulation.undo_casts(p for p in model.parameters() if not p.numel())
    emulation.need_whole(model)
    movable = (
        holding for holding in registered(walk(model)) if not zero.has_partition(holding.tensor)
    )
    bind(((holding, device) for holding in movable), unregistered(walk(model)))
    why = "it ran before a trainer took it"
    if released and not laziness.is_lazy(model):  # for a lazy model, `fill_whole` logs this
        handover.tell_whole(model, f"was made whole, because {why}")
    handover.fill_whole(model, why)
    for submodule in model.modules():
        laziness.unguard(submodule)


def _would_be_empty(parameter: torch.Tensor) -> bool:
    """Return whether `parameter` would be an empty tensor now under `zero.Init`."""
    is_gathered = zero.has_partition(parameter) and not zero.is_released(parameter)
    return parameter in noted_values.notes and not is_gathered


def _is_released(parameter: torch.Tensor) -> bool:
    return zero.has_partition(parameter) and _would_be_empty(parameter)


@torch.inference_mode(False)
@torch.no_grad()
def _undo_partitions(parameters: list[nn.Parameter], device: torch.device) -> None:
    """Give released parameters their whole values on `device`, and remove their partitions.

    All ranks must call it if the script has changed any of the parameters.
    """
    notes = {parameter: noted_values.notes[parameter] for parameter in parameters}
    changed = {p for p, note in notes.items() if not note.describes(p)}
    if changed:
        _wait_for_all_ranks(sorted(notes[p].name for p in changed))
    for parameter in sorted(parameters, key=lambda p: notes[p].number):
        note, dtype = notes[parameter], parameter.dtype
        if parameter in changed:
            value = note.partitions.gather(parameter, device)
        else:
            value = torch.empty(note.value.shape, dtype=note.value.dtype, device="cpu")
            tape.source_of(note.value).read(whole(value.shape), value)
        note.partitions.remove(parameter)
        parameter.data = value.to(device, dtype)
        note.value = torch.empty(0, dtype=value.dtype, device="cpu")
        note.checksum, note.is_settled = None, False
        zero.set_sizes(parameter)


def _wait_for_all_ranks(names: list[str]) -> None:
    """Wait until all ranks want to gather the parameters `names`, or raise after `PATIENCE`.

    The ranks meet in the store, since a collective might be paired with another collective of the
    script's.
    """
    world, subject = peers.world(), short_hash(names)
    store, prefix = world.get_group_store(), f"paraminit/run/{subject}/{_meetings[subject]}"
    store.set(f"{prefix}/{world.rank()}", "")
    try:
        store.wait([f"{prefix}/{rank}" for rank in range(world.size())], PATIENCE)
    except dist.DistStoreError:
        store.delete_key(f"{prefix}/{world.rank()}")
        raise RankMismatchError(
            f"The model ran on rank {world.rank()} before DeepSpeed had it, but not on all ranks. "
            f"The script has changed {laziness.some_of(names)} under GatheredParameters, so each "
            "rank has only a part of the new values. Run the model on all ranks, or before that."
        ) from None
    _meetings[subject] += 1
