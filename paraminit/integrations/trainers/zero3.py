"""Make a lazy model pass for one that `zero.Init` has partitioned.

A ZeRO-3 script is written for parameters that are empty, and whose values are in partitions. Ours
stay whole and lazy until the script treats one as partitioned: it gathers it, asks for an attribute
such as `ds_tensor`, or starts the engine. Then that parameter gets a real partition, and DeepSpeed
does the rest. So code that needs a whole tensor, and fails under `zero.Init`, works too.

A cast of an empty parameter leaves its partition as it was. So each parameter's value is noted when
the model is loaded, and the partition is made from that unless the script has written to it.
"""

import dataclasses
import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from paraminit import tape
from paraminit._compat import targets, zero
from paraminit._compat.zero_partitions import Partitions
from paraminit.engines.deepspeed.config import ZeroConfig
from paraminit.engines.deepspeed.filling import join_job, new_partitions
from paraminit.engines.interface import Filler
from paraminit.errors import RankMismatchError
from paraminit.fill.copies import stored_tensors
from paraminit.integrations.trainers import handover
from paraminit.integrations.trainers.broadcast import Broadcast
from paraminit.integrations.trainers.wrappers import Stock, around, named
from paraminit.managed.binding import bind
from paraminit.managed.laziness import is_lazy, some_of
from paraminit.managed.targets import find_targets
from paraminit.modules.holdings import Kind, holder_of, registered, unregistered, walk
from paraminit.ranks import devices, peers
from paraminit.tape.provenance import is_cast_of

_NOT_AS_ZERO_INIT = "Random values are those of a plain build on the CPU, and not zero.Init's."
_WRITE_IS_KEPT = "Writes outside GatheredParameters took effect, which zero.Init would have lost."


@dataclasses.dataclass
class _Note:
    """A parameter that `zero.Init` would have partitioned, until the ranks have agreed on it."""

    name: str
    value: torch.Tensor
    number: int
    """Its `ds_id`. Ranks gather in this order, whatever the order in which they partitioned."""
    partitions: Partitions
    model: weakref.ref[nn.Module]


_notes = WeakIdKeyDictionary()


def adopt(model: nn.Module, config: ZeroConfig) -> None:
    """For a lazy model that transformers would have built under `zero.Init`. A collective."""
    join_job()
    partitions = new_partitions(config, config.dtype(), peers.world(), [])
    found = find_targets([model])
    for target in (each for each in found if each.kind is Kind.PARAMETER):
        parameter = target.tensor
        value = parameter.data
        if target.is_pending:
            value = tape.destined_for(parameter, parameter.device)
        number = partitions.reserve_id()
        _notes[parameter] = _Note(target.name, value, number, partitions, weakref.ref(model))
        zero.set_sizes(parameter)
    if any(each.is_pending and tape.History(each.tensor).positions for each in found):
        handover.cost_of(model).notes.append(_NOT_AS_ZERO_INIT)
    # transformers sends the first rank's values of the buffers that are in the checkpoint.
    if loaded := [each for each in found if each.kind is Kind.BUFFER and stored_tensors(each)]:
        broadcast = Broadcast(loaded, handover.world())
        broadcast.keep_values()
        broadcast.finish(model)


def is_adopted(model: nn.Module) -> bool:
    """Whether `zero.Init` has partitioned any parameter of `model`, or would have."""
    return any(each in _notes or zero.has_partition(each) for each in model.parameters())


def forget(model: nn.Module) -> None:
    """For a model that will stay whole."""
    for parameter in model.parameters():
        _notes.pop(parameter, None)


def fill_beside_partitions(module: nn.Module) -> None:
    """Fill the buffers of a partitioned module on the GPU, where `zero.Init` makes them."""
    if is_lazy(module) or handover.is_recorded([module]):
        if devices.accelerator():
            device = torch.device(zero.internals().get_accelerator().current_device_name())
            buffers = (held for held in registered(walk(module)) if held.kind is Kind.BUFFER)
            bind(((held, device) for held in buffers), unregistered(walk(module)))
        handover.fill_the_rest(module)


def bring_home(model: nn.Module) -> None:
    """Before a lazy model runs on the host. A resize has left its new weights on the GPU."""
    parameters = list(model.parameters())
    if any(each in _notes and each.is_cpu for each in parameters):
        for parameter in parameters:
            if not (parameter.is_cpu or zero.has_partition(parameter)):
                parameter.data = parameter.data.cpu()


def undo_casts(parameters: Iterable[torch.Tensor]) -> None:
    """Give the adopted ones among `parameters` what gathering would, with no partition made."""
    for parameter in parameters:
        if parameter in _notes and not zero.has_partition(parameter):
            value = _value_of(parameter)
            is_pending = tape.is_pending(value)
            parameter.data = tape.destined_for(value, value.device) if is_pending else value


def partition(parameters: Iterable[torch.Tensor]) -> None:
    """Give the adopted ones among `parameters` partitions of the first rank's values.

    It is a collective, if there are any.
    """
    adopted = {_key(_notes[each]): each for each in parameters if each in _notes}
    if not (adopted := dict(sorted(adopted.items(), key=lambda item: _notes[item[1]].number))):
        return
    done = {key for key, parameter in adopted.items() if zero.has_partition(parameter)}
    values = {key: _value_of(parameter) for key, parameter in adopted.items()}
    broadcast = Broadcast(find_targets([holder_of(values)]), handover.world(), fixed=done)
    if not broadcast.is_possible:
        raise RankMismatchError(
            f"The ranks do not have the same parameters to partition ({some_of(list(adopted))}). "
            "Load the same model on every rank, and gather the same parameters on each."
        )
    broadcast.keep_values()
    _partition_here([parameter for key, parameter in adopted.items() if key not in done])
    for parameter in adopted.values():
        del _notes[parameter]
    for target in broadcast.unproved:
        broadcast.send(target.name, adopted[target.name])


@around(targets.GATHERED_PARAMETERS)
def _gather(stock: Stock, *args: Any, **kwargs: Any) -> None:
    """Partitions the lazy parameters that a script gathers."""
    call = named(stock, *args, **kwargs)
    if call.arguments["enabled"]:
        given = call.arguments["params"]
        is_many = isinstance(given, Iterable) and not isinstance(given, torch.Tensor)
        call.arguments["params"] = parameters = list(given) if is_many else [given]
        partition(each for each in parameters if isinstance(each, torch.Tensor))
    stock(*call.args, **call.kwargs)


def _key(note: _Note) -> str:
    return f"{note.name} (ds_id {note.number})"  # several models may have one name


def _value_of(parameter: torch.Tensor) -> torch.Tensor:
    """What the partition is to hold. It becomes the noted value."""
    note = _notes[parameter]
    if zero.has_partition(parameter):
        return note.value
    is_lazy = tape.is_pending(parameter) and tape.is_pending(note.value)
    if is_lazy and is_cast_of(tape.recording(note.value).ref, tape.recording(parameter).ref):
        return note.value
    if is_lazy and (model := note.model()) is not None:
        handover.cost_of(model).notes.append(_WRITE_IS_KEPT)
    dtype = note.value.dtype if parameter.is_floating_point() else parameter.dtype
    value = parameter.data.to(dtype)
    note.value = tape.destined_for(value, value.device) if tape.is_pending(value) else value
    tape.hold(note.value)
    return note.value


def _partition_here(parameters: list[torch.Tensor]) -> None:
    """From this rank's noted values, and without asking the others."""
    by_model: dict[Partitions, dict[str, torch.Tensor]] = {}
    for parameter in parameters:
        by_model.setdefault(_notes[parameter].partitions, {})[_notes[parameter].name] = parameter
    for partitions, by_name in by_model.items():
        dtypes = [parameter.dtype for parameter in by_name.values()]
        notes = [_notes[parameter] for parameter in by_name.values()]
        holder = holder_of({note.name: note.value for note in notes})
        stage = functools.partial(_stage, partitions, by_name)
        handover.fill_here([holder], stage, charge=notes[0].model())
        for parameter, dtype in zip(by_name.values(), dtypes, strict=True):
            parameter.data = parameter.data.to(dtype)  # what a cast leaves under `zero.Init`


def _stage(partitions: Partitions, by_name: dict[str, torch.Tensor], filler: Filler) -> None:
    filler.undo.callback(partitions.discard)
    filler.on_commit.append(partitions.commit)
    for target in filler.targets:
        parameter, write = by_name[target.name], functools.partial(filler.cut, target)
        partitions.add(target.name, parameter, target.tensor.dtype, write, _notes[parameter].number)


class _OfThePartition:
    """An attribute of placeholders. Asking an adopted one for it makes its partition."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, tensor: torch.Tensor | None, owner: type) -> Any:
        if tensor is None or tensor not in _notes or tape.is_recording():
            raise AttributeError(f"{owner.__name__!r} object has no attribute {self._name!r}")
        _value_of(tensor)
        _partition_here([tensor])
        return getattr(tensor, self._name)


for _name in zero.PARTITION_ATTRIBUTES:
    setattr(tape.Placeholder, _name, _OfThePartition(_name))
