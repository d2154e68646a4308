"""The rule for every other operator: record the call, and replay it on whole tensors."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from paraminit import rng
from paraminit._compat import torch_device, torch_ops
from paraminit._compat.frames import user_site
from paraminit.base.views import View
from paraminit.tape.graph import CPU, Argument, Call, Invocation, Ref, Result, TensorIndex
from paraminit.tape.replay.run import evaluate
from paraminit.tape.rules.infer_outputs import Outline, Returned, rehearse
from paraminit.tape.rules.operation import (
    CannotDefer,
    Operation,
    assign,
    check_writable,
    constant,
    value_of,
    view_of,
)
from paraminit.tape.tensor.placeholder import Placeholder, is_pending


@dataclasses.dataclass(frozen=True, slots=True)
class Run:
    """The function of a `Call`: run an operator, and return what it wrote and then what it made.

    `written` has indices into the arguments, and `made` has indices into the outputs.
    """

    invocation: Invocation
    written: tuple[int, ...]
    made: tuple[int, ...]
    # The GPU's model. Ranks compare it too, since the values from a seed depend on it.
    hardware: str = ""

    def __call__(self, tensors: Sequence[torch.Tensor], **options: Any) -> list[torch.Tensor]:
        result = self.invocation(tensors, **options)
        outputs = result if isinstance(result, list | tuple) else [result]
        return [tensors[i] for i in self.written] + [outputs[i] for i in self.made]


def record_whole(call: Operation, label: str = "", returned: Returned | None = None) -> Any:
    """Record the call as a `Call` node and return its outputs, or raise `CannotDefer`.

    With `returned`, no trial is run: the caller guarantees that the operator returns that, and has
    no other effect.
    """
    if returned is None and call.op.namespace != "aten":
        raise CannotDefer  # its schema does not say whether it draws, or reads other state
    _check_replayable(call)
    written = call.written_indices
    outputs, container = returned or rehearse(call)
    made = {i: out for i, out in enumerate(outputs) if isinstance(out, Outline)}
    if not (written or made) or any(type(out) is int and out not in written for out in outputs):
        raise CannotDefer  # it is called for a side effect such as a check, or returns an input
    layouts = [view_of(call.tensors[i])._replace(offset=0) for i in written]
    layouts += [out.view for out in made.values()]
    device = call.runs_on
    slots = _slots(call)
    numbers = iter(slots)
    invocation = Invocation(call.op, *call.mapped(lambda _: TensorIndex(next(numbers))))
    run = Run(invocation, tuple(slots[i] for i in written), tuple(made), hardware_of(device))
    arguments = _arguments(call, written, slots)
    position = _advance_generator(call, run, arguments) if call.traits.is_random else None
    reason = "it has no rule for a region" if position is None else "its draws cannot be skipped"
    if device != CPU:
        reason = f"{device} computes one whole tensor at a time, and this rank keeps its part"
    label = label or call.traits.name
    node = Call(run, arguments, layouts, reason, label, user_site(), position, device)

    new = {i: call.new(*out) for i, out in made.items()}
    for index, target in enumerate([*(call.tensors[i] for i in written), *new.values()]):
        assert isinstance(target, Placeholder)
        ref = Ref(Result(node, index, target._cell.dtype), layouts[index])
        assign(target._cell, target._view, [ref])
    results = [call.tensors[o] if type(o) is int else new.get(i) for i, o in enumerate(outputs)]
    return container(results) if container else results[0]


def can_replay_on(device: torch.device) -> bool:
    """Return whether `device` is the CPU, or an accelerator whose generator is accessible."""
    if device == CPU:
        return True
    accelerator = torch.accelerator.current_accelerator()
    is_accelerator = accelerator is not None and accelerator.type == device.type
    return is_accelerator and device.index < len(torch_device.generators(device.type))


@functools.cache
def hardware_of(device: torch.device) -> str:
    return "" if device == CPU else torch.get_device_module(device).get_device_name(device)


def _check_replayable(call: Operation) -> None:
    """Raise `CannotDefer` unless a later run gives the same result, and has no other effect."""
    if call.traits.is_random and "generator" not in call.traits.arguments:
        raise CannotDefer  # it could not be replayed without touching the default generator
    if call.traits.reads_storage:
        raise CannotDefer
    if not can_replay_on(call.runs_on) or any(tensor.is_meta for tensor in call.tensors):
        raise CannotDefer
    for tensor in call.written:
        check_writable(tensor, call.tensors)  # type: ignore[arg-type]


def _slots(call: Operation) -> list[int]:
    """Return the index of each tensor of the call among the recorded arguments.

    A tensor that is passed twice gets one index, so that it is replayed as one tensor. Kernels
    check whether two arguments are the same, and may read what they have just written.
    """
    written = {tensor._cell for tensor in call.written}  # type: ignore[attr-defined]
    keys = [
        (t._cell, t._view) if is_pending(t) and t._cell in written else id(t)  # type: ignore[attr-defined]
        for t in call.tensors
    ]
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    return [numbers[key] for key in keys]


def _arguments(call: Operation, written: tuple[int, ...], slots: list[int]) -> list[Argument]:
    """Return the arguments to record. The target of a random fill or `out=` becomes zeros.

    Such a target is never read, so its old values need not be computed.
    """
    is_fill = call.traits.is_random and call.traits.written == ("self",)
    unread = written if is_fill or call.traits.writes_only_out else ()
    read = {slot for i, slot in enumerate(slots) if i not in unread}
    tensors = dict(zip(slots, call.tensors, strict=True))
    refs = (value_of(t) if slot in read else _zeros(t) for slot, t in tensors.items())
    on_host = call.runs_on == CPU
    return [
        Argument(ref, _layout(tensor), CPU if on_host else tensor.device)
        for ref, tensor in zip(refs, tensors.values(), strict=True)
    ]


def _layout(tensor: torch.Tensor) -> View:
    view = view_of(tensor)
    return tensor._cell.layout(view) if isinstance(tensor, Placeholder) else view


def _zeros(like: torch.Tensor) -> Ref:
    node, view = constant(0, like.dtype, "", None)
    return Ref(node, view.expand(tuple(like.shape)))


def _advance_generator(call: Operation, run: Run, arguments: list[Argument]) -> rng.Position:
    """Run a random operator to advance its generator, and return the position from before.

    Only running the operator tells how many draws it takes. Its result is dropped.
    """
    device, generator = call.runs_on, call["generator"]
    if generator is None:
        if device == CPU:
            generator = torch.default_generator
        else:
            generator = torch_device.generators(device.type)[device.index]
    if generator.device.type != device.type:
        raise CannotDefer  # so that torch raises its own error
    if any(argument.ref.node.is_random for argument in arguments):
        call.tape.note_random_read()
    tensors = [evaluate(ref, call.tape.memo, layout, on) for ref, layout, on in arguments]
    position = (rng.Position if device == CPU else rng.DevicePosition).of(generator)
    with torch_ops.plain_torch():
        run(tensors)
    return position
