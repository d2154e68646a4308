"""Run a model that is meant for ZeRO-3 before the engine has it, which fails under `zero.Init`.

The model is made whole, on the device of its inputs, and is partitioned again when the engine
starts. A partitioned parameter that still has its loaded value is read again, which one rank can do
alone. One that the script has changed exists only in the ranks' partitions, and has to be gathered.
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
from paraminit.integrations.trainers.zero3 import emulation
from paraminit.managed import laziness
from paraminit.managed.binding import bind
from paraminit.modules.holdings import registered, unregistered, walk
from paraminit.ranks import devices, peers

# How long a rank waits for the others to run the model too.
PATIENCE = datetime.timedelta(minutes=5)
_meetings: collections.Counter[int] = collections.Counter()


def prepare_to_run(module: nn.Module, model: nn.Module, inputs: Sequence[torch.Tensor]) -> None:
    """`module` is about to run on `inputs`. It is a part of `model`, which is adopted."""
    if not any(map(_would_be_empty, module.parameters())):  # as under `GatheredParameters`
        if laziness.is_lazy(module) or handover.is_recorded([module]):
            emulation.fill_beside_partitions(module)
            emulation.guard_all(module)  # it may run again when the parameters have been released
        return
    device = inputs[0].device if inputs else devices.CPU
    _undo_partitions(released := list(filter(_is_released, model.parameters())), device)
    emulation.undo_casts(
        each for each in model.parameters() if not each.numel()
    )  # assigned as empty
    emulation.need_whole(model)
    movable = (held for held in registered(walk(model)) if not zero.has_partition(held.tensor))
    bind(((held, device) for held in movable), unregistered(walk(model)))
    why = "it ran before a trainer took it"
    if released and not laziness.is_lazy(model):  # or else `fill_whole` says it
        handover.tell_whole(model, f"was made whole, because {why}")
    handover.fill_whole(model, why)
    for each in model.modules():
        laziness.unguard(each)


def _would_be_empty(parameter: torch.Tensor) -> bool:
    is_gathered = zero.has_partition(parameter) and not zero.is_released(parameter)
    return parameter in emulation.notes and not is_gathered


def _is_released(parameter: torch.Tensor) -> bool:
    return zero.has_partition(parameter) and _would_be_empty(parameter)


@torch.inference_mode(False)
@torch.no_grad()
def _undo_partitions(parameters: list[nn.Parameter], device: torch.device) -> None:
    notes = {parameter: emulation.notes[parameter] for parameter in parameters}
    changed = {each for each, note in notes.items() if not note.describes(each)}
    if changed:
        _wait_for_all_ranks(sorted(notes[each].name for each in changed))
    for parameter in sorted(parameters, key=lambda each: notes[each].number):
        note, dtype = notes[parameter], parameter.dtype
        if parameter in changed:
            value = note.partitions.gather(parameter, device)
        else:
            value = torch.empty(note.value.shape, dtype=note.value.dtype, device="cpu")
            tape.recording(note.value).read(whole(value.shape), value)
        note.partitions.remove(parameter)
        parameter.data = value.to(device, dtype)
        note.value = torch.empty(0, dtype=value.dtype, device="cpu")
        note.checksum, note.is_settled = None, False
        zero.set_sizes(parameter)


def _wait_for_all_ranks(names: list[str]) -> None:
    """Through the store, since a collective might be paired with another one of the script's."""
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
