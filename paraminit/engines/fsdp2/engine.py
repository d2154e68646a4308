"""The engine for DTensors.

The tape records sharding like any other operation, so filling a DTensor needs no code here.
"""

import functools
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import nn

from paraminit._compat import torch_dist
from paraminit.base.boxes import Region
from paraminit.engines.fsdp2 import meshes, sharding, ties
from paraminit.engines.interface import Engine, Fill, LocalShard, Refusal, Setup
from paraminit.introspection import is_instance
from paraminit.modules.holdings import registered, walk
from paraminit.modules.repeats import Named
from paraminit.ranks import peers
from paraminit.ranks.dtensor import (
    is_dtensor,
    local,
    owned_boxes,
    ranks_along_axes,
    reduced,
    replicated_over,
)


class Fsdp2(Engine):
    """FSDP2, with or without tensor and expert parallelism. It owns every DTensor."""

    name = "fsdp2"
    keys = (
        *("replicas", "tensor_parallel", "expert_parallel"),
        *("param_dtype", "reduce_dtype", "reshard_after_forward"),
    )
    packages = ("torch.distributed",)
    refusals = (
        Refusal(
            "storage",
            lambda setup: setup.stores and setup.tensor_parallel > 1,
            "Tensor parallelism splits a layer's weight, and a stored one has become codes and "
            "scales. Leave out this section, or sharding.tensor_parallel.",
        ),
    )

    def owns(self, tensor: torch.Tensor) -> bool:
        return is_dtensor(tensor)

    def local_shard(self, tensor: Any, name: str) -> AbstractContextManager[LocalShard]:
        tensor = reduced(tensor)
        mesh = tensor.device_mesh
        placements = () if mesh.get_coordinate() is None else enumerate(tensor.placements)
        groups = [mesh.get_group(axis) for axis, p in placements if not p.is_replicate()]
        return nullcontext(LocalShard(tensor.dtype, self.destinations(tensor), groups))

    def destinations(self, tensor: torch.Tensor) -> list[tuple[Region, torch.Tensor]]:
        return [(box, local(tensor)[place]) for box, place in owned_boxes(tensor)]

    def is_wrapper(self, module: nn.Module) -> bool:
        return is_instance(module, "torch.distributed.fsdp", "FSDPModule")

    def managing_call(self, module: nn.Module) -> str | None:
        return "fully_shard" if torch_dist.is_sharded_by_fsdp2(module) else None

    def replicas_in(self, model: nn.Module) -> Iterator[tuple[Hashable, Sequence[int]]]:
        along = functools.cache(ranks_along_axes)
        for tensor in {holding.tensor: None for holding in registered(walk(model))}:
            own_mesh = tensor.device_mesh if is_dtensor(tensor) else None
            for mesh in (own_mesh, replicated_over(tensor)):
                if mesh is not None:
                    yield from ((id(tensor), ranks) for ranks in along(mesh))

    def compute_dtype(self, wrapper: nn.Module, outer: torch.dtype | None) -> torch.dtype | None:
        return torch_dist.fsdp2_param_dtype(wrapper)

    def reshard(self, wrapper: Any) -> None:
        wrapper.reshard()

    def forget(self, module: nn.Module) -> None:
        torch_dist.forget_fsdp2_state(module)

    def retie(self, modules: list[Named], undo: ExitStack) -> list[str]:
        return ties.retie(modules, undo)

    def check(self, model: nn.Module, setup: Setup) -> None:
        sharding.check(model, setup.blocks, setup.mesh)

    def lay_out(self, model: nn.Module, setup: Setup) -> Setup:
        return meshes.lay_out(model, setup)

    def distribute(self, model: nn.Module, setup: Setup, fill: Fill) -> nn.Module:
        from torch.distributed.fsdp import MixedPrecisionPolicy

        sharding.shard(
            model,
            blocks=setup.blocks,
            mesh=setup.mesh,
            mp_policy=MixedPrecisionPolicy(setup.param_dtype, setup.reduce_dtype),
            # Leave the option out instead of passing True. FSDP2's default reshards the blocks but
            # keeps the root gathered, which backward needs first.
            **({} if setup.reshard_after_forward else {"reshard_after_forward": False}),
        )
        # Tensors that a tensor-parallel plan does not split must be equal on all ranks too. Their
        # meshes do not say so, so pass the world as the group that shares them.
        is_split = setup.tensor_mesh is not None
        fill(lambda filler: filler.fill_the_rest(None), [peers.world()] if is_split else [])
        return model
