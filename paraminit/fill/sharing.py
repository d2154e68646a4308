"""The ranks across which a tensor is declared to be one and the same."""

import functools
from typing import TYPE_CHECKING, NamedTuple

import torch.distributed as dist

from paraminit import tape
from paraminit.managed.targets import Target
from paraminit.ranks.dtensor import is_dtensor, replicated_over
from paraminit.ranks.peers import Peers

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Groups = tuple[dist.ProcessGroup, ...]
Ranks = frozenset[int]


class Sharing(NamedTuple):
    """What a mesh, DeepSpeed or `group=` says of one tensor."""

    groups: dict[Ranks, dist.ProcessGroup]
    """The tensor is one within each of these."""
    sent: set[Ranks]
    """Within these, a plain `distribute_tensor` would have sent out the first rank's values."""
    is_part: bool
    """Whether the rank recorded only its own part, as for `DTensor.from_local`."""
    is_common: bool
    """Whether it is one across all peers."""


class Declarations:
    """`groups` share every tensor. A mesh shares those that were cut from a whole tensor on it."""

    def __init__(self, peers: Peers, groups: Groups) -> None:
        self._peers, self._groups = peers, groups
        self._for_layout = functools.cache(self._sharing)  # most tensors have the same one

    def of(self, target: Target) -> Sharing:
        tensor, replicas = target.tensor, replicated_over(target.tensor)
        meshes = () if replicas is None else (replicas,)
        if not is_dtensor(tensor) or tensor.device_mesh.get_coordinate() is None:
            return self._for_layout(meshes, (), ())
        own: Groups = ()
        sent: Groups = ()
        mesh = tensor.device_mesh
        if target.is_pending:
            history = tape.History(target.local)
            sent = history.sent_over
            if history.is_part or history.root.numel < tensor.numel():
                split = (n for n, each in enumerate(tensor.placements) if not each.is_replicate())
                own = tuple(map(mesh.get_group, split))
        return self._for_layout((*meshes, mesh), own, sent)

    def _sharing(self, meshes: tuple["DeviceMesh", ...], own: Groups, sent: Groups) -> Sharing:
        receivers = set(map(_ranks_of, sent))
        parts = [ranks for ranks in map(_ranks_of, own) if len(ranks) > 1]
        axes = (group for mesh in meshes for group in mesh.get_all_groups())
        groups = {
            ranks: group
            for group in (*self._groups, *axes)
            if len(ranks := _ranks_of(group)) > 1
            and (ranks in receivers or all(len(ranks & other) == 1 for other in parts))
        }
        reached = set[int]().union(*groups, *(mesh.mesh.flatten().tolist() for mesh in meshes))
        return Sharing(groups, receivers, bool(parts), not parts and self._peers.all_in(reached))


def _ranks_of(group: dist.ProcessGroup) -> Ranks:
    return frozenset(dist.get_process_group_ranks(group))
