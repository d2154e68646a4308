"""Plan one pipeline stage under FSDP2, as `torch.distributed.pipelining`'s 1F1B runs it.

The whole model is traced once. Each stage takes the weights and events of the modules that run in
it. The events of that one microbatch are then repeated in 1F1B order, on top of the activations of
the other microbatches in flight.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator

from paraminit.planner.fsdp import Fsdp2
from paraminit.planner.inventory import Inventory, Weight
from paraminit.planner.timeline import Event, Kind, Timeline, changes, levels

MICROBATCHES_PER_STAGE = 2
# Stands for another stage's weight, so that every weight keeps its place in the list.
_ABSENT = Weight((0,), 1, floating=False, trained=False)


def stages(inventory: Inventory, whole: Timeline, count: int) -> list[tuple[Inventory, Timeline]]:
    """Return the inventory and timeline of each of `count` stages.

    The blocks are divided evenly. Modules that run before or after them join the nearest stage.
    """
    blocks = set(inventory.blocks)
    entered = (event.subject for event in whole.events if event.kind is Kind.ENTER)
    order = [name for name in dict.fromkeys(entered) if name in blocks]
    if count > len(order):
        raise ValueError(f"A pipeline of {count} stages needs as many blocks, not {len(order)}.")
    size, longer = divmod(len(order), count)
    starts = [number * size + min(number, longer) for number in range(count)]
    homes = _homes(whole.events, {order[start]: number for number, start in enumerate(starts)})
    passed = [(whole.passed_bytes or {}).get(order[start - 1], 0) for start in starts[1:]]
    cut = _Cut(inventory, whole, homes, [0, *passed, 0])
    return [(cut.inventory(number), cut.timeline(number)) for number in range(count)]


def _homes(events: list[Event], firsts: dict[str, int]) -> dict[str, set[int]]:
    """Return the stages in which each module runs. `firsts` has each stage's first block."""
    homes: dict[str, set[int]] = {}
    number = 0
    for kind, name, *_ in events:
        if kind is Kind.TURN:
            break
        if kind is Kind.ENTER:
            number = firsts.get(name, number)
            homes.setdefault(name, set()).add(number)
    return homes


def _releases_of_the_rest(steps: list[Event]) -> tuple[int, ...]:
    """Return moves that release whatever `steps` allocate and do not release.

    A stage hands those tensors to another stage, where the whole model's trace releases them.
    """
    moves = Counter(move for step in steps for move in step.moves)
    return tuple(-size for size in moves if size > 0 for _ in range(moves[size] - moves[-size]))


@dataclasses.dataclass
class _Cut:
    """Cuts the whole model's inventory and timeline into those of each stage."""

    whole_inventory: Inventory
    whole: Timeline
    homes: dict[str, set[int]]
    passed: list[int]
    """The bytes that each stage receives from the one before, with a 0 for both ends."""

    def inventory(self, number: int) -> Inventory:
        whole = self.whole_inventory
        direct = {
            name: module_places
            for name, module_places in whole.own.items()
            if number in self._home(name)
        }
        places = {place for module_places in direct.values() for place in module_places}
        return dataclasses.replace(
            whole,
            weights=[w if place in places else _ABSENT for place, w in enumerate(whole.weights)],
            own=direct,
            units={name: [p for p in unit if p in places] for name, unit in whole.units.items()},
        )

    def timeline(self, number: int) -> Timeline:
        """Return the timeline of stage `number` under 1F1B.

        The stage runs one forward for each stage from this one to the last, then one backward and
        one forward, and then the remaining backwards. Further microbatches would only repeat the
        middle pair.
        """
        received, sent = self.passed[number : number + 2]
        count = len(self.passed) - 1
        steps = list(self._steps(number))
        turn = next(place for place, step in enumerate(steps) if step.kind is Kind.TURN)
        saved_bytes = max(levels(steps[:turn])[-1].allocated, 0)
        # In the whole model, the backward pass frees the incoming gradient. In a stage, that
        # gradient is in a buffer.
        first_backward = [
            e._replace(allocated=max(e.allocated, 0))
            for e in levels(steps[turn:], saved_bytes + sent)
        ]
        end = first_backward[-1]._replace(
            allocated=0, moves=first_backward[-1].moves + _releases_of_the_rest(steps)
        )
        forward, backward = levels(steps[:turn]), [*first_backward[:-1], end]

        def above(events: list[Event], others: int) -> list[Event]:
            below = others * saved_bytes
            return [e._replace(high=e.high + below, allocated=e.allocated + below) for e in events]

        in_flight = count - number
        events = [event for others in range(in_flight) for event in above(forward, others)]
        events += above([*backward, *forward], in_flight - 1)
        events += [event for others in range(in_flight)[::-1] for event in above(backward, others)]
        # Each microbatch has buffers of its own for what the stage receives.
        microbatches = MICROBATCHES_PER_STAGE * count
        buffers = microbatches * (self.whole.input_bytes + received + sent)
        is_traced = self.whole.activation_bytes is not None
        return Timeline(events, in_flight * saved_bytes if is_traced else None, buffers)

    def _steps(self, number: int) -> Iterator[Event]:
        """Yield the events of stage `number`, with relative bytes as from `changes`.

        Every stage gets the root's events, which mark where its passes begin and end.
        """
        weights, late = self.inventory(number).weights, []
        current, is_backward = 0, False
        for step in changes(self.whole.events):
            is_backward |= step.kind is Kind.TURN
            if step.kind is Kind.GRADIENT:
                is_own = weights[step.subject] is not _ABSENT
                if is_own and current != number:  # The weight is tied to another stage's.
                    late.append(Event(step.kind, step.subject))
            elif step.subject:
                homes = self._home(step.subject)
                if step.kind in (Kind.ENTER, Kind.BACK_ENTER):
                    # Move on to the module's nearest stage in the direction of this pass.
                    if is_backward:
                        current = max((n for n in homes if n <= current), default=current)
                    else:
                        current = min((n for n in homes if n >= current), default=current)
            if step.kind is Kind.END:
                yield from late
            if step.kind is Kind.TURN:  # The last stage keeps its output until the backward pass.
                yield Event(step.kind)
            elif current == number:
                yield step
            elif step.kind is not Kind.GRADIENT and not step.subject:
                yield Event(step.kind, step.subject)

    def _home(self, name: str) -> set[int]:
        """Return a module's stages. One that is never called, such as a list, gets its parent's."""
        while name and name not in self.homes:
            name = name.rpartition(".")[0]
        return self.homes.get(name, {0})


class Stage(Fsdp2):
    """A stage reduces no gradient and frees no gathered weight until its last microbatch.

    For each unit, `summed` has the weights with an accumulated gradient, and `fresh` those with a
    new gradient from this microbatch.
    """

    def begin(self) -> None:
        super().begin()
        self.summed: dict[str, set[int]] = {name: set() for name in self.inventory.units}
        self.fresh: dict[str, list[int]] = {name: [] for name in self.inventory.units}

    def gradient_bytes(self, weights: list[Weight]) -> int:
        """Return the size of the gradients, which accumulate in the dtype of the reduction."""
        if size := self.job.reduce_size:
            return size * sum(weight.numel for weight in weights)
        return super().gradient_bytes(weights)

    def gradient(self, place: int) -> None:
        self.fresh[self.unit_of[place]].append(place)
        self.add("gathered", self._unsummed_bytes(place))

    def back_leave(self, name: str) -> None:
        for place in self.fresh[name]:
            if place not in self.summed[name]:
                self.add("gathered", self.gradient_bytes([self.inventory.weights[place]]))
            self.add("gathered", -self._unsummed_bytes(place))
            self.summed[name].add(place)
        self.fresh[name] = []

    def _unsummed_bytes(self, place: int) -> int:
        """Return the size of a new gradient while it waits to be accumulated.

        A gradient that must be cast waits for the end of its unit. Others are added at once.
        """
        weights = [self.inventory.weights[place]]
        size = super().gradient_bytes(weights)
        return size if size != self.gradient_bytes(weights) else 0

    def end(self, _: None) -> None:
        for name in self.fresh:
            self.back_leave(name)
        self.phase = "forward"

    def step(self) -> None:
        self.phase = "backward"
        for name in sorted(self.summed, key=bool):
            self.release(name)
            self.reduce(name, [self.inventory.weights[place] for place in self.summed[name]])
        self.now["gathered"], self.phase = 0, "optimizer"
        super().step()
