"""The ways of getting from a constructor to filled parameters. See `harness.Method`."""

import warnings
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.models import Build
from paraminit import InitContext, materialize, shard
from paraminit.ranks.devices import job_device

Model = Callable[[], Build]


def _mesh() -> DeviceMesh:
    return init_device_mesh(job_device().type, (dist.get_world_size(),))


def _fully_shard(model: nn.Module, mesh: DeviceMesh) -> nn.Module:
    for layer in getattr(model, "model", model).layers.children():
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def _on_meta(build: Build) -> nn.Module:
    with torch.device("meta"):
        return build()


def build_then_shard(model: Model) -> Build:
    build, mesh = model(), _mesh()
    return lambda: _fully_shard(build(), mesh)


def broadcast_from_rank_0(model: Model) -> Build:
    build, mesh = model(), _mesh()

    def work() -> nn.Module:
        state = build().state_dict() if dist.get_rank() == 0 else {}
        sharded = _fully_shard(_on_meta(build), mesh).to_empty(device=job_device())
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(sharded, state, options=options)
        return sharded

    return work


def meta_recipe(model: Model) -> Build:
    """On a GPU this draws on the device."""
    build, mesh = model(), _mesh()
    warnings.filterwarnings("ignore", "DTensor random operators")

    def work() -> nn.Module:
        sharded = _fully_shard(_on_meta(build), mesh).to_empty(device=job_device())
        with torch.no_grad():
            sharded.init_weights()
        return sharded

    return work


def ours_sharded(model: Model) -> Build:
    build, mesh = InitContext(lazy=True)(model()), _mesh()

    def work() -> nn.Module:
        sharded = shard(build(), mesh=mesh)
        materialize(sharded, threads=1)
        return sharded

    return work


def plain(model: Model) -> Build:
    build = model()
    return lambda: build().to(job_device())


def ours_whole(model: Model) -> Build:
    return InitContext("auto")(model())


def recorded(model: Model, group: dist.ProcessGroup | None = None) -> Build:
    build = InitContext(lazy=True, group=group)(model())
    return lambda: _kept_unweighed(build())


def on_meta(model: Model) -> Build:
    build = model()
    return lambda: _kept_unweighed(_on_meta(build))


def _kept_unweighed(model: nn.Module) -> nn.Module:
    """The harness reads the parameters that it is given, and these have no values."""
    holder = nn.Module()
    holder.kept = [model]
    return holder
