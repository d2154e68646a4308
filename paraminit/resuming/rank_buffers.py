"""Buffers in which the data-parallel ranks differ, such as running statistics.

At ZeRO stage 3, DeepSpeed saves each rank's and gives them back to it. So does a resume here, if
the engine has as many data-parallel ranks as the one that saved. Any other job gets the first
rank's, which are the ones in the weights, and a warning.
"""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

import torch

from paraminit import engines, tape
from paraminit._compat.torch_module import is_persistent
from paraminit.managed.laziness import some_of
from paraminit.modules.holdings import TensorKind, registered, walk
from paraminit.ranks.peers import Peers
from paraminit.resuming.slots import LiveOptimizer
from paraminit.weights import Checkpoint


class RankBuffers(NamedTuple):
    ranks: int
    of_rank: Callable[[int], Checkpoint]
    differing: Callable[[], list[str]]


def to_restore(
    saved: RankBuffers | None, live: LiveOptimizer
) -> tuple[list[Checkpoint], list[str]]:
    """What to load over the weights, and what to warn of."""
    if saved is None:
        return [], []
    if live.engine is not None and live.engine.seq_dp_world_size == saved.ranks:
        own = saved.of_rank(live.engine.seq_data_parallel_group.rank())
        # A buffer that the model lacks is reported with the weights, which have it too.
        places = _persistent_buffers(live)
        if tensors := {name: each for name, each in own.tensors.items() if name in places}:
            return [Checkpoint(own.label, tensors)], []
    if not (names := saved.differing()):
        return [], []
    return [], [
        f"{saved.ranks} ranks saved different values for {some_of(names)}, and every rank here "
        f"gets the first one's. To keep them, resume under DeepSpeed on {saved.ranks} "
        "data-parallel ranks."
    ]


class OwnBuffers:
    """Those that DeepSpeed would save for this rank. Making one communicates nothing."""

    def __init__(self, live: LiveOptimizer) -> None:
        self._engine, self._buffers = live.engine, dict[str, torch.Tensor]()
        self._is_kept = bool(live.engine and live.engine.zero_optimization_partition_weights())
        if self._is_kept:
            buffers = _persistent_buffers(live).items()
            self._buffers = {name: tape.settle(each, "save()") for name, each in buffers}
        self._hashes = {name: _hash(buffer) for name, buffer in self._buffers.items()}

    def differing(self, peers: Peers) -> list[dict[str, torch.Tensor]]:
        """A collective. For each data-parallel rank its buffers that differ, if any do."""
        if not (self._is_kept and peers):
            return []
        everyone = peers.gather(self._hashes).values()
        names = {name for each in everyone for name in each}
        if not (names := {n for n in names if len({each.get(n) for each in everyone}) > 1}):
            return []
        own = {n: each.to("cpu", copy=True) for n, each in self._buffers.items() if n in names}
        by_rank = peers.gather((self._engine.seq_data_parallel_group.rank(), own))
        # Of the tensor-parallel ranks of one replica, the first one's count.
        replicas = dict(by_rank[rank] for rank in sorted(by_rank, reverse=True))
        return [replicas[rank] for rank in sorted(replicas)]


def _persistent_buffers(live: LiveOptimizer) -> dict[str, torch.Tensor]:
    with live.unmodified.shown():
        modules = walk(live.model, every_name=True, unwrap=engines.without_wrappers)
        return {
            held.name: held.tensor
            for held in registered(modules)
            if held.kind is TensorKind.BUFFER and is_persistent(held.module, held.key)
        }


def _hash(tensor: torch.Tensor) -> bytes:
    values = tensor.detach().cpu().contiguous().flatten()
    return hashlib.sha256(values.view(torch.uint8).numpy().data).digest()
