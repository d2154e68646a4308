"""FSDP1 as an engine."""

import contextlib
import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from paraminit._compat import torch_dist
from paraminit.engines.fsdp1 import wrapping
from paraminit.engines.fsdp1.unflattened import part_behind
from paraminit.engines.interface import Engine, Fill, LocalShard, Refusal, Setup, WholeTensor
from paraminit.errors import WeightsError

CANNOT_STORE = (
    "FSDP1 cannot hold weights in low-precision storage, because it flattens parameters into one "
    "floating dtype. Shard with paraminit.shard or fully_shard (FSDP2), or use ZeRO-3."
)


class Fsdp1(Engine):
    """`FullyShardedDataParallel`. It owns only the handles that `unflattened` makes."""

    name = "fsdp1"
    keys = ("replicas", "param_dtype", "reduce_dtype", "reshard_after_forward")
    packages = ("torch.distributed",)
    added_parameters = (torch_dist.FLAT_PARAMETER,)
    refusals = (
        Refusal(
            "storage",
            lambda setup: setup.stores,
            "FSDP1 flattens parameters into one floating dtype, so it cannot hold stored weights. "
            "Use the engine fsdp2.",
        ),
        Refusal(
            "sharding.reshard_after_forward",
            lambda setup: setup.replicas > 1 and not setup.reshard_after_forward,
            "FSDP1 has no public strategy that keeps replicas gathered. Use the engine fsdp2.",
        ),
    )

    def owns(self, tensor: torch.Tensor) -> bool:
        return part_behind(tensor) is not None

    def whole_shape(self, tensor: torch.Tensor) -> torch.Size:
        return _part_of(tensor).shape

    def local_shard(self, tensor: torch.Tensor, name: str) -> AbstractContextManager[LocalShard]:
        return _local_shard(_part_of(tensor), name)

    def is_wrapper(self, module: nn.Module) -> bool:
        return wrapping.is_wrapper(module)

    def taken_by(self, wrapper: nn.Module) -> Iterator[tuple[nn.Module, str, WholeTensor]]:
        for part in torch_dist.flat_parameter_parts(wrapper):
            shard = functools.partial(_local_shard, part)
            whole = WholeTensor(part.places[0], part.shape, part.like, shard)
            yield from ((module, key, whole) for module, key in part.places)

    def replicas_in(self, model: nn.Module) -> Iterator[tuple[Hashable, Sequence[int]]]:
        for wrapper in filter(self.is_wrapper, model.modules()):
            identities = {whole.identity for _, _, whole in self.taken_by(wrapper)}
            for group in torch_dist.fsdp1_groups(wrapper):
                ranks = tuple(dist.get_process_group_ranks(group))
                yield from ((identity, ranks) for identity in identities)

    def compute_dtype(self, wrapper: Any, outer: torch.dtype | None) -> torch.dtype | None:
        return wrapper.mixed_precision.param_dtype

    def reshard(self, wrapper: nn.Module) -> None:
        torch_dist.free_gathered_flat_parameter(wrapper)

    def check_loadable(self, wrapper: nn.Module, name: str) -> None:
        raise WeightsError(
            f"Cannot load into {name or 'the model'}, whose parameters FSDP1 has flattened. "
            "Pass weights= to shard_fsdp1 instead."
        )

    def check_storable(self, wrapper: nn.Module) -> None:
        raise ValueError(CANNOT_STORE)

    def check(self, model: nn.Module, setup: Setup) -> None:
        wrapping.check_model(model)

    def lay_out(self, model: nn.Module, setup: Setup) -> Setup:
        return dataclasses.replace(setup, mesh=setup.new_mesh()) if setup.replicas > 1 else setup

    def distribute(self, model: nn.Module, setup: Setup, fill: Fill) -> nn.Module:
        from torch.distributed.fsdp import MixedPrecision, ShardingStrategy

        options: dict[str, Any] = {
            "device_id": setup.job_device(),
            "mixed_precision": MixedPrecision(setup.param_dtype, setup.reduce_dtype),
            "use_orig_params": True,  # frozen weights and torch.compile need this
        }
        if setup.replicas > 1:
            options["sharding_strategy"] = ShardingStrategy.HYBRID_SHARD
            options["device_mesh"] = setup.mesh
        elif not setup.reshard_after_forward:
            options["sharding_strategy"] = ShardingStrategy.SHARD_GRAD_OP
        return wrapping.wrap(model, setup.blocks, options, fill)


def _part_of(tensor: torch.Tensor) -> torch_dist.FlatPart:
    part = part_behind(tensor)
    assert part is not None
    return part


@contextlib.contextmanager
def _local_shard(part: torch_dist.FlatPart, name: str) -> Iterator[LocalShard]:
    yield LocalShard.of_range(part.shape, part.start, part.values(), part.groups)
