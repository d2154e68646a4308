"""Describe the files that `save(optimizer=)` adds, in the format of `resuming/own_format.py`.

A moment is written like a parameter: as a whole tensor, from the regions that each rank holds.
State that is not element-wise cannot be joined, so each rank writes its own copy, unless the
parameter is unsharded.
"""

import contextlib
import secrets
from collections.abc import Hashable
from pathlib import Path
from typing import Any, TypeGuard

import torch
from torch import nn

from paraminit import engines, tape
from paraminit.base.boxes import Region
from paraminit.base.digests import short_hash
from paraminit.engines.interface import LocalShard
from paraminit.errors import RankMismatchError
from paraminit.ranks import launcher
from paraminit.ranks.dtensor import is_dtensor
from paraminit.ranks.peers import Peers
from paraminit.resuming import engine_state, own_format, settings, slots
from paraminit.resuming.own_format import InFile, encode
from paraminit.resuming.placements import as_local_part
from paraminit.resuming.rank_buffers import OwnBuffers
from paraminit.resuming.saved import COUNTERS, is_element_wise, map_leaves
from paraminit.resuming.slots import Member, Slot
from paraminit.saving.casting import Cast
from paraminit.saving.contents import Contents
from paraminit.saving.local_tensors import LocalTensor, check_dense
from paraminit.tape.provenance import sources_in


def with_optimizer(contents: Contents, model: nn.Module, optimizer: Any) -> Contents:
    """Return `contents` plus the optimizer's tensors. Its `complete` then adds the manifest."""
    live = slots.describe(model, optimizer)
    description, own_buffers = _Description(live, model, contents), OwnBuffers(live)
    combined = contents._replace(weights=contents.weights | {own_format.STEM: description.tensors})

    def complete(peers: Peers) -> Contents:
        manifest = description.manifest(peers)
        if buffers := own_buffers.differing(peers):
            manifest["ranks_with_buffers"] = len(buffers)

        def write_configs(root: Path) -> None:
            contents.write_configs(root)
            (path := root / own_format.MANIFEST).parent.mkdir(exist_ok=True)
            path.write_text(own_format.dumps(manifest), encoding="utf-8")
            if buffers:
                own_format.write_buffers(root, buffers)

        header = {own_format.ID_IN_HEADER: manifest["id"]}
        return combined._replace(write_configs=write_configs, header=header)

    return combined._replace(complete=complete)


class _Description:
    """This rank's view of the optimizer. `tensors` are placeholders that read from its slots."""

    def __init__(self, live: slots.LiveOptimizer, model: nn.Module, of_model: Contents) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._live, self._stems = live, list(of_model.weights)
        with live.unmodified.shown():
            self._replicas = engines.declared_replicas(model)
        self._in_weights = _unrounded(of_model)
        self._boxes: dict[str, list[tuple[Region, torch.Tensor]]] = {}
        self._parameters: dict[str, dict[str, Any]] = {}
        self._by_rank: list[Any] = []
        self._engine = encode(engine_state.state_of(live.engine))
        for slot in live.slots:
            self._add(slot)

    def manifest(self, peers: Peers) -> dict[str, Any]:
        """Merge the ranks' descriptions into the manifest. All ranks must call it.

        Ranks know of different parameters under FSDP1 and in a pipeline.
        """
        local = self._parameters, self._by_rank
        described = {0: local}
        if peers:
            hashes = peers.gather(own_hash := short_hash(local))
            first = min(rank for rank, digest in hashes.items() if digest == own_hash)
            described = dict(
                sorted(peers.gather(local if first == launcher.rank() else None).items())
            )
        parameters = _merged({rank: entries for rank, (entries, _) in described.items()})
        groups: dict[str, tuple[int, Any]] = {}
        for entry in parameters.values():
            entry["group"], _ = groups.setdefault(
                repr(entry["group"]), (len(groups), entry["group"])
            )
        manifest = {
            "format": own_format.FORMAT,
            "kind": settings.kind_of(self._live.optimizer),
            "layout": self._live.layout,
            "weights": self._stems,
            "engine": self._engine,
            "groups": [group for _, group in groups.values()],
            "parameters": parameters,
            "by_rank": [state for _, by_rank in described.values() for state in by_rank],
        }
        # The first rank writes the manifest, and every writer needs its id.
        return manifest | {"id": peers.broadcast_object(secrets.token_hex(16))}

    def _add(self, slot: Slot) -> None:
        """Record the state, group settings and master weights of the parameters in `slot`."""
        can_be_cut = is_element_wise(slot.state, slot.is_laid_out_like)
        is_by_rank = not (can_be_cut or slot.is_whole)
        if is_by_rank:
            prefix = f"rank{launcher.rank()}.{slot.members[0].name}"
            state = encode(self._uncut_state(prefix, slot))
            self._by_rank.append({"rank": launcher.rank(), "slot": slot.layout, "state": state})
        group = encode(settings.own_settings(self._live.optimizer, slot.group))
        for member in slot.members:
            entry = self._parameters[member.name] = {"group": group}
            if is_by_rank:
                entry["is_by_rank"] = True
            elif slot.state:
                state = (
                    self._element_wise_state(slot, member)
                    if can_be_cut
                    else self._uncut_state(member.name, slot)
                )
                entry["state"] = encode(state)
            if self._needs_master(slot, member):
                entry["master"] = encode(self._add_whole(slot, member, "master", slot.tensor))

    def _needs_master(self, slot: Slot, member: Member) -> bool:
        """Return whether the model's files lack the exact weight that the optimizer steps."""
        if not member.whole.like.requires_grad:
            return False
        is_rounded = slot.tensor.dtype != member.whole.like.dtype
        # A parameter that DeepSpeed's model parallelism has split gets a new identity in each
        # `Unmodified.shown()` block, so it is looked up by its name.
        known_as = member.whole.identity if member.regions is None else member.name
        return is_rounded or known_as not in self._in_weights

    def _element_wise_state(self, slot: Slot, member: Member) -> dict[str, Any]:
        """Return the member's state, with each moment registered as a whole tensor."""
        return {
            key: value
            if key in COUNTERS or value is None
            else self._add_whole(slot, member, key, value)
            for key, value in slot.state.items()
        }

    def _add_whole(self, slot: Slot, member: Member, key: str, values: torch.Tensor) -> InFile:
        """Register the member's regions of `values` as part of a whole tensor to be saved.

        Regions that an earlier model-parallel rank has too are left out. ZeRO partitions each
        rank's copy at different places, so the copies' parts would overlap.
        """
        name = f"{member.name}.{key}"
        if member.regions is not None:
            member = member._replace(regions=member.regions.without_repeats())
        # AutoEP keeps the halves of one parameter in two live parameters, so boxes accumulate.
        boxes = self._boxes.setdefault(name, [])
        if not member.is_repeat:
            boxes += slot.shard(member, values).boxes
        shard = LocalShard(values.dtype, boxes)
        whole = member.whole._replace(
            like=torch.empty(0), local_shard=lambda _: contextlib.nullcontext(shard)
        )
        replicas = self._replicas.get(whole.identity, ())
        self.tensors[name] = tape.from_source(LocalTensor(name, whole, True, replicas, None))
        return InFile(name)

    def _uncut_state(self, prefix: str, slot: Slot) -> dict[str, Any]:
        """Return the slot's state, with its tensors registered unchanged under `prefix`."""

        def put(key: str, leaf: Any) -> Any:
            if key in COUNTERS or not isinstance(leaf, torch.Tensor):
                return leaf
            name = f"{prefix}.{key}"
            if is_dtensor(leaf):
                part = as_local_part(name, leaf, slot.tensor)
                return part._replace(local=put(key, part.local))
            while name in self.tensors:  # a list of tensors, such as Shampoo's factors
                name += "+"
            self.tensors[name] = check_dense(name, leaf)
            return InFile(name)

        return {
            key: map_leaves(value, lambda leaf, key=key: put(key, leaf))  # type: ignore[misc]
            for key, value in slot.state.items()
        }


def _unrounded(contents: Contents) -> set[Hashable]:
    """Return the identities of the model's tensors that `contents` saves without rounding.

    The result also has the names of those that are split across ranks.
    """
    tensors = (t for state in contents.weights.values() for t in state.values())
    sources = (source for t in tensors if tape.is_pending(t) for source in sources_in(t))
    exact = (leaf.source if _is_widened(leaf) else leaf for leaf in sources)
    local_tensors = [source for source in exact if isinstance(source, LocalTensor)]
    return {t.identity for t in local_tensors} | {t.name for t in local_tensors if t.is_split}


def _is_widened(source: object) -> TypeGuard[Cast]:
    return isinstance(source, Cast) and source.dtype.itemsize > source.source.dtype.itemsize


def _merged(by_rank: dict[int, dict[str, dict[str, Any]]]) -> dict[str, dict[str, Any]]:
    """Merge the ranks' entries for each parameter. Raise if two ranks disagree."""
    merged: dict[str, dict[str, Any]] = {}
    for rank, parameters in by_rank.items():
        for name, entry in parameters.items():
            known = merged.setdefault(name, {})
            for key, value in entry.items():
                if known.setdefault(key, value) != value:
                    raise RankMismatchError(
                        f"The optimizer's {key} for {name} is {value} on rank {rank}, but "
                        f"{known[key]} on another. Nothing was saved. Step the optimizer and its "
                        "scheduler on every rank."
                    )
    return merged
