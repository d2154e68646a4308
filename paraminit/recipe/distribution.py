"""The last step under each engine: spread the model over the ranks, and give it values."""

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn

from paraminit.engines import launcher, peers, zero
from paraminit.engines.fsdp2 import shard
from paraminit.init.fsdp1 import shard_fsdp1
from paraminit.init.materialize import materialize
from paraminit.recipe.config import Config

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def join_job(config: Config, mesh: "DeviceMesh | None") -> peers.Peers:
    """Start the process group if the engine needs one. Returns the ranks that share the model."""
    from torch.distributed.device_mesh import DeviceMesh

    if mesh is not None:
        if not isinstance(mesh, DeviceMesh):
            raise TypeError(f"mesh={mesh!r} is not a DeviceMesh. Make one with init_device_mesh().")
        return peers.Peers(peers.groups_of(mesh))
    if config.sharding.engine == "none":
        return peers.Peers()
    if config.sharding.engine == "deepspeed":
        zero.join_job()
    else:
        launcher.ensure_process_group(_device(config))
    return peers.Peers([peers.world()])


def shard_and_materialize(model: nn.Module, config: Config, mesh: "DeviceMesh | None") -> nn.Module:
    device, loading = config.materialize.device, loading_options(config)
    match config.sharding.engine:
        case "fsdp2":
            shard(model, blocks=config.blocks, mesh=mesh or _mesh(config), **fsdp2_options(config))
            materialize(model, **loading)
        case "fsdp1":
            return shard_fsdp1(model, blocks=config.blocks, **_fsdp1_options(config), **loading)
        case "ddp":
            materialize(model, device=_device(config), group=peers.world(), **loading)
            return nn.parallel.DistributedDataParallel(model, init_sync=False)
        case "deepspeed":
            materialize(model, deepspeed=config.sharding.deepspeed, **loading)
        case "none":
            materialize(model, device=device, **loading)
    return model


def loading_options(config: Config) -> dict[str, Any]:
    section = config.materialize
    return {
        "weights": list(section.weights) or None,
        "rename": section.rename,
        "on_mismatch": section.on_mismatch,
        "strict": section.strict,
    }


def fsdp2_options(config: Config) -> dict[str, Any]:
    from torch.distributed.fsdp import MixedPrecisionPolicy

    sharding = config.sharding
    policy = MixedPrecisionPolicy(sharding.param_dtype, sharding.reduce_dtype)
    # Left out, the option keeps the root gathered, which backward needs first.
    keeps = {} if sharding.reshard_after_forward else {"reshard_after_forward": False}
    return {"mp_policy": policy, **keeps}


def _fsdp1_options(config: Config) -> dict[str, Any]:
    from torch.distributed.fsdp import MixedPrecision, ShardingStrategy

    sharding = config.sharding
    options = {
        "device_id": _device(config),
        "mixed_precision": MixedPrecision(sharding.param_dtype, sharding.reduce_dtype),
        "use_orig_params": True,  # which frozen weights and the compiler need
    }
    if sharding.replicas > 1:
        strategy = ShardingStrategy.HYBRID_SHARD
        return options | {"sharding_strategy": strategy, "device_mesh": _mesh(config)}
    if not sharding.reshard_after_forward:
        return options | {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP}
    return options


def _mesh(config: Config) -> "DeviceMesh":
    from torch.distributed.device_mesh import init_device_mesh

    kind, replicas, ranks = _device(config).type, config.sharding.replicas, dist.get_world_size()
    if replicas == 1:
        return init_device_mesh(kind, (ranks,))
    shape = (replicas, ranks // replicas)
    return init_device_mesh(kind, shape, mesh_dim_names=("replicate", "shard"))


def _device(config: Config) -> torch.device:
    if config.materialize.device in (None, "auto"):
        return launcher.job_device()
    with config._blaming("materialize.device"):
        return launcher.resolve_device(config.materialize.device)
