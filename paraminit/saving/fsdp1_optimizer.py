"""What `FullyShardedDataParallel.optim_state_dict` gathers on rank 0, with placeholders as moments.

A rank has state only for the parameters that it holds a part of. So the ranks first tell each other
which keys each parameter's state has, and the values of its counters.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from paraminit import engines
from paraminit._compat import saving_targets
from paraminit.engines.interface import LocalShard
from paraminit.ranks.peers import Peers, world
from paraminit.resuming import slots
from paraminit.resuming.slots import Member, Slot
from paraminit.saving.local_tensors import LocalTensor
from paraminit.saving.serving import Service
from paraminit.saving.state_dicts import DECLINED, hold


class _Moment(NamedTuple):
    """Stands for a tensor that has an element for each of its parameter's."""

    dtype: torch.dtype


class _Counter(NamedTuple):
    """A tensor of no dimensions, in a form that can be compared."""

    value: float
    dtype: torch.dtype


def state_dict_of(
    service: Service, root: nn.Module, optimizer: Any, stock: Callable[..., Any]
) -> Any:
    """A collective, like those of `state_dicts.py`. `stock` is FSDP1's function."""
    peers, listed = Peers([world()]), optimizer.state_dict()
    with peers.together():
        try:
            members = _members(root, optimizer, listed)
            own = [_outline(slot, member) for slot, member in members]
        except ValueError:
            own = None
    if (outlines := _merged(peers.gather(own))) is None:
        return DECLINED
    # Given no state, FSDP1 only names the parameters of each group, and answers on rank 0.
    groups = stock(root, optimizer, listed | {"state": {}}).get("param_groups", [])
    names = peers.first_object([name for group in groups for name in group["params"]])
    if len(names) != len(members):
        return DECLINED
    state = {name: outline for name, outline in zip(names, outlines, strict=True) if outline}
    by_name = dict(zip(names, members, strict=True))
    moments = [(n, key) for n in state for key in state[n] if isinstance(state[n][key], _Moment)]

    def describe() -> list[LocalTensor]:
        return [_hold(by_name[name], key, state[name][key].dtype) for name, key in moments]

    if (placeholders := service.start(describe)) is None:
        return DECLINED
    if dist.get_rank() != 0:
        return {}
    for (name, key), placeholder in zip(moments, placeholders, strict=True):
        state[name][key] = placeholder
    return {"state": _in_stock_order(root, state, by_name), "param_groups": groups}


def _members(root: nn.Module, optimizer: Any, listed: dict[str, Any]) -> list[tuple[Slot, Member]]:
    live = slots.describe(root, optimizer)
    if any(member.held is None for slot in live.slots for member in slot.members):
        raise ValueError("FSDP1 does not shard every parameter.")
    for number, slot in enumerate(live.slots):
        shown = listed["state"].get(number, {})
        if shown.keys() != slot.state.keys() or any(shown[k] is not slot.state[k] for k in shown):
            raise ValueError("The optimizer's state_dict() changes its state.")
    return [(slot, member) for slot in live.slots for member in slot.members]


def _outline(slot: Slot, member: Member) -> dict[str, Any]:
    """Empty if this rank holds none of the parameter, whose counters may then lag behind."""
    outline: dict[str, Any] = {}
    for key, value in sorted(slot.state.items()):
        if value is None or isinstance(value, int | float | str):
            outline[key] = value
        elif type(value) is torch.Tensor and value.dim() == 0:
            outline[key] = _Counter(value.item(), value.dtype)
        elif type(value) is torch.Tensor and slot.is_laid_out_like(value):
            outline[key] = _Moment(value.dtype)
        else:
            raise ValueError(f"{key} is not element by element.")
    return outline if member.held else {}


def _merged(by_rank: dict[int, list[dict[str, Any]]]) -> list[dict[str, Any]] | None:
    """None unless all ranks that have a parameter's state agree on its outline."""
    if len(by_rank) < dist.get_world_size() or len(set(map(len, by_rank.values()))) > 1:
        return None
    merged: list[dict[str, Any]] = []
    for outlines in zip(*by_rank.values(), strict=True):
        merged.append(max(outlines, key=len))
        if any(each and each != merged[-1] for each in outlines):
            return None
    return merged


def _hold(place: tuple[Slot, Member], key: str, dtype: torch.dtype) -> LocalTensor:
    slot, member = place
    shard = slot.shard(member, slot.state[key]) if key in slot.state else LocalShard(dtype, [])
    whole = member.whole._replace(
        like=torch.empty(0), local_shard=lambda _: contextlib.nullcontext(shard)
    )
    return hold(f"{member.name}.{key}", whole)


def _in_stock_order(
    root: nn.Module, state: dict[str, dict[str, Any]], members: dict[str, tuple[Slot, Member]]
) -> dict[str, Any]:
    """With `use_orig_params`, FSDP1 sorts by name, and keeps each unit's parameters together."""
    names, kinds = list(state), [torch.Tensor, _Counter, object]
    if is_sorted := saving_targets.fsdp1_uses_original_parameters(root):
        units = {
            whole.identity: wrapper
            for wrapper in root.modules()
            for _, _, whole in engines.maker_of(wrapper).taken_by(wrapper)
        }
        by_unit: dict[nn.Module, list[str]] = {}
        for name in sorted(state):
            by_unit.setdefault(units[members[name][1].whole.identity], []).append(name)
        names = [name for unit in by_unit.values() for name in unit]

    def place(item: tuple[str, Any]) -> int:
        kind = next(number for number, each in enumerate(kinds) if isinstance(item[1], each))
        return -kind if is_sorted else kind

    return {
        name: {key: _real(value) for key, value in sorted(state[name].items(), key=place)}
        for name in names
    }


def _real(value: Any) -> Any:
    if isinstance(value, _Counter):
        return torch.tensor(value.value, dtype=value.dtype, device="cpu")
    return value
