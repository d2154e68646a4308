"""One stage of a pipeline under FSDP2, as `torch.distributed.pipelining`'s 1F1B runs it."""

import dataclasses
from collections import Counter
from collections.abc import Iterator

from paraminit.planner.fsdp import Fsdp2
from paraminit.planner.inventory import Inventory, Weight
from paraminit.planner.timeline import Event, Kind, Timeline, changes, levels

MICROBATCHES_PER_STAGE = 2
_ABSENT = Weight((0,), 1, floating=False, trained=False)


def stages(inventory: Inventory, whole: Timeline, count: int) -> list[tuple[Inventory, Timeline]]:
    """The blocks are shared out evenly. What runs before or after them joins the nearest stage."""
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
    """The stages in which each module runs."""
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
    """For what a stage hands to another, which releases it in a trace of the whole model."""
    moves = Counter(move for step in steps for move in step.moves)
    return tuple(-size for size in moves if size > 0 for _ in range(moves[size] - moves[-size]))


@dataclasses.dataclass
class _Cut:
    whole_inventory: Inventory
    whole: Timeline
    homes: dict[str, set[int]]
    passed: list[int]
    """The bytes that enter each stage, and then leave the last."""

    def inventory(self, number: int) -> Inventory:
        whole = self.whole_inventory
        own = {name: held for name, held in whole.own.items() if number in self._home(name)}
        places = {place for held in own.values() for place in held}
        return dataclasses.replace(
            whole,
            weights=[w if place in places else _ABSENT for place, w in enumerate(whole.weights)],
            own=own,
            units={name: [p for p in unit if p in places] for name, unit in whole.units.items()},
        )

    def timeline(self, number: int) -> Timeline:
        """A microbatch for each stage from this one on is in flight, and one more follows them."""
        received, sent = self.passed[number : number + 2]
        count = len(self.passed) - 1
        steps = list(self._steps(number))
        turn = next(place for place, step in enumerate(steps) if step.kind is Kind.TURN)
        kept = max(levels(steps[:turn])[-1].held, 0)
        # In one model, the backward pass frees the gradient that arrives. Here it is in a buffer.
        one = [e._replace(held=max(e.held, 0)) for e in levels(steps[turn:], kept + sent)]
        end = one[-1]._replace(held=0, moves=one[-1].moves + _releases_of_the_rest(steps))
        forward, backward = levels(steps[:turn]), [*one[:-1], end]

        def above(events: list[Event], others: int) -> list[Event]:
            below = others * kept
            return [e._replace(high=e.high + below, held=e.held + below) for e in events]

        flying = count - number
        events = [event for others in range(flying) for event in above(forward, others)]
        events += above([*backward, *forward], flying - 1)
        events += [event for others in range(flying)[::-1] for event in above(backward, others)]
        # Each microbatch has buffers of its own for what the stage receives.
        microbatches = MICROBATCHES_PER_STAGE * count
        buffers = microbatches * (self.whole.input_bytes + received + sent)
        is_traced = self.whole.activation_bytes is not None
        return Timeline(events, flying * kept if is_traced else None, buffers)

    def _steps(self, number: int) -> Iterator[Event]:
        """The stage's own changes. The root's events mark where its passes begin and end."""
        weights, late = self.inventory(number).weights, []
        current, is_backward = 0, False
        for step in changes(self.whole.events):
            is_backward |= step.kind is Kind.TURN
            if step.kind is Kind.GRADIENT:
                is_own = weights[step.subject] is not _ABSENT
                if is_own and current != number:  # it is tied to another stage's weight
                    late.append(Event(step.kind, step.subject))
            elif step.subject:
                homes = self._home(step.subject)
                if step.kind in (Kind.ENTER, Kind.BACK_ENTER):
                    ahead = [n for n in homes if (n <= current if is_backward else n >= current)]
                    current = (max if is_backward else min)(ahead, default=current)
            if step.kind is Kind.END:
                yield from late
            if step.kind is Kind.TURN:  # The last stage holds its output until the backward pass.
                yield Event(step.kind)
            elif current == number:
                yield step
            elif step.kind is not Kind.GRADIENT and not step.subject:
                yield Event(step.kind, step.subject)

    def _home(self, name: str) -> set[int]:
        """A module that is never called, such as a list of parameters, goes with its parent."""
        while name and name not in self.homes:
            name = name.rpartition(".")[0]
        return self.homes.get(name, {0})


class Stage(Fsdp2):
    """Until its last microbatch, a stage neither reduces gradients nor frees what it gathered."""

    def begin(self) -> None:
        super().begin()
        self.summed: dict[str, set[int]] = {name: set() for name in self.inventory.units}
        self.fresh: dict[str, list[int]] = {name: [] for name in self.inventory.units}

    def gradient_bytes(self, weights: list[Weight]) -> int:
        """They are added up in the dtype in which they will be reduced."""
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
        """A gradient that must be cast waits for the end of its unit. Others are added at once."""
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
