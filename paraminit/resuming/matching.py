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
from paraminit.weights.checkpoint import load_error


@dataclass
class Assignment:
    """One slot's new state.

    Element-wise state is cut from `parts`, the saved state of each member. Any other state is
    `uncut_state`, and is loaded unchanged.
    """

    slot: Slot
    parts: list[tuple[Member, State]] = field(default_factory=list)
    uncut_state: State | None = None


class NewSettings(NamedTuple):
    """The `values` to set in a live parameter group, and the keys to remove from it."""

    group: dict[str, Any]
    values: dict[str, Any]
    dropped: list[str]


class OptimizerMatch:
    """Pairs the saved state with the live slots, without reading a moment or changing anything.

    Attributes:
        parameters: The saved parameters, by their names in the model.
        unclaimed: The saved parameters with state that this rank's optimizer lacks. Another
            pipeline stage's optimizer may have them.
        assignments: The new state of each slot.
        settings: The new settings of each live group.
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
            for name, parameter in self.parameters.items()
            if name not in members and (parameter.state or parameter.is_by_rank)
        ]
        self._check_can_be_cut()
        self.assignments = [self._assign(slot) for slot in live.slots]
        self.settings = self._settings()

    def other_parameters(self, names: list[str], how: str) -> WeightsError:
        """Return the error for parameters that only one of the two optimizers trains."""
        return load_error(
            self._saved.label,
            f"it is of another model or other trained parameters. There are {len(names)} that "
            f"{how}: {some_of(names, 10)}. To start a new optimizer, leave out optimizer=.",
        )

    def _saved_parameter(self, member: Member) -> SavedParameter:
        return self.parameters.get(member.name) or SavedParameter(group=-1)

    def _can_be_cut(self, member: Member) -> bool:
        """Return whether the member's saved state is element-wise, and so fits any layout."""

        def has_own_elements(value: Any) -> bool:
            return is_source(value) and value.shape == member.whole.shape

        saved = self._saved_parameter(member)
        return not saved.is_by_rank and is_element_wise(saved.state, has_own_elements)

    def _state_of_same_slot(self, slot: Slot) -> State | None:
        """Return the saved state of a slot that held the same elements, or None without one."""
        if slot.is_whole and not (saved := self._saved_parameter(slot.members[0])).is_by_rank:
            return saved.state
        if not slot.tensor.numel():  # FSDP1 has left this rank nothing of the parameter
            return {}
        return self._saved.by_rank.get((launcher.rank(), slot.layout))

    def _check_can_be_cut(self) -> None:
        """Raise if a saved shape differs, or if some state cannot be moved to this layout."""
        misfits, stuck = [], []
        for slot in self._live.slots:
            for member in slot.members:
                saved, shape = self._saved_parameter(member), member.whole.shape
                moment = saved.master or saved.state.get("exp_avg")
                if is_source(moment) and moment.shape != shape:
                    misfits.append(f"{member.name} is {tuple(moment.shape)}, not {tuple(shape)}")
            uncut = [member.name for member in slot.members if not self._can_be_cut(member)]
            if uncut and self._state_of_same_slot(slot) is None:
                stuck += uncut
        if misfits:
            cause = f"it is of another model: {some_of(misfits, 10)}."
            raise OtherJobError(*load_error(self._saved.label, cause).args)
        if stuck:
            raise load_error(
                self._saved.label,
                f"the optimizer's state for {some_of(stuck, 10)} is not one number for each "
                f"element, as with 8-bit optimizers, Adafactor or Shampoo. So it cannot be cut "
                f"anew from {self._saved.layout} for {self._live.layout}. Resume on the layout "
                "that saved it, and a checkpoint of DeepSpeed's own with its load_checkpoint.",
            )

    def _assign(self, slot: Slot) -> Assignment:
        if not all(map(self._can_be_cut, slot.members)):
            return Assignment(slot, uncut_state=self._state_of_same_slot(slot))
        parts = [
            (member, state)
            for member in slot.members
            if (state := self._saved_parameter(member).state)
        ]
        for member, state in parts[1:]:
            if differing := _differences(state, parts[0][1]):
                raise load_error(
                    self._saved.label,
                    f"{member.name} and {parts[0][0].name} differ in {differing[0]!r}, and "
                    f"{self._live.layout} keeps one for both. Resume under FSDP2 or DDP, which "
                    "keep state for each parameter.",
                )
        if parts and (new := [m.name for m in slot.members if not self._saved_parameter(m).state]):
            self.warnings.append(
                f"{some_of(new)} never had a gradient. {self._live.layout} steps them together "
                "with others, so they start with moments of zero at those parameters' step."
            )
        return Assignment(slot, parts)

    def origins_of_groups(self) -> list[list[int]] | None:
        """Return, for each live group, the saved groups of its parameters, or None if unknown."""
        if self._live.optimizer is None:
            return None
        try:  # a scheduler may be restored without the optimizer's state
            named = self.parameters or numbering.by_name(self._saved, self._live)
        except WeightsError:
            return None
        empty = set(range(len(self._saved.groups))) - {
            parameter.group for parameter in named.values()
        }
        by_group = []
        for number, group in enumerate(self._live.optimizer.param_groups):
            members = (m for slot in self._live.slots if slot.group is group for m in slot.members)
            origins = sorted({named[m.name].group for m in members if m.name in named})
            # An empty group, such as Trainer's for an adapter's norms, goes by its position.
            by_group.append(origins or sorted(empty & {number}))
        return by_group

    def _settings(self) -> list[NewSettings]:
        new_settings, optimizer = [], self._live.optimizer
        for number, origins in enumerate(self.origins_of_groups() or ()):
            if not origins:
                continue
            group = optimizer.param_groups[number]
            saved = [self._saved.groups[index] for index in origins]
            shared, differing = settings.carried_over(saved)
            new_settings.append(
                NewSettings(group, shared, settings.added_since(optimizer, group, saved))
            )
            if differing:
                self.warnings.append(
                    f"The parameters of the optimizer's group {number} were saved with different "
                    f"values of {', '.join(differing)}, so the group keeps its own."
                )
        return new_settings


def _differences(state: State, other: State) -> list[str]:
    """Return the keys that only one state has, and the counters whose values differ."""

    def has_tensor(entries: State) -> set[str]:
        return {key for key, value in entries.items() if value is not None}

    unequal = (key for key in COUNTERS if not settings.is_same(state.get(key), other.get(key)))
    return [*(has_tensor(state) ^ has_tensor(other)), *unequal]
