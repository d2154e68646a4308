"""Find the ranks that share a tensor, which means that it is the same tensor on all of them."""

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
    """The ranks that share one tensor, as a mesh, DeepSpeed or `group=` declares."""

    groups: dict[Ranks, dist.ProcessGroup]
    """The tensor is shared within each of these groups."""
    sent: set[Ranks]
    """Within these, a plain `distribute_tensor` would have sent out the first rank's values."""
    is_part: bool
    """Whether the rank recorded only its own part, as for `DTensor.from_local`."""
    is_common: bool
    """Whether all peers share the tensor."""


class Declarations:
    """Works out the `Sharing` of each tensor.

    The ranks of `groups` share every tensor. The ranks of a mesh share the DTensors that were cut
    from a whole tensor on that mesh.
    """

    def __init__(self, peers: Peers, groups: Groups) -> None:
        self._peers, self._groups = peers, groups
        self._for_layout = functools.cache(self._sharing)  # most tensors have the same layout

    def of(self, target: Target) -> Sharing:
        """Return the ranks that share `target`."""
        tensor, replicas = target.tensor, replicated_over(target.tensor)
        meshes = () if replicas is None else (replicas,)
        if not is_dtensor(tensor) or tensor.device_mesh.get_coordinate() is None:
            return self._for_layout(meshes, (), ())
        split_over: Groups = ()
        sent: Groups = ()
        mesh = tensor.device_mesh
        if target.is_pending:
            history = tape.History(target.local)
            sent = history.sent_over
            if history.is_part or history.root.numel < tensor.numel():
                split = (n for n, p in enumerate(tensor.placements) if not p.is_replicate())
                split_over = tuple(map(mesh.get_group, split))
        return self._for_layout((*meshes, mesh), split_over, sent)

    def _sharing(
        self, meshes: tuple["DeviceMesh", ...], split_over: Groups, sent: Groups
    ) -> Sharing:
        """Return the `Sharing` of one layout.

        Along the groups in `split_over`, each rank recorded only its own shard.
        """
        receivers = set(map(_ranks_of, sent))
        parts = [ranks for ranks in map(_ranks_of, split_over) if len(ranks) > 1]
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
