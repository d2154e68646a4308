"""Build the result of FSDP1's `optim_state_dict` on rank 0, with placeholders as moments.

A rank has state only for the parameters that it holds a part of. So the ranks first exchange an
*outline* of each parameter's state: its keys, its moments' dtypes and its counters' values. The
moments stay sharded until rank 0 reads them through `serving.py`. `resuming/__init__.py` defines
slots, members, moments and counters.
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
from paraminit.saving.state_dicts import DECLINED, local_tensor


class _Moment(NamedTuple):
    """Stands in an outline for a tensor that has one element per element of its parameter."""

    dtype: torch.dtype


class _Counter(NamedTuple):
    """A zero-dimensional tensor, in a form that can be compared with `==`."""

    value: float
    dtype: torch.dtype


def state_dict_of(
    service: Service, root: nn.Module, optimizer: Any, stock: Callable[..., Any]
) -> Any:
    """Return the full optimizer state dict on rank 0, and `{}` elsewhere. All ranks must call it.

    `stock` is FSDP1's own function. As in `state_dicts.py`, all ranks get `DECLINED` if the stock
    code has to gather.
    """
    peers, local_state = Peers([world()]), optimizer.state_dict()
    with peers.together():
        try:
            members = _members(root, optimizer, local_state)
            local_outlines = [_outline(slot, member) for slot, member in members]
        except ValueError:
            local_outlines = None
    if (outlines := _merged(peers.gather(local_outlines))) is None:
        return DECLINED
    # Given no state, FSDP1 only names the parameters of each group, and answers on rank 0.
    groups = stock(root, optimizer, local_state | {"state": {}}).get("param_groups", [])
    names = peers.broadcast_object([name for group in groups for name in group["params"]])
    if len(names) != len(members):
        return DECLINED
    state = {name: outline for name, outline in zip(names, outlines, strict=True) if outline}
    by_name = dict(zip(names, members, strict=True))
    moments = [(n, key) for n in state for key in state[n] if isinstance(state[n][key], _Moment)]

    def describe() -> list[LocalTensor]:
        return [_local_moment(by_name[name], key, state[name][key].dtype) for name, key in moments]

    if (placeholders := service.start(describe)) is None:
        return DECLINED
    if dist.get_rank() != 0:
        return {}
    for (name, key), placeholder in zip(moments, placeholders, strict=True):
        state[name][key] = placeholder
    return {"state": _in_stock_order(root, state, by_name), "param_groups": groups}


def _members(
    root: nn.Module, optimizer: Any, local_state: dict[str, Any]
) -> list[tuple[Slot, Member]]:
    """Return each parameter with its slot. Raise ValueError if only the stock code can gather."""
    live = slots.describe(root, optimizer)
    if any(member.local_range is None for slot in live.slots for member in slot.members):
        raise ValueError("FSDP1 does not shard every parameter.")
    for number, slot in enumerate(live.slots):
        entry = local_state["state"].get(number, {})
        if entry.keys() != slot.state.keys() or any(entry[k] is not slot.state[k] for k in entry):
            raise ValueError("The optimizer's state_dict() changes its state.")
    return [(slot, member) for slot in live.slots for member in slot.members]


def _outline(slot: Slot, member: Member) -> dict[str, Any]:
    """Return the outline of a parameter's state.

    The outline is empty if this rank holds none of the parameter, because its counters may then lag
    behind.
    """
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
    return outline if member.local_range else {}


def _merged(by_rank: dict[int, list[dict[str, Any]]]) -> list[dict[str, Any]] | None:
    """Return each parameter's outline, or None if a rank sent none or the ranks disagree."""
    if len(by_rank) < dist.get_world_size() or len(set(map(len, by_rank.values()))) > 1:
        return None
    merged: list[dict[str, Any]] = []
    for outlines in zip(*by_rank.values(), strict=True):
        merged.append(max(outlines, key=len))
        if any(outline and outline != merged[-1] for outline in outlines):
            return None
    return merged


def _local_moment(place: tuple[Slot, Member], key: str, dtype: torch.dtype) -> LocalTensor:
    """Return this rank's part of a parameter's moment `key`."""
    slot, member = place
    shard = slot.shard(member, slot.state[key]) if key in slot.state else LocalShard(dtype, [])
    whole = member.whole._replace(
        like=torch.empty(0), local_shard=lambda _: contextlib.nullcontext(shard)
    )
    return local_tensor(f"{member.name}.{key}", whole)


def _in_stock_order(
    root: nn.Module, state: dict[str, dict[str, Any]], members: dict[str, tuple[Slot, Member]]
) -> dict[str, Any]:
    """Return `state` with its entries in FSDP1's order, and its counters as tensors.

    With `use_orig_params`, FSDP1 sorts by name, and keeps each unit's parameters together.
    """
    names, kinds = list(state), [torch.Tensor, _Counter, object]
    if is_sorted := saving_targets.fsdp1_uses_original_parameters(root):
        units = {
            whole.identity: wrapper
            for wrapper in root.modules()
            for _, _, whole in engines.engine_of_wrapper(wrapper).taken_by(wrapper)
        }
        by_unit: dict[nn.Module, list[str]] = {}
        for name in sorted(state):
            by_unit.setdefault(units[members[name][1].whole.identity], []).append(name)
        names = [name for unit in by_unit.values() for name in unit]

    def place(item: tuple[str, Any]) -> int:
        kind = next(number for number, cls in enumerate(kinds) if isinstance(item[1], cls))
        return -kind if is_sorted else kind

    return {
        name: {
            key: _counter_as_tensor(value) for key, value in sorted(state[name].items(), key=place)
        }
        for name in names
    }


def _counter_as_tensor(value: Any) -> Any:
    if isinstance(value, _Counter):
        return torch.tensor(value.value, dtype=value.dtype, device="cpu")
    return value
