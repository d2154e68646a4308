"""Record one training step as the events at which an engine acts, with the activations at each.

`trace` runs a twin of the model on fake tensors, with hooks where FSDP and DeepSpeed put theirs.
The timeline counts only what the model's own code allocates. A ledger adds weights and gradients.
"""

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from paraminit._compat.torch_ops import tensors_in_tree, tree_map_only
from paraminit.planner.allocator import reserved_bytes
from paraminit.planner.inventory import Inventory
from paraminit.simulate.fake import FakeRun
from paraminit.simulate.meter import Meter


class Kind(enum.Enum):
    """A kind of event. Pickles contain these values, so do not reword them."""

    ENTER = "a module's forward begins"
    LEAVE = "it ends"
    TURN = "the backward pass begins"
    BACK_ENTER = "the first gradient of a module's outputs arrives"
    GRADIENT = "a weight's whole gradient is ready, and from now on the engine's"
    BACK_LEAVE = "the gradients of a unit's inputs are ready"
    END = "the backward pass is over"


class Event(NamedTuple):
    """One moment of the step."""

    kind: Kind
    subject: Any = None
    """A module's name, or a weight's place."""
    high: int = 0
    """The peak of the allocated bytes since the previous event."""
    allocated: int = 0
    """The bytes that the model's own code has allocated at this moment."""
    moves: tuple[int, ...] = ()
    """The allocations (positive sizes) and releases (negative) since the previous event."""


def changes(events: list[Event]) -> list[Event]:
    """Return the events with `high` and `allocated` counted from the previous `allocated`."""
    levels = [0, *(event.allocated for event in events)]
    return [
        event._replace(high=event.high - level, allocated=event.allocated - level)
        for event, level in zip(events, levels, strict=False)
    ]


def levels(steps: Iterable[Event], level: int = 0) -> list[Event]:
    """Undo `changes`: return events with absolute bytes, starting from `level`."""
    events = []
    for step in steps:
        events.append(step._replace(high=level + step.high, allocated=level + step.allocated))
        level += step.allocated
    return events


@dataclass(frozen=True)
class Timeline:
    """The events of one training step, in order."""

    events: list[Event]
    activation_bytes: int | None = None
    """The bytes that the forward pass leaves allocated, or None if it was not traced."""
    input_bytes: int = 0
    passed_bytes: dict[str, int] | None = None
    """The size of each transformer block's output."""

    @cached_property
    def reserved_bytes(self) -> int:
        """The bytes that a GPU's allocator reserves to serve the model's own code."""
        return reserved_bytes(move for event in self.events for move in event.moves)


def trace(run: FakeRun, inventory: Inventory, shortcut: "Shortcut | None" = None) -> Timeline:
    """Run the twin forward and backward, and return its timeline. The twin cannot be reused."""
    recorder = _Recorder(run, inventory, shortcut)
    with recorder.meter:
        output = run.forward()
        returned = recorder.meter.bytes
        # As in `model(...).loss.backward()`, only the loss outlives the call.
        output = [t for t in tensors_in_tree(output) if t.ndim == 0 and t.requires_grad] or output
        dropped = returned - recorder.meter.bytes
        recorder.note(Kind.TURN)
        run.backward(output)
        recorder.note(Kind.END)
    events = shortcut.completed(recorder.events) if shortcut else recorder.events
    activations = dropped + next(event.allocated for event in events if event.kind is Kind.TURN)
    inputs = {id(t): t.numel() * t.itemsize for t in tensors_in_tree((run.args, run.kwargs))}
    return Timeline(events, activations, sum(inputs.values()), recorder.passed_bytes)


def assume(inventory: Inventory, names: list[str]) -> Timeline:
    """Return a timeline without activations, in which the modules `names` run once, in order."""
    forward: list[Event] = []
    running: list[str] = []
    watched = {*inventory.own, *inventory.units, *inventory.blocks}
    for name in names:
        if name not in watched:
            continue
        while running and running[-1] and not name.startswith(f"{running[-1]}."):
            forward.append(Event(Kind.LEAVE, running.pop()))
        running.append(name)
        forward.append(Event(Kind.ENTER, name))
    forward += [Event(Kind.LEAVE, name) for name in reversed(running)]
    first_owner = {
        place: name for name, places in reversed(inventory.own.items()) for place in places
    }
    backward = []
    for kind, name, *_ in reversed(forward):
        if kind is Kind.LEAVE:
            backward.append(Event(Kind.BACK_ENTER, name))
            continue
        for place in inventory.own.get(name, ()):
            if inventory.weights[place].trained and first_owner[place] == name:
                backward.append(Event(Kind.GRADIENT, place))
        if name in inventory.units:
            backward.append(Event(Kind.BACK_LEAVE, name))
    return Timeline([*forward, Event(Kind.TURN), *backward, Event(Kind.END)])


class Shortcut(Protocol):
    """Skips blocks in a trace, and afterwards inserts the events that they would have had."""

    def skips(self, name: str, inputs: Any, meter: Meter) -> bool:
        """Return whether to skip the module `name`, which is about to run."""

    def has_run(self, name: str, output: Any, meter: Meter) -> bool:
        """Record that the module `name` has returned. Return False if it was skipped."""

    def completed(self, events: list[Event]) -> list[Event]:
        """Return `events` with those of the skipped blocks inserted."""


class _Recorder:
    """Records events from hooks on the twin, placed where FSDP and DeepSpeed hook a model."""

    def __init__(self, run: FakeRun, inventory: Inventory, shortcut: Shortcut | None) -> None:
        self.meter, self.shortcut = Meter(run.device), shortcut
        self.passed_bytes = dict.fromkeys(inventory.blocks, 0)
        self.events: list[Event] = []
        for name, module in run.model.named_modules():
            if name in inventory.own or name in inventory.units or name in self.passed_bytes:
                enter = partial(self._enter, name, name in inventory.units)
                module.register_forward_pre_hook(enter, with_kwargs=True)
                # A recomputation stops early, by raising.
                module.register_forward_hook(partial(self._leave, name), always_call=True)
        for place, parameter in enumerate(run.model.parameters()):
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(partial(self._hand_over, place))

    def note(self, kind: Kind, subject: Any = None) -> None:
        """Append an event, and restart the meter's peak and moves for the next one."""
        meter = self.meter
        self.events.append(Event(kind, subject, meter.peak, meter.bytes, tuple(meter.moves)))
        meter.peak, meter.moves = meter.bytes, []

    def _enter(self, name: str, is_unit: bool, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Record ENTER. For a unit, wrap its inputs so that their backward records BACK_LEAVE."""
        if self.shortcut and self.shortcut.skips(name, (args, kwargs), self.meter):
            return None
        self.note(Kind.ENTER, name)
        inputs = [t for t in tensors_in_tree((args, kwargs)) if t.requires_grad]
        if not (is_unit and inputs and torch.is_grad_enabled()):
            return None
        marked = iter(_OnBackward.apply(partial(self.note, Kind.BACK_LEAVE, name), *inputs))
        return tree_map_only(
            Tensor, lambda t: next(marked) if t.requires_grad else t, (args, kwargs)
        )

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        """Record LEAVE, and hook the outputs so that their first gradient records BACK_ENTER."""
        if name in self.passed_bytes and output is not None:
            self.passed_bytes[name] = sum(t.numel() * t.itemsize for t in tensors_in_tree(output))
        if self.shortcut and not self.shortcut.has_run(name, output, self.meter):
            return
        self.note(Kind.LEAVE, name)
        waiting = [name]

        def arrive(gradient: Tensor) -> None:
            if waiting:
                self.note(Kind.BACK_ENTER, waiting.pop())

        for tensor in tensors_in_tree(output):
            if tensor.requires_grad:
                tensor.register_hook(arrive)

    def _hand_over(self, place: int, parameter: Tensor) -> None:
        """Free a finished gradient and record GRADIENT. From here on, the ledger counts it."""
        parameter.grad = None
        self.note(Kind.GRADIENT, place)


class _OnBackward(torch.autograd.Function):
    """An identity that calls `callback` in the backward pass."""

    @staticmethod
    def forward(ctx: Any, callback: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.callback = callback
        return tensors

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        ctx.callback()
        return None, *gradients
