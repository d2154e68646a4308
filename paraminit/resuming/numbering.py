"""Give each saved parameter its name in this model, or refuse.

A plain state dict numbers its parameters group by group, and a model has many of one shape, so a
wrong guess would go unnoticed. A reading is taken only if all shapes fit and no other one does:

- The saved groups are this optimizer's, which is what `load_state_dict` assumes. Each lists its
  parameters as this optimizer does, or in the model's order.
- Failing that, `Trainer` wrote it. Its groups each keep the model's order, so the shapes may show
  how they were dealt out.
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
from paraminit.weights.checkpoint import refuse

Named = dict[str, SavedParameter]
_ADVICE = (
    "Load it into an optimizer with the groups that saved it, and save again with paraminit.save, "
    "which stores names."
)


def by_name(saved: SavedOptimizer, live: LiveOptimizer) -> Named:
    """A parameter that the model lacks keeps the name that it was saved under."""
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
    elif any(list(each) != list(readings[0]) for each in readings):
        cause = "they fit both this optimizer's order and the model's, which differ"
    else:
        return readings[0]
    raise refuse(saved.label, f"its parameters have numbers and no names, and {cause}. {_ADVICE}")


def _in_model(saved: SavedOptimizer, live: LiveOptimizer) -> Named:
    names = [plain_name(name) for name in saved.parameters]
    if not any(name in live.parameters for name in names):
        names = [name.removeprefix("module.") for name in names]  # as DDP names them
    first = {whole.identity: name for name, whole in reversed(live.parameters.items())}
    names = [first[live.parameters[n].identity] if n in live.parameters else n for n in names]
    named = dict(zip(names, saved.parameters.values(), strict=True))
    if len(named) < len(names):
        tied = [name for name in named if names.count(name) > 1]
        cause = f"{some_of(tied)} is tied to another parameter here, and was trained apart from it."
        raise refuse(saved.label, cause)
    return named


def _joined(named: Named, live: LiveOptimizer) -> Named:
    """Only the model's marks can say how the shards of a save under `mpu=` join."""
    for name in [name for name in named if name in live.parameters]:
        each, join = named[name], functools.partial(joined_for, live.parameters[name].like)
        state, master = map_leaves((each.state, each.master), join)
        named[name] = dataclasses.replace(each, state=state, master=master)
    return named


def _orders(live: LiveOptimizer) -> Iterator[list[list[Member]]]:
    groups: dict[int, list[Member]] = {}
    for slot in live.slots:
        groups.setdefault(id(slot.group), []).extend(slot.members)
    for key, members in groups.items():  # AutoEP cuts one parameter into two
        groups[key] = list({member.name: member for member in members}.values())
    # FSDP1 chose the order within a flat parameter, and the script did not.
    if live.engine is not None or all(len(slot.members) == 1 for slot in live.slots):
        yield list(groups.values())
    position = {name: number for number, name in enumerate(live.parameters)}
    yield [sorted(group, key=lambda member: position[member.name]) for group in groups.values()]


def _by_position(groups: list[list[SavedParameter]], order: list[list[Member]]) -> Named | None:
    if list(map(len, groups)) != list(map(len, order)):
        # One of them may list frozen parameters too, which DeepSpeed leaves out.
        groups = [kept for group in groups if (kept := [p for p in group if p.state])]
        order = [some for group in order if (some := [m for m in group if _is_trained(m)])]
        if list(map(len, groups)) != list(map(len, order)):
            return None
    pairs = [pair for each in zip(order, groups, strict=True) for pair in zip(*each, strict=True)]
    if not all(_fits(parameter, member) for member, parameter in pairs):
        return None
    return {member.name: parameter for member, parameter in pairs}


def _from_flat_groups(
    groups: list[list[SavedParameter]], order: list[list[Member]]
) -> Named | None:
    order = [some for group in order if (some := [m for m in group if _is_trained(m)])]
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
        return tape.recording(tape.from_source(value)[start : start + shape.numel()].view(shape))

    return SavedParameter(flat.group, *map_leaves((flat.state, flat.master), cut))


def _dealt_in_model_order(groups: list[list[SavedParameter]], live: LiveOptimizer) -> Named | None:
    members, queues, named = live.members(), list(map(deque, groups)), {}
    for member in (members[name] for name in live.parameters if name in members):
        if _is_trained(member):
            fitting = [queue for queue in queues if queue and _fits(queue[0], member)]
            if len(fitting) != 1:
                return None
            named[member.name] = fitting[0].popleft()
    return None if any(queues) else named


def _is_trained(member: Member) -> bool:
    return member.whole.like.requires_grad


def _fits(parameter: SavedParameter, member: Member) -> bool:
    """State of several shapes, such as an 8-bit optimizer's, does not show the parameter's."""
    shapes = parameter.shapes() - {()}
    return len(shapes) != 1 or member.whole.shape in shapes
