"""Decide what each slot of the live optimizer gets, and refuse what cannot be restored whole."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from paraminit.errors import WeightsError
from paraminit.managed.laziness import some_of
from paraminit.ranks import launcher
from paraminit.resuming import numbering, settings
from paraminit.resuming.saved import (
    COUNTERS,
    OtherJobError,
    SavedOptimizer,
    SavedParameter,
    State,
    is_element_wise,
    is_source,
)
from paraminit.resuming.slots import LiveOptimizer, Member, Slot
from paraminit.weights.checkpoint import refuse


@dataclass
class Assignment:
    """One slot's new state: cut from its members' `parts`, or else taken `as_it_is`."""

    slot: Slot
    parts: list[tuple[Member, State]] = field(default_factory=list)
    as_it_is: State | None = None


class NewSettings(NamedTuple):
    group: dict[str, Any]
    values: dict[str, Any]
    dropped: list[str]


class OptimizerMatch:
    """Making one reads no tensor, and changes nothing.

    Attributes:
        parameters: The saved ones, by their names in the model.
        unclaimed: Those with state that this rank's optimizer lacks. Another stage's may have them.
        settings: Each live group, with what it gets.
    """

    def __init__(self, saved: SavedOptimizer, live: LiveOptimizer, is_wanted: bool) -> None:
        self._saved, self._live, self.warnings = saved, live, list[str]()
        self.parameters: numbering.Named = {}
        self.unclaimed: list[str] = []
        self.assignments: list[Assignment] = []
        self.settings: list[NewSettings] = []
        if not is_wanted:
            return
        settings.check_kind(saved, live.optimizer)
        self.parameters, members = numbering.by_name(saved, live), live.members()
        trained = [name for name, member in members.items() if member.whole.like.requires_grad]
        if missing := [name for name in trained if name not in self.parameters]:
            raise self.other_parameters(missing, "this optimizer trains, and the saved one did not")
        self.unclaimed = [
            name
            for name, each in self.parameters.items()
            if name not in members and (each.state or each.is_by_rank)
        ]
        self._check_can_be_cut()
        self.assignments = [self._assign(slot) for slot in live.slots]
        self.settings = self._settings()

    def other_parameters(self, names: list[str], how: str) -> WeightsError:
        return refuse(
            self._saved.label,
            f"it is of another model or other trained parameters. There are {len(names)} that "
            f"{how}: {some_of(names, 10)}. To start a new optimizer, leave out optimizer=.",
        )

    def _of(self, member: Member) -> SavedParameter:
        return self.parameters.get(member.name) or SavedParameter(group=-1)

    def _can_be_cut(self, member: Member) -> bool:
        def has_own_elements(value: Any) -> bool:
            return is_source(value) and value.shape == member.whole.shape

        saved = self._of(member)
        return not saved.is_by_rank and is_element_wise(saved.state, has_own_elements)

    def _as_it_was(self, slot: Slot) -> State | None:
        """The slot's state, if one that held the same elements was saved."""
        if slot.is_whole and not (saved := self._of(slot.members[0])).is_by_rank:
            return saved.state
        if not slot.tensor.numel():  # FSDP1 has left this rank nothing of the parameter
            return {}
        return self._saved.by_rank.get((launcher.rank(), slot.layout))

    def _check_can_be_cut(self) -> None:
        misfits, stuck = [], []
        for slot in self._live.slots:
            for member in slot.members:
                saved, shape = self._of(member), member.whole.shape
                moment = saved.master or saved.state.get("exp_avg")
                if is_source(moment) and moment.shape != shape:
                    misfits.append(f"{member.name} is {tuple(moment.shape)}, not {tuple(shape)}")
            uncut = [member.name for member in slot.members if not self._can_be_cut(member)]
            stuck += uncut if uncut and self._as_it_was(slot) is None else []
        if misfits:
            cause = f"it is of another model: {some_of(misfits, 10)}."
            raise OtherJobError(*refuse(self._saved.label, cause).args)
        if stuck:
            raise refuse(
                self._saved.label,
                f"the optimizer's state for {some_of(stuck, 10)} is not one number for each "
                f"element, as with 8-bit optimizers, Adafactor or Shampoo. So it cannot be cut "
                f"anew from {self._saved.layout} for {self._live.layout}. Resume on the layout "
                "that saved it, and a checkpoint of DeepSpeed's own with its load_checkpoint.",
            )

    def _assign(self, slot: Slot) -> Assignment:
        if not all(map(self._can_be_cut, slot.members)):
            return Assignment(slot, as_it_is=self._as_it_was(slot))
        parts = [(member, state) for member in slot.members if (state := self._of(member).state)]
        for member, state in parts[1:]:
            if differing := _differences(state, parts[0][1]):
                raise refuse(
                    self._saved.label,
                    f"{member.name} and {parts[0][0].name} differ in {differing[0]!r}, and "
                    f"{self._live.layout} keeps one for both. Resume under FSDP2 or DDP, which "
                    "keep state for each parameter.",
                )
        if parts and (new := [m.name for m in slot.members if not self._of(m).state]):
            self.warnings.append(
                f"{some_of(new)} never had a gradient. {self._live.layout} steps them together "
                "with others, so they start with moments of zero at those parameters' step."
            )
        return Assignment(slot, parts)

    def origins_of_groups(self) -> list[list[int]] | None:
        """For each live group, the saved groups of its parameters. None if nothing shows that."""
        if self._live.optimizer is None:
            return None
        try:  # a scheduler may be restored without the optimizer's state
            named = self.parameters or numbering.by_name(self._saved, self._live)
        except WeightsError:
            return None
        empty = set(range(len(self._saved.groups))) - {each.group for each in named.values()}
        found = []
        for number, group in enumerate(self._live.optimizer.param_groups):
            members = (m for slot in self._live.slots if slot.group is group for m in slot.members)
            origins = sorted({named[m.name].group for m in members if m.name in named})
            # An empty group, such as Trainer's for an adapter's norms, goes by its position.
            found.append(origins or sorted(empty & {number}))
        return found

    def _settings(self) -> list[NewSettings]:
        found, optimizer = [], self._live.optimizer
        for number, origins in enumerate(self.origins_of_groups() or ()):
            if not origins:
                continue
            group = optimizer.param_groups[number]
            saved = [self._saved.groups[at] for at in origins]
            shared, differing = settings.carried_over(saved)
            found.append(NewSettings(group, shared, settings.added_since(optimizer, group, saved)))
            if differing:
                self.warnings.append(
                    f"The parameters of the optimizer's group {number} were saved with different "
                    f"values of {', '.join(differing)}, so the group keeps its own."
                )
        return found


def _differences(state: State, other: State) -> list[str]:
    def has_tensor(each: State) -> set[str]:
        return {key for key, value in each.items() if value is not None}

    unequal = (key for key in COUNTERS if not settings.is_same(state.get(key), other.get(key)))
    return [*(has_tensor(state) ^ has_tensor(other)), *unequal]
