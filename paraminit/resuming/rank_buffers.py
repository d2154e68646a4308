"""Save and restore buffers that differ between data-parallel ranks, such as running statistics.

At ZeRO stage 3, DeepSpeed saves each rank's buffers and restores them to that rank. paraminit does
the same if the engine has as many data-parallel ranks as the engine that saved. Any other job gets
a warning and the first rank's buffers, which are saved with the weights.
"""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

import torch

from paraminit import engines, tape
from paraminit._compat.torch_module import is_persistent
from paraminit.base.raw import as_bytes
from paraminit.managed.laziness import some_of
from paraminit.modules.holdings import TensorKind, registered, walk
from paraminit.ranks.peers import Peers
from paraminit.resuming.slots import LiveOptimizer
from paraminit.weights import Checkpoint


class RankBuffers(NamedTuple):
    """The saved buffers of all data-parallel ranks. `differing()` names those that differ."""

    ranks: int
    of_rank: Callable[[int], Checkpoint]
    differing: Callable[[], list[str]]


def to_restore(
    saved: RankBuffers | None, live: LiveOptimizer
) -> tuple[list[Checkpoint], list[str]]:
    """Return the checkpoints to load over the weights, and the warnings to give."""
    if saved is None:
        return [], []
    if live.engine is not None and live.engine.seq_dp_world_size == saved.ranks:
        of_rank = saved.of_rank(live.engine.seq_data_parallel_group.rank())
        # A buffer that the model lacks is reported with the weights, which have it too.
        places = persistent_buffers(live)
        if tensors := {name: source for name, source in of_rank.tensors.items() if name in places}:
            return [Checkpoint(of_rank.label, tensors)], []
    if not (names := saved.differing()):
        return [], []
    return [], [
        f"{saved.ranks} ranks saved different values for {some_of(names)}, and every rank here "
        f"gets the first one's. To keep them, resume under DeepSpeed on {saved.ranks} "
        "data-parallel ranks."
    ]


class OwnBuffers:
    """The buffers that DeepSpeed would save for this rank. The constructor does not communicate."""

    def __init__(self, live: LiveOptimizer) -> None:
        self._engine, self._buffers = live.engine, dict[str, torch.Tensor]()
        self._is_stage_3 = bool(live.engine and live.engine.zero_optimization_partition_weights())
        if self._is_stage_3:
            buffers = persistent_buffers(live).items()
            self._buffers = {name: tape.settle(tensor, "save()") for name, tensor in buffers}
        self._hashes = {name: _hash(buffer) for name, buffer in self._buffers.items()}

    def differing(self, peers: Peers) -> list[dict[str, torch.Tensor]]:
        """Return each data-parallel rank's values of the buffers that differ, or [] if none does.

        All ranks must call it.
        """
        if not (self._is_stage_3 and peers):
            return []
        everyone = peers.gather(self._hashes).values()
        names = {name for hashes in everyone for name in hashes}
        names = {name for name in names if len({hashes.get(name) for hashes in everyone}) > 1}
        if not names:
            return []
        local = {
            n: buffer.to("cpu", copy=True) for n, buffer in self._buffers.items() if n in names
        }
        by_rank = peers.gather((self._engine.seq_data_parallel_group.rank(), local))
        # Of the tensor-parallel ranks of one replica, the first rank's buffers are saved.
        replicas = dict(by_rank[rank] for rank in sorted(by_rank, reverse=True))
        return [replicas[rank] for rank in sorted(replicas)]


def persistent_buffers(live: LiveOptimizer) -> dict[str, torch.Tensor]:
    """Return the buffers of the unmodified model's state dict, under each of their names."""
    with live.unmodified.shown():
        modules = walk(live.model, every_name=True, unwrap=engines.without_wrappers)
        return {
            holding.name: holding.tensor
            for holding in registered(modules)
            if holding.kind is TensorKind.BUFFER and is_persistent(holding.module, holding.key)
        }


def _hash(tensor: torch.Tensor) -> bytes:
    return hashlib.sha256(as_bytes(tensor.detach().cpu().contiguous()).numpy().data).digest()
