"""Replace an engine's broadcast of the first rank's model, and send only what may differ.

A lazy tensor need not be sent if every rank would compute the same values. That is proved when the
ranks recorded the same elementwise steps, on equal checkpoints (fill/copies.py). If only their
random draws differ, each rank takes over the first rank's draws. The other, "unproved" tensors are
sent one at a time, once the engine has sharded the model, and each rank keeps its own shard.
"""

import functools
import hashlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from paraminit import engines, rng, tape
from paraminit._compat import zero
from paraminit._compat.torch_module import buffers_of
from paraminit.base.boxes import whole
from paraminit.base.digests import short_hash
from paraminit.engines.interface import Groups
from paraminit.fill.copies import checkpoint_sources, place_of, unequal_keys
from paraminit.managed.targets import Target
from paraminit.modules.holdings import Holding, TensorKind
from paraminit.ranks import devices
from paraminit.ranks.peers import Ballot, Peers
from paraminit.tape.redrawing import can_redraw, redraw


class _Claim(NamedTuple):
    """One rank's description of one tensor."""

    form: tuple[Any, ...] | None
    """The shape and dtype. None if only the engine can send the tensor: it is meta or sharded."""
    is_lazy: bool
    steps: tuple[Any, ...] | None
    """All that decides the values, but for the draws. None if equal steps would prove nothing."""
    positions: Sequence[rng.Position]


class Broadcast:
    """A comparison of `targets` across the ranks of `groups`. All ranks must construct it.

    Targets that are not named in `fixed` may get the first rank's draws. So use this only where
    the engine would have broadcast them.

    Attributes:
        is_possible: Whether the ranks' targets are unsharded, not on the meta device, and equal in
            name, shape and dtype. If not, the engine's own broadcast must run.
        has_lazy: Whether any rank has a lazy tensor among the targets.
        is_mostly_lazy: Whether on every rank the lazy targets have most of the elements.
        unproved: The targets that have to be sent. All ranks have the same list.
    """

    def __init__(self, targets: list[Target], groups: Groups, fixed: Collection[str] = ()) -> None:
        self._peers, self._is_first = Peers(groups), all(g.rank() == 0 for g in groups)
        self._targets = {target.name: target for target in targets}
        # A script may move its model to a GPU without ever selecting that one.
        self._device = next((t.tensor.device for t in targets if _is_on_gpu(t.tensor)), None)
        with devices.current(self._device), self._peers.together() as ballot:
            claims = {name: _claim(target) for name, target in self._targets.items()}
            self.is_possible = all(claim.form for claim in claims.values())
            self.has_lazy = any(claim.is_lazy for claim in claims.values())
            sizes = [(t.tensor.numel(), t.is_pending) for t in targets] if self.is_possible else []
            self.is_mostly_lazy = sum(size if is_lazy else -size for size, is_lazy in sizes) > 0
            names = self._compare(claims, fixed, ballot) if self._peers else set()
        self.unproved = [target for target in targets if target.name in names]
        self._values: dict[str, torch.Tensor] = {}

    def keep_values(self) -> None:
        """Remember the first rank's values of the unproved targets, for `finish` or `send`.

        Call this before the engine takes the tensors.
        """
        for target in self.unproved:
            tensor = target.tensor
            if not self._is_first:
                value = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            elif target.is_pending:
                value = tape.bound_copy(tensor, tensor.device)
            else:
                value = tensor.data
            self._values[target.name] = value

    def finish(self, model: nn.Module) -> None:
        """Send the unproved tensors to where they are in `model` now. All ranks must call it."""
        parameters = engines.whole_parameters(model) if self.unproved else {}
        for target in self.unproved:
            _, module, key, kind, tensor = target.holdings[0]
            if kind is TensorKind.BUFFER:
                self.send(target.name, buffers_of(module)[key])
            elif zero.has_partition(tensor):
                self.send(target.name, tensor)
            else:
                self._send_to_shard(target.name, parameters[module][key])

    def send(self, name: str, destination: Any) -> None:
        """Write the first rank's value of an unproved target into `destination`.

        All ranks must call it.
        """
        if not zero.has_partition(destination):
            return self._send_to_shard(name, engines.whole_tensor(destination))
        import deepspeed

        # DeepSpeed knows how to write to a partition that is on NVMe, or quantized.
        with deepspeed.zero.GatheredParameters([destination], modifier_rank=0):
            value = self._take(name)
            if self._is_first:
                destination.data.copy_(value)

    @torch.no_grad()
    def _send_to_shard(self, name: str, destination: Any) -> None:
        """Broadcast the whole value, and copy this rank's boxes of it into `destination`."""
        with devices.current(self._device):
            value = self._peers.broadcast_tensor(self._take(name))
        with destination.local_shard(name) as shard:
            for box, memory in shard.boxes:
                memory.copy_(value[box])

    def _take(self, name: str) -> torch.Tensor:
        """Pop the first rank's remembered value as a real tensor. Other ranks get a buffer."""
        remembered = self._values.pop(name)
        if not (remembered.is_meta or tape.is_pending(remembered)):
            return remembered
        value = torch.empty(remembered.shape, dtype=remembered.dtype, device="cpu")
        if self._is_first:
            tape.source_of(remembered).read(whole(remembered.shape), value)
        return value

    def _compare(
        self, claims: dict[str, _Claim], fixed: Collection[str], ballot: Ballot
    ) -> set[str]:
        """Return the names of the unproved tensors, and adopt the first rank's draws for the rest.

        If all ranks recorded the same, they exchange only one number.
        """
        stored = {
            n: checkpoint_sources(self._targets[n]) for n, claim in claims.items() if claim.steps
        }
        seeds = functools.cache(lambda anchor: hashlib.sha256(anchor).digest())
        summary = [
            (name, *rest, [(seeds(position.anchor), position.offset) for position in positions])
            for name, (*rest, positions) in claims.items()
        ]
        ballot.number = short_hash((summary, list(map(place_of, stored.values()))))
        with self._peers.collectives(ballot):
            if ballot.is_unanimous:
                return claims.keys() - stored.keys()
            first = self._peers.broadcast_object(claims)
            is_alike = self.is_possible and _forms(claims) == _forms(first)
            unproved_here = [
                n for n in claims if is_alike and not self._can_follow(claims, first, n, fixed)
            ]
            answer = is_alike, self.has_lazy, self.is_mostly_lazy, unproved_here
            everyone = self._peers.gather(answer).values()
        alike, has_lazy, mostly_lazy, unproved_by_rank = zip(*everyone, strict=True)
        self.is_possible, self.has_lazy = all(alike), any(has_lazy)
        self.is_mostly_lazy = all(mostly_lazy)
        if not self.is_possible:
            return set(claims)
        unproved = {name for names in unproved_by_rank for name in names}
        readings = {name: sources for name, sources in stored.items() if name not in unproved}
        unproved.update(unequal_keys(readings, self._peers, ballot))
        for name, claim in claims.items():
            if name not in unproved and _has_other_draws(claim, first[name]):
                redraw(self._targets[name].tensor, first[name].positions)
        return unproved

    def _can_follow(
        self, claims: dict[str, _Claim], first: dict[str, _Claim], name: str, fixed: Collection[str]
    ) -> bool:
        """Return whether this rank can compute the first rank's values for `name` by itself."""
        if claims[name].steps is None or claims[name].steps != first[name].steps:
            return False
        if not _has_other_draws(claims[name], first[name]):
            return True
        return name not in fixed and can_redraw(self._targets[name].tensor)


def compare(
    tensors: Mapping[str, torch.Tensor], group: dist.ProcessGroup, fixed: Collection[str] = ()
) -> Broadcast:
    """Return a `Broadcast` of named tensors, from any modules. All ranks must call it."""
    return Broadcast(targets_of(tensors), [group], fixed)


def targets_of(tensors: Mapping[str, torch.Tensor]) -> list[Target]:
    """Wrap named tensors as targets, as if they were buffers of one empty module."""
    holder = nn.Module()
    return [
        Target([Holding(name, holder, name, TensorKind.BUFFER, t)]) for name, t in tensors.items()
    ]


def _claim(target: Target) -> _Claim:
    tensor = target.tensor
    has_no_values = nn.parameter.is_lazy(tensor) or tensor.is_meta
    if has_no_values or engines.owner_of(tensor) is not engines.NONE:
        return _Claim(None, target.is_pending, None, ())
    form = tuple(tensor.shape), tensor.dtype
    # An operator on whole tensors, such as a matrix product, may round differently on each rank.
    if not target.is_pending or (history := tape.History(tensor)).results():
        return _Claim(form, target.is_pending, None, ())
    kernels = torch.backends.cpu.get_cpu_capability()
    samplers = rng.kernel_status().fingerprint if history.positions else None
    sources = [(tuple(source.shape), source.dtype) for source in checkpoint_sources(target)]
    steps = history.digest(), tape.source_of(tensor).ref.view, sources, kernels, samplers
    return _Claim(form, True, steps, history.positions)


def _forms(claims: dict[str, _Claim]) -> list[tuple[str, object]]:
    return [(name, claim.form) for name, claim in claims.items()]


def _has_other_draws(claim: _Claim, first: _Claim) -> bool:
    pairs = zip(claim.positions, first.positions, strict=True)
    return any((here.anchor, here.offset) != (there.anchor, there.offset) for here, there in pairs)


def _is_on_gpu(tensor: torch.Tensor) -> bool:
    return tensor.device.type not in ("cpu", "meta")
