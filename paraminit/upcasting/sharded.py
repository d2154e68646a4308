"""Helpers for stored weights whose codes and scales may be DTensors."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paraminit.ranks.dtensor import is_dtensor
from paraminit.ranks.peers import Peers, groups_of
from paraminit.upcasting import codec
from paraminit.upcasting.channels import Channels


def to_local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_dtensor(tensor) else tensor


def wrap(part: Tensor, like: Any, shape: Sequence[int]) -> Tensor:
    """Return `part` as this rank's shard of a DTensor of `shape`, placed as `like` is.

    If `like` is a plain tensor, `part` is returned unchanged.
    """
    if not is_dtensor(like):
        return part
    from torch.distributed.tensor import DTensor

    whole = torch.empty(tuple(shape), device="meta")
    return DTensor.from_local(
        part, like.device_mesh, like.placements, shape=whole.shape, stride=whole.stride()
    )


def replicate(whole: Tensor, like: Any) -> Tensor:
    """Return `whole` as a replicated DTensor on the mesh of `like`."""
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(whole, like.device_mesh)


def share(whole: Tensor, like: Any) -> Tensor:
    """Return this rank's shard of `whole`, which broadcasts against `like`. Nothing is sent."""
    if not is_dtensor(like):
        return whole
    from torch.distributed.tensor import Replicate, distribute_tensor

    def fits(placement: Any) -> bool:
        return placement.is_replicate() or whole.size(placement.dim) == like.size(placement.dim)

    placements = [placement if fits(placement) else Replicate() for placement in like.placements]
    return distribute_tensor(whole, like.device_mesh, placements, src_data_rank=None).to_local()


def on_all_ranks(condition: bool, like: Any) -> bool:
    """Return whether `condition` is true on every rank of `like`. All of them must call it."""
    peers = Peers(groups_of(like.device_mesh) if is_dtensor(like) else ())
    return bool(peers.reduce(torch.tensor([int(condition)], device="cpu"), dist.ReduceOp.MIN))


def holds_whole_channels(channels: Channels, codes: Any, scales: Any) -> bool:
    """Return whether each rank holds whole channels, and exactly their scales."""
    if channels.dim != 0 or not is_dtensor(scales):
        return False
    return codes.placements == scales.placements


def local_scales(channels: Channels, codes: Tensor, scales: Any) -> Tensor:
    """Return the scales of this rank's codes, shaped to broadcast against them.

    If ranks split a channel, this gathers the scales, so all ranks must call it.
    """
    if holds_whole_channels(channels, codes, scales):
        return scales.to_local().view(-1, *[1] * (len(channels.shape) - 1))
    if scales.is_meta:
        scales = torch.empty(scales.shape, dtype=scales.dtype, device="meta")
    elif is_dtensor(scales):
        # Shards that are offloaded to the CPU travel through the mesh's device.
        moved: Any = scales.to(scales.device_mesh.device_type)
        scales = moved.full_tensor()
    return share(channels.spread(scales), codes).to(codes.device)


def find_scales(channels: Channels, values: Any, storage: torch.dtype) -> Tensor:
    """Return the scales of all channels. All ranks that share `values` must call it."""
    numbers = share(channels.numbers(values.device), values)
    part = to_local(values)
    scales = channels.collect(
        codec.find_scales(part, numbers.shape, storage), numbers.to(part.device)
    )
    if is_dtensor(values):
        scales = scales.to(values.device_mesh.device_type)
        for axis, placement in enumerate(values.placements):
            if not placement.is_replicate():
                dist.all_reduce(scales, dist.ReduceOp.MAX, values.device_mesh.get_group(axis))
    return scales.to(part.device)
