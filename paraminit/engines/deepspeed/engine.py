"""DeepSpeed as an engine."""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from paraminit._compat import zero, zero_copies, zero_layouts
from paraminit.base.boxes import Region, whole
from paraminit.engines.deepspeed import filling, gathering, unmodified, zero_init
from paraminit.engines.deepspeed.builder import ZeroBuilder
from paraminit.engines.deepspeed.config import read_config
from paraminit.engines.deepspeed.split import split_behind
from paraminit.engines.interface import Cut, Engine, Fill, Groups, LocalShard, Refusal, Setup, Table
from paraminit.errors import WeightsError
from paraminit.introspection import is_instance
from paraminit.ranks import devices, peers


def _is_stage_3(setup: Setup) -> bool:
    with setup.blaming("sharding.deepspeed"):
        return read_config(setup.deepspeed).stage == 3


def _live(tensor: Tensor) -> list[Tensor]:
    """Return the live tensors behind a handle, or else `tensor` itself."""
    split = split_behind(tensor)
    return [tensor] if split is None else [cut.tensor for cut in split.cuts]


@contextlib.contextmanager
def _own_partition(tensor: Tensor, name: str) -> Iterator[LocalShard]:
    """Lend this rank's ZeRO-3 partition of `tensor` as a shard."""
    with zero.local_partition(name, tensor) as (values, start, group):
        yield LocalShard.of_range(zero.whole_shape(tensor), start, values, [group])


class DeepSpeed(Engine):
    """DeepSpeed at any stage. It owns ZeRO-3's parameters, and the handles of split.py."""

    name = "deepspeed"
    keys = packages = ("deepspeed",)
    added_attributes = zero.MODULE_ATTRIBUTES
    refusals = (
        Refusal(
            "compile",
            lambda setup: setup.compiles and _is_stage_3(setup),
            "ZeRO-3 gathers parameters from hooks on every layer, which leave no graph to compile "
            "in a block. Use a lower stage or the engine fsdp2, or leave this section out.",
        ),
        Refusal(
            "materialize.device",
            lambda setup: setup.device not in (None, "auto"),
            "DeepSpeed chooses the device itself. Leave this key out.",
        ),
    )

    def owns(self, tensor: Tensor) -> bool:
        return zero.has_partition(tensor) or split_behind(tensor) is not None

    def whole_shape(self, tensor: Tensor) -> torch.Size:
        split = split_behind(tensor)
        return split.shape if split else zero.whole_shape(tensor)

    def local_shard(
        self, tensor: Tensor, name: str
    ) -> contextlib.AbstractContextManager[LocalShard]:
        split = split_behind(tensor)
        return split.local_shard(name) if split else _own_partition(tensor, name)

    def destinations(self, tensor: Tensor) -> list[tuple[Region, Tensor]]:
        if any(map(zero.is_on_disk, filter(zero.has_partition, _live(tensor)))):
            raise WeightsError(
                "Cannot load into ZeRO-3 partitions that are already on NVMe. Pass weights= to the "
                "materialize call that makes them."
            )
        if split := split_behind(tensor):
            return split.destinations()
        gathered = [(whole(tensor.shape), tensor)] if tensor.numel() else []
        return super().destinations(tensor) + gathered

    def partition_groups(self, tensor: Tensor) -> Groups:
        split = split_behind(tensor)
        return split.groups if split else [zero.group_of(tensor)]

    def is_released(self, tensor: Tensor) -> bool:
        return any(map(zero.is_released, filter(zero.has_partition, _live(tensor))))

    def gathered(self, parameters: Sequence[Tensor]) -> contextlib.AbstractContextManager[Any]:
        import deepspeed

        return deepspeed.zero.GatheredParameters(parameters)

    def adopt(self, parameters: list[nn.Parameter], like: Tensor) -> bool:
        zero.partition_like(like, parameters)
        return True

    def cuts(self, tensor: Tensor) -> list[Cut] | None:
        split = split_behind(tensor)
        return split.cuts if split else None

    def is_per_rank(self, tensor: Tensor) -> bool:
        return zero.is_local_expert(tensor)

    def after_load(self, tensors: Sequence[Tensor]) -> None:
        live = {id(t): t for tensor in tensors for t in _live(tensor)}
        zero_copies.refresh([t for t in live.values() if isinstance(t, nn.Parameter)])

    def is_wrapper(self, module: nn.Module) -> bool:
        return is_instance(module, "deepspeed", "DeepSpeedEngine")

    def unwrap(self, module: Any) -> nn.Module | None:
        return module.module if self.is_wrapper(module) else None

    def managing_call(self, module: nn.Module) -> str | None:
        return "deepspeed.initialize" if zero.is_in_engine(module) else None

    def unmodified(self, model: nn.Module) -> Iterator[Table]:
        return unmodified.tables_for(model)

    def held_by_other_ranks(self, module: nn.Module) -> Iterator[str]:
        if zero_layouts.is_pipeline(module):
            yield from zero_layouts.layers_of_other_stages(module)

    def replicas_in(self, model: nn.Module) -> Iterator[tuple[Hashable, Sequence[int]]]:
        ranks_of = functools.cache(lambda group: tuple(dist.get_process_group_ranks(group)))
        for module in model.modules():
            if self.is_wrapper(module):
                for parameter in module.parameters():
                    split = split_behind(parameter)
                    group = zero.replica_group(module, split.like if split else parameter)
                    if group is not None:
                        yield id(parameter), ranks_of(group)
            if (group := zero_layouts.autotp_group(module)) is not None:
                # Parameters that AutoTP has not cut are replicas, and DeepSpeed saves the first
                # rank's copy.
                dense = (p for p in module.parameters() if not zero.is_local_expert(p))
                yield from ((id(p), ranks_of(group)) for p in dense)
            if zero_layouts.is_pipeline(module):
                for tied, group in zero_layouts.tied_across_stages(module):
                    yield id(tied), ranks_of(group)

    def builder(self, config: Any) -> ZeroBuilder:
        return ZeroBuilder(read_config(config))

    def builder_of(self, roots: list[nn.Module]) -> ZeroBuilder | None:
        config = filling.config_of(roots)
        return None if config is None else ZeroBuilder(config)

    def start_process_group(self) -> None:
        filling.join_job()

    def kept_out_of_block(self) -> contextlib.AbstractContextManager[None]:
        return zero_init.kept_out()

    def after_constructor(self, module: nn.Module) -> None:
        zero_init.check()
        gathering.note_built(module)

    def buffer_replicas(self, model: nn.Module) -> Sequence[int] | None:
        if (engine := unmodified.engine_with_mpu(model)) is None:
            return None
        return dist.get_process_group_ranks(engine.seq_data_parallel_group)

    def check_rival(self, model: nn.Module, engine: str) -> None:
        if filling.config_of([model]) or any(map(self.owns, model.parameters())):
            raise ValueError(
                f"The model was built for DeepSpeed, and the engine is {engine}. "
                "Set sharding.deepspeed."
            )

    def param_dtype(self, model: nn.Module, setup: Setup) -> torch.dtype:
        with setup.blaming("sharding.deepspeed"):
            return filling.dtype_for_deepspeed(model, self.builder(setup.deepspeed).config)

    def device(self, model: nn.Module, setup: Setup) -> torch.device:
        return devices.resolve_device(zero.internals().get_accelerator().device_name())

    def join(self, setup: Setup) -> Groups:
        filling.join_job()
        return [peers.world()]

    def distribute(self, model: nn.Module, setup: Setup, fill: Fill) -> nn.Module:
        self.builder(setup.deepspeed).fill([model], fill, None, self.device(model, setup))
        return model
