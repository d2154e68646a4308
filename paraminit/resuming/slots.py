"""Describe a live optimizer by the tensors that it steps, and the parameter regions in them.

Each such tensor is a `Slot`. Without an engine and under FSDP2, a slot is one parameter. FSDP1 and
DeepSpeed join ranges of several parameters into one flat tensor. In both cases a moment has the
slot's shape, and therefore the same regions.

Names and regions are those of the unmodified model. Under DeepSpeed's tensor and expert
parallelism, a live parameter has only some regions of an unmodified parameter, or has regions of
several.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from paraminit import engines
from paraminit._compat import torch_dist, zero, zero_optimizers, zero_splits
from paraminit.engines.interface import LocalShard, WholeTensor
from paraminit.introspection import is_instance
from paraminit.modules.holdings import join, walk
from paraminit.modules.matcher import plain_name
from paraminit.ranks.dtensor import is_dtensor, local
from paraminit.weights.affine import Regions

_NAMES = {"fsdp2": "FSDP2", "fsdp1": "FSDP1", "ddp": "DDP"}


class Member(NamedTuple):
    """A parameter that has elements in a slot.

    Attributes:
        whole: The parameter in the unmodified model.
        local_range: In a flat slot, the range of the flattened live parameter that this rank holds.
        offset: Where that range begins in the slot.
        regions: The regions of `whole` in the live parameter, or None if that is `whole` itself.
        is_repeat: Whether an earlier tensor-parallel rank or pipeline stage steps a copy.
    """

    name: str
    whole: WholeTensor
    local_range: range | None = None
    offset: int = 0
    regions: Regions | None = None
    is_repeat: bool = False


Members = dict[Hashable, list[Member]]


class Slot(NamedTuple):
    """One tensor that the optimizer steps, which is a key of `optimizer.state`.

    `is_master` says that the tensor is DeepSpeed's master copy, which the engine copies into the
    parameters after each step.
    """

    tensor: torch.Tensor
    members: list[Member]
    optimizer: Any
    group: dict[str, Any]
    is_master: bool = False

    @property
    def state(self) -> dict[str, Any]:
        return self.optimizer.state.get(self.tensor, {})

    @property
    def is_whole(self) -> bool:
        """Whether the slot is one whole parameter, in that parameter's shape."""
        first = self.members[0]
        return first.local_range is None and first.regions is None and not is_dtensor(self.tensor)

    @property
    def layout(self) -> str:
        """A string that is equal for slots that hold the same elements in the same places."""
        parts = [
            (m.name, m.offset, [box for box, _ in self.shard(m, self.tensor).boxes])
            for m in self.members
        ]
        return f"{tuple(local(self.tensor).shape)} {parts}"

    def is_laid_out_like(self, value: object) -> bool:
        if not isinstance(value, torch.Tensor) or value.shape != self.tensor.shape:
            return False
        return getattr(value, "placements", None) == getattr(self.tensor, "placements", None)

    def shard(self, member: Member, values: torch.Tensor) -> LocalShard:
        """Return the member's regions in `values`, which is laid out like the slot's tensor."""
        values = values.detach()
        if member.local_range is None and member.regions is None:
            return LocalShard(values.dtype, engines.owner_of(values).destinations(values))
        if member.local_range is None:
            assert member.regions is not None
            return LocalShard(values.dtype, member.regions.on(values))
        flat = values[member.offset : member.offset + len(member.local_range)]
        if member.regions is not None:
            regions = member.regions.in_range(member.local_range.start, member.local_range.stop)
            return LocalShard(values.dtype, regions.on(flat))
        return LocalShard.of_range(member.whole.shape, member.local_range.start, flat, ())


@dataclass
class LiveOptimizer:
    """This job's optimizer and model. `optimizer` is the one that steps, inside any wrappers.

    Attributes:
        engine: The DeepSpeed engine, or None.
        parameters: The model's parameters by name, in its order. A tied one has several names.
        unmodified: Its `shown()` presents the unmodified model, with the same `parameters`.
        model: The model as it was passed to `describe`.
    """

    optimizer: Any
    engine: Any
    slots: list[Slot]
    parameters: dict[str, WholeTensor]
    layout: str
    unmodified: engines.Unmodified
    model: nn.Module

    @property
    def is_split(self) -> bool:
        """Whether DeepSpeed's model parallelism has given the ranks different parameters."""
        return self.engine is not None and zero.has_own_model_parallelism(self.engine)

    def members(self) -> dict[str, Member]:
        return {member.name: member for slot in self.slots for member in slot.members}


def describe(model: nn.Module, optimizer: Any) -> LiveOptimizer:
    """Return the optimizer's slots, without communicating or changing the optimizer.

    If `optimizer` is None, there are no slots.
    """
    while is_instance(optimizer, "accelerate.optimizer", "AcceleratedOptimizer"):
        optimizer = optimizer.optimizer
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise TypeError(f"optimizer= takes one optimizer, not a {type(optimizer).__name__}.")
    engines.reshard(model.modules())
    engine = next(filter(engines.named("deepspeed").is_wrapper, model.modules()), None)
    unmodified, layout = engines.Unmodified(model), _layout(model, engine)
    with unmodified.shown():
        parameters = _named_parameters(model)
    if optimizer is None:
        return LiveOptimizer(None, engine, [], parameters, layout, unmodified, model)
    if engine is not None:
        if not zero_optimizers.is_optimizer_of(engine, optimizer):
            raise ValueError("optimizer= is not this DeepSpeed engine's. Pass engine.optimizer.")
        optimizer = zero_optimizers.inner_optimizer(engine)
    members = _members(parameters, engine)
    if engine is not None and zero_optimizers.is_wrapped(engine):
        slots = list(_slots_of_deepspeed(engine, members))
    else:
        slots = list(_slots_of_torch(model, optimizer, members))
    _check_state_is_by_parameter(optimizer, slots)
    return LiveOptimizer(optimizer, engine, slots, parameters, layout, unmodified, model)


def _members(parameters: dict[str, WholeTensor], engine: Any) -> Members:
    """Return the members by the identity of their live parameter. A tied one has its first name."""
    members: Members = {}
    repeats = set() if engine is None else zero_splits.repeated_parameters(engine)
    firsts = {whole.identity: (name, whole) for name, whole in reversed(parameters.items())}
    for name, whole in firsts.values():
        cuts = engines.owner_of(whole.like).cuts(whole.like)
        if cuts is None:
            members[whole.identity] = [Member(name, whole, is_repeat=whole.identity in repeats)]
        for tensor, regions in cuts or ():
            members.setdefault(id(tensor), []).insert(0, Member(name, whole, regions=regions))
    return members


def _named_parameters(model: nn.Module) -> dict[str, WholeTensor]:
    wholes = engines.whole_parameters(model)
    return {
        plain_name(join(prefix, key)): whole
        for prefix, module in walk(engines.inner_model(model), every_name=True)
        for key, whole in wholes[module].items()
        if whole is not None
    }


def _slots_of_deepspeed(engine: Any, members: Members) -> Iterator[Slot]:
    for master in zero_optimizers.masters(engine):
        in_slot = [
            member._replace(local_range=elements, offset=offset)
            for parameter, elements, offset in master.parameters
            for member in _members_of(parameter, members)
        ]
        if in_slot:
            yield Slot(master.tensor, in_slot, master.optimizer, master.group, is_master=True)


def _slots_of_torch(model: nn.Module, optimizer: Any, members: Members) -> Iterator[Slot]:
    flattened: dict[int, list[Member]] = {}
    for wrapper in filter(engines.named("fsdp1").is_wrapper, model.modules()):
        for part in torch_dist.flat_parameter_parts(wrapper):
            (member,) = members[part.places[0]]
            if part.offset is not None or part.groups:
                local_range = range(part.start, part.start + len(part.values()))
                member = member._replace(local_range=local_range, offset=part.offset or 0)
            flattened.setdefault(id(part.like), []).append(member)
    for group in optimizer.param_groups:
        for tensor in group["params"]:
            in_slot = flattened.get(id(tensor)) or _members_of(tensor, members)
            if zero.is_partitioned_by_an_optimizer(tensor) or zero.has_partition(tensor):
                raise ValueError("Under DeepSpeed, pass the engine as the model.")
            yield Slot(tensor, in_slot, optimizer, group)


def _members_of(tensor: torch.Tensor, members: Members) -> list[Member]:
    if id(tensor) not in members:
        raise ValueError(
            f"The optimizer steps a tensor of shape {tuple(tensor.shape)} that is no parameter of "
            "this model. Make the optimizer after sharding, and pass a module that has all its "
            "parameters. Under DeepSpeed, pass the engine as the model."
        )
    return members[id(tensor)]


def _check_state_is_by_parameter(optimizer: Any, slots: list[Slot]) -> None:
    """Raise if the optimizer has state that belongs to no slot.

    A save would otherwise look complete, and a resume would silently reset that state.
    """
    attributes = [
        item
        for value in vars(optimizer).values()
        for item in (value if isinstance(value, list | tuple) else [value])
    ]
    stepped = {id(slot.tensor) for slot in slots}
    if inner := next(
        (item for item in attributes if isinstance(item, torch.optim.Optimizer)), None
    ):
        what = f"another optimizer, a {type(inner).__name__}"
    elif keys := [k for k, state in optimizer.state.items() if id(k) not in stepped and state]:
        what = "the state of a tensor that it no longer steps"
        what = what if isinstance(keys[0], torch.Tensor) else repr(keys[0])
    elif keys := [
        key for key in _own_state_dict(optimizer) if key not in ("state", "param_groups")
    ]:
        what = repr(keys[0])
    else:
        return
    raise ValueError(
        f"{type(optimizer).__name__} holds {what}, and paraminit moves only state that belongs to "
        "a parameter. Use its own state_dict() and load_state_dict()."
    )


def _own_state_dict(optimizer: Any) -> dict[str, Any]:
    """Return the optimizer's state dict if its class overrides `state_dict`, and otherwise {}.

    torch's own method adds no other keys, and fails between ZeRO-3's steps.
    """
    is_of_torch = type(optimizer).state_dict is torch.optim.Optimizer.state_dict
    is_listed = any(group["params"] for group in optimizer.param_groups)
    return optimizer.state_dict() if is_listed and not is_of_torch else {}


def _layout(model: nn.Module, engine: Any) -> str:
    """Return the layout's name for messages, such as "FSDP2 on 4 ranks"."""
    makers = (engines.engine_of_wrapper(module).name for module in model.modules())
    name = next((_NAMES[maker] for maker in makers if maker in _NAMES), None)
    if engine is not None:
        name = zero_splits.layout_name(engine.zero_optimization_stage(), zero_splits.of(engine))
    elif name is None:
        name = "DTensors" if any(map(is_dtensor, model.parameters())) else "a plain model"
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    return f"{name} on {ranks} {'ranks' if ranks > 1 else 'rank'}"
