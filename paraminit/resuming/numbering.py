"""Give each saved parameter its name in this model, or refuse the checkpoint.

A plain state dict numbers its parameters group by group. A model has many parameters of the same
shape, so a wrong guess would go unnoticed. A *reading*, which maps numbers to names, is accepted
only if all shapes fit and no other reading fits too. These readings are tried:

- The saved groups are this optimizer's, as `load_state_dict` assumes. Each group lists its
  parameters either in this optimizer's order or in the model's order.
- If that fails and `Trainer` wrote the checkpoint, each group keeps the model's order. The shapes
  may then show which group each parameter went to.
"""

import dataclasses
import functools
from collections import deque
from collections.abc import Iterator

import torch

from paraminit import tape
from paraminit.loading.fitting import joined_for
from paraminit.managed.laziness import some_of
from paraminit.modules.matcher import plain_name
from paraminit.resuming import zero_stage_0
from paraminit.resuming.saved import SavedOptimizer, SavedParameter, is_source, map_leaves
from paraminit.resuming.slots import LiveOptimizer, Member
from paraminit.weights.checkpoint import load_error

Named = dict[str, SavedParameter]
_ADVICE = (
    "Load it into an optimizer with the groups that saved it, and save again with paraminit.save, "
    "which stores names."
)


def by_name(saved: SavedOptimizer, live: LiveOptimizer) -> Named:
    """Return the saved parameters by their names in the model.

    A parameter that the model lacks keeps the name that it was saved under.
    """
    if saved.stage_0 is not None and (saved.stage_0.is_split or live.is_split):
        saved = dataclasses.replace(saved, parameters=zero_stage_0.named(saved.stage_0, live))
    if all(isinstance(key, str) for key in saved.parameters):
        return _joined(_in_model(saved, live), live)
    groups: list[list[SavedParameter]] = [[] for _ in saved.groups]
    for parameter in saved.parameters.values():
        groups[parameter.group].append(parameter)
    groups = list(filter(None, groups))
    read = _from_flat_groups if saved.is_flat else _by_position
    readings = [named for order in _orders(live) if (named := read(groups, order)) is not None]
    if not readings and saved.is_of_trainer and not saved.is_flat:
        readings = list(filter(None, [_dealt_in_model_order(groups, live)]))
    if not readings:
        sizes = [len(group) for group in groups]
        cause = f"its groups, of {sizes} tensors, are not this optimizer's in size or in shapes"
    elif any(list(reading) != list(readings[0]) for reading in readings):
        cause = "they fit both this optimizer's order and the model's, which differ"
    else:
        return readings[0]
    raise load_error(
        saved.label, f"its parameters have numbers and no names, and {cause}. {_ADVICE}"
    )


def _in_model(saved: SavedOptimizer, live: LiveOptimizer) -> Named:
    """Translate saved names into the model's. A tied parameter gets its first name."""
    names = [plain_name(name) for name in saved.parameters]
    if not any(name in live.parameters for name in names):
        names = [name.removeprefix("module.") for name in names]  # as DDP names them
    first = {whole.identity: name for name, whole in reversed(live.parameters.items())}
    names = [first[live.parameters[n].identity] if n in live.parameters else n for n in names]
    named = dict(zip(names, saved.parameters.values(), strict=True))
    if len(named) < len(names):
        tied = [name for name in named if names.count(name) > 1]
        cause = f"{some_of(tied)} is tied to another parameter here, and was trained apart from it."
        raise load_error(saved.label, cause)
    return named


def _joined(named: Named, live: LiveOptimizer) -> Named:
    """Join the tensor-parallel shards of a DeepSpeed save that was made with `mpu=`.

    Its files do not say how the shards join. Attributes on the live model's parameters do.
    """
    for name in list(named):
        if name not in live.parameters:
            continue
        parameter, join = named[name], functools.partial(joined_for, live.parameters[name].like)
        state, master = map_leaves((parameter.state, parameter.master), join)
        named[name] = dataclasses.replace(parameter, state=state, master=master)
    return named


def _orders(live: LiveOptimizer) -> Iterator[list[list[Member]]]:
    """Yield each order in which the saved optimizer may have listed the members of its groups."""
    groups: dict[int, list[Member]] = {}
    for slot in live.slots:
        groups.setdefault(id(slot.group), []).extend(slot.members)
    for key, members in groups.items():  # AutoEP cuts one parameter into two
        groups[key] = list({member.name: member for member in members}.values())
    # The live order counts only if the script chose it. Within an FSDP1 flat parameter, FSDP1 chose
    # the order.
    if live.engine is not None or all(len(slot.members) == 1 for slot in live.slots):
        yield list(groups.values())
    position = {name: number for number, name in enumerate(live.parameters)}
    yield [sorted(group, key=lambda member: position[member.name]) for group in groups.values()]


def _by_position(groups: list[list[SavedParameter]], order: list[list[Member]]) -> Named | None:
    """Pair saved and live parameters by position. Return None if counts or shapes differ."""
    if list(map(len, groups)) != list(map(len, order)):
        # Either optimizer may list frozen parameters too, which DeepSpeed leaves out.
        with_state = ([p for p in group if p.state] for group in groups)
        groups, order = list(filter(None, with_state)), _trained_only(order)
        if list(map(len, groups)) != list(map(len, order)):
            return None
    pairs = [pair for both in zip(order, groups, strict=True) for pair in zip(*both, strict=True)]
    if not all(_fits(parameter, member) for member, parameter in pairs):
        return None
    return {member.name: parameter for member, parameter in pairs}


def _from_flat_groups(
    groups: list[list[SavedParameter]], order: list[list[Member]]
) -> Named | None:
    """Cut each group's flat state into its parameters. Return None if the sizes differ."""
    order = _trained_only(order)
    sizes = [{(sum(member.whole.shape.numel() for member in group),)} for group in order]
    if sizes != [flat.shapes() for (flat,) in groups]:
        return None
    named = {}
    for (flat,), members in zip(groups, order, strict=True):
        start = 0
        for member in members:
            named[member.name] = _cut(flat, start, member.whole.shape)
            start += member.whole.shape.numel()
    return named


def _cut(flat: SavedParameter, start: int, shape: torch.Size) -> SavedParameter:
    def cut(value: object) -> object:
        if not is_source(value):
            return value
        return tape.source_of(tape.from_source(value)[start : start + shape.numel()].view(shape))

    return SavedParameter(flat.group, *map_leaves((flat.state, flat.master), cut))


def _dealt_in_model_order(groups: list[list[SavedParameter]], live: LiveOptimizer) -> Named | None:
    """Give each trained parameter, in model order, the next entry of the one group that fits.

    Return None if no group or several groups fit, or if entries are left over.
    """
    members, queues, named = live.members(), list(map(deque, groups)), {}
    for member in (members[name] for name in live.parameters if name in members):
        if _is_trained(member):
            fitting = [queue for queue in queues if queue and _fits(queue[0], member)]
            if len(fitting) != 1:
                return None
            named[member.name] = fitting[0].popleft()
    return None if any(queues) else named


def _trained_only(order: list[list[Member]]) -> list[list[Member]]:
    """Drop the frozen members, and the groups that are then empty."""
    trained = ([member for member in group if _is_trained(member)] for group in order)
    return list(filter(None, trained))


def _is_trained(member: Member) -> bool:
    return member.whole.like.requires_grad


def _fits(parameter: SavedParameter, member: Member) -> bool:
    """Return whether the saved shapes allow `parameter` to be `member`.

    State with several shapes, such as an 8-bit optimizer's, does not show the parameter's shape,
    and so fits any member.
    """
    shapes = parameter.shapes() - {()}
    return len(shapes) != 1 or member.whole.shape in shapes
