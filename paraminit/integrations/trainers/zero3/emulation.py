"""Make a lazy model pass for one that `zero.Init` has partitioned.

A ZeRO-3 script is written for parameters that are empty, and whose values are in partitions. An
adopted parameter stays whole and lazy until the script treats it as partitioned: the script gathers
it, asks for an attribute such as `ds_tensor`, or starts the engine. Then the parameter gets a real
partition, and DeepSpeed does the rest. So code that needs a whole tensor, and fails under
`zero.Init`, works too. Until then, noted_values.py keeps the value for the partition.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from paraminit import tape
from paraminit._compat import frames, targets, zero
from paraminit._compat.zero_partitions import Partitions, gathered_by
from paraminit.engines.deepspeed.config import ZeroConfig
from paraminit.engines.deepspeed.filling import join_job, new_partitions
from paraminit.engines.interface import Filler
from paraminit.errors import RankMismatchError
from paraminit.fill.broadcast import Broadcast
from paraminit.fill.copies import checkpoint_sources
from paraminit.integrations.trainers import handover
from paraminit.integrations.trainers.wrappers import EnableState, Stock, around, named
from paraminit.integrations.trainers.zero3 import empty_calls
from paraminit.integrations.trainers.zero3.noted_values import Note, checksum_of, notes, value_of
from paraminit.integrations.trainers.zero3.script_state import Trial, unwatched
from paraminit.managed.binding import bind
from paraminit.managed.laziness import guard, is_guarded, is_lazy, some_of, unguard
from paraminit.managed.targets import find_targets
from paraminit.modules.holdings import TensorKind, holder_of, registered, unregistered, walk
from paraminit.ranks import devices, peers
from paraminit.tape.lifecycle import fill_early_on_host

_NOT_AS_ZERO_INIT = "Random values are those of a plain build on the CPU, and not zero.Init's."


def adopt(model: nn.Module, config: ZeroConfig) -> None:
    """Note and watch the parameters of a lazy model that was meant for `zero.Init`.

    All ranks must call it.
    """
    join_job()
    partitions = new_partitions(config, config.dtype(), peers.world(), [])
    # Replace `linear` now, as `zero.Init` does: DeepSpeed's version rounds the sum with a bias
    # differently.
    partitions.replace_linear()
    _bind_lazy(model, partitions.device)
    tensors, trial = find_targets([model]), Trial()
    for target in tensors:
        if target.kind is not TensorKind.PARAMETER:
            continue
        parameter = target.tensor
        value = parameter.data
        if target.is_pending:
            fill_early_on_host(parameter)
            value = tape.bound_copy(parameter, parameter.device)
        number = partitions.reserve_id()
        notes[parameter] = Note(target.name, value, number, partitions, weakref.ref(model), trial)
        empty_calls.watch(parameter, trial, target.name)
        zero.set_sizes(parameter)
    if any(t.is_pending and tape.History(t.tensor).positions for t in tensors):
        handover.cost_of(model).notes.append(_NOT_AS_ZERO_INIT)
    # transformers sends the first rank's values of the buffers that are in the checkpoint.
    loaded = [t for t in tensors if t.kind is TensorKind.BUFFER and checkpoint_sources(t)]
    if loaded:
        broadcast = Broadcast(loaded, handover.world())
        broadcast.keep_values()
        broadcast.finish(model)


def is_adopted(model: nn.Module) -> bool:
    """Whether `zero.Init` has partitioned any parameter of `model`, or would have."""
    return any(p in notes or zero.has_partition(p) for p in model.parameters())


def forget(model: nn.Module) -> None:
    """Drop the notes of a model that an engine has taken, and its guards unless it is lazy."""
    for parameter in model.parameters():
        notes.pop(parameter, None)
        empty_calls.unwatch(parameter)
    if not is_lazy(model):
        for module in model.modules():
            unguard(module)


def keep_off_the_gpu(model: nn.Module) -> None:
    """Bind an adopted model to the CPU before it is filled whole.

    Under `zero.Init` the model would stay partitioned, so it may be too large for the GPU.
    """
    if any(parameter in notes for parameter in model.parameters()):
        _bind_lazy(model, devices.CPU)


def need_whole(model: nn.Module) -> None:
    """Record that the script has done something to `model` that fails under `zero.Init`."""
    for trial in _trials_of(model):
        trial.fail()


@contextlib.contextmanager
def exporting(model: nn.Module) -> Iterator[None]:
    """Show whole shapes and values to a library that saves `model` in the `with` block."""
    for trial in _trials_of(model):
        trial.has_exported = True
    with unwatched():
        yield


def guard_all(model: nn.Module) -> None:
    """Guard every module, so that early_forward.py is called before a partitioned model runs."""
    for _, module in walk(model):
        if not isinstance(module, torch.jit.ScriptModule):
            guard(module)


def fill_beside_partitions(module: nn.Module) -> None:
    """Fill the tensors of a partitioned module that are still lazy.

    The buffers go to the GPU, where `zero.Init` makes them.
    """
    may_have_run = any(trial.needs_whole for trial in _trials_of(module))
    if is_lazy(module) or handover.is_recorded([module]) or may_have_run:
        if devices.accelerator():
            device = torch.device(zero.internals().get_accelerator().current_device_name())
            buffers = (h for h in registered(walk(module)) if h.kind is TensorKind.BUFFER)
            bind(((h, device) for h in buffers), unregistered(walk(module)))
        handover.fill_the_rest(module)


def undo_casts(parameters: Iterable[torch.Tensor]) -> None:
    """Reset the adopted `parameters` to the values that gathering would give them.

    No partition is made. Parameters that have a partition already are left alone.
    """
    for parameter in parameters:
        if parameter in notes and not zero.has_partition(parameter):
            value = value_of(parameter)
            is_pending = tape.is_pending(value)
            parameter.data = tape.bound_copy(value, value.device) if is_pending else value


def partition(parameters: Iterable[torch.Tensor], *, for_engine: bool = False) -> None:
    """Give the adopted parameters among `parameters` partitions of the first rank's values.

    All ranks must call it, unless `Note.is_settled` is true for every adopted parameter. With
    `for_engine` an engine takes over next, so no checksums are kept to notice later changes.
    """
    unsettled = (p for p in parameters if p in notes and not notes[p].is_settled)
    adopted = {_key(notes[p]): p for p in unsettled}
    adopted = dict(sorted(adopted.items(), key=lambda item: notes[item[1]].number))
    if not adopted:
        return
    partitioned = {key for key, parameter in adopted.items() if zero.has_partition(parameter)}
    with peers.Peers(handover.world()).together():
        values = {key: value_of(parameter) for key, parameter in adopted.items()}
    broadcast = Broadcast(find_targets([holder_of(values)]), handover.world(), fixed=partitioned)
    if not broadcast.is_possible:
        raise RankMismatchError(
            f"The ranks do not have the same parameters to partition ({some_of(list(adopted))}). "
            "Load the same model on every rank, and gather the same parameters on each."
        )
    broadcast.keep_values()
    with peers.Peers(handover.world()).together():
        _partition_here([p for key, p in adopted.items() if key not in partitioned], for_engine)
    unproved = {target.name for target in broadcast.unproved}
    for key, parameter in adopted.items():
        if key in unproved or not tape.is_pending(values[key]):
            notes[parameter].settle()
    for target in broadcast.unproved:
        broadcast.send(target.name, adopted[target.name])


@around(targets.GATHERED_PARAMETERS)
def _gather(stock: Stock, *args: Any, **kwargs: Any) -> None:
    """Partitions the lazy parameters that a script gathers."""
    call = named(stock, *args, **kwargs)
    if call.arguments["enabled"]:
        params = call.arguments["params"]
        is_many = isinstance(params, Iterable) and not isinstance(params, torch.Tensor)
        call.arguments["params"] = parameters = list(params) if is_many else [params]
        partition(p for p in parameters if isinstance(p, torch.Tensor))
    stock(*call.args, **call.kwargs)


@around(targets.END_OF_GATHERING)
def _end_gathering(stock: Stock, block: Any, *args: Any) -> Any:
    """Notes which parameters the script has changed, before an engine has them."""
    result = stock(block, *args)
    parameters, keeps_writes = gathered_by(block)
    adopted = [p for p in parameters if p in notes]
    for model in {notes[p].model() for p in adopted}:
        if model is not None and not is_guarded(model):
            guard_all(model)
    unsettled = [p for p in adopted if not notes[p].is_settled]
    if keeps_writes and unsettled:
        changed_here = torch.tensor([int(not notes[p].describes(p)) for p in unsettled])
        changed = peers.Peers(handover.world()).reduce(changed_here, dist.ReduceOp.MAX).tolist()
        for parameter in itertools.compress(unsettled, changed):
            notes[parameter].settle()
    return result


def _bind_lazy(model: nn.Module, device: torch.device) -> None:
    lazy = (holding for holding in registered(walk(model)) if tape.is_pending(holding.tensor))
    place = devices.CPU if device.type == "cpu" else device
    bind(((holding, place) for holding in lazy), unregistered(walk(model)))


def _trials_of(model: nn.Module) -> set[Trial]:
    return {notes[p].trial for p in model.parameters() if p in notes}


def _key(note: Note) -> str:
    return f"{note.name} (ds_id {note.number})"  # several models may have one name


def _partition_here(parameters: list[torch.Tensor], for_engine: bool = False) -> None:
    """Make this rank's partitions from its own noted values, without any communication."""
    by_model: dict[Partitions, dict[str, torch.Tensor]] = {}
    for parameter in parameters:
        by_model.setdefault(notes[parameter].partitions, {})[notes[parameter].name] = parameter
    for partitions, by_name in by_model.items():
        dtypes = [parameter.dtype for parameter in by_name.values()]
        noted = [notes[parameter] for parameter in by_name.values()]
        holder = holder_of({note.name: note.value for note in noted})
        stage = functools.partial(_stage, partitions, by_name)
        handover.fill_here([holder], stage, charge=noted[0].model())
        for parameter, note, dtype in zip(by_name.values(), noted, dtypes, strict=True):
            empty_calls.unwatch(parameter)
            # Under `zero.Init`, a cast changes the dtype of the empty parameter, but not its
            # partition.
            parameter.data = parameter.data.to(dtype)
            if tape.is_pending(note.value) and not for_engine:
                note.checksum = checksum_of(parameter)


def _stage(partitions: Partitions, by_name: dict[str, torch.Tensor], filler: Filler) -> None:
    """Have `filler` write each parameter's partition. The partitions take effect on commit."""
    filler.undo.callback(partitions.discard)
    filler.on_commit.append(partitions.commit)
    for target in filler.targets:
        parameter, write = by_name[target.name], functools.partial(filler.cut, target)
        # The script has assigned a tensor of another shape to `.data`, and that write is lost.
        if parameter.shape != target.tensor.shape:
            parameter.data = torch.empty((), dtype=parameter.dtype).expand(target.tensor.shape)
        partitions.add(target.name, parameter, target.tensor.dtype, write, notes[parameter].number)


class _PartitionAttribute:
    """A descriptor on placeholders for an attribute such as `ds_tensor`.

    Reading the attribute from an adopted parameter makes that parameter's partition.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, tensor: torch.Tensor | None, owner: type) -> Any:
        if tensor is None or tensor not in notes or tape.is_recording():
            raise AttributeError(f"{owner.__name__!r} object has no attribute {self._name!r}")
        model = notes[tensor].model()
        if model is not None and not EnableState.is_enabled and frames.is_deepspeed_starting():
            partition(model.parameters(), for_engine=True)  # as the engine's wrapper would have
            fill_beside_partitions(model)
        if not zero.has_partition(tensor):
            value_of(tensor)
            _partition_here([tensor])
        return getattr(tensor, self._name)


for _name in zero.PARTITION_ATTRIBUTES:
    setattr(tape.Placeholder, _name, _PartitionAttribute(_name))
