"""The last step under each engine: spread the model over the ranks, and give it values."""

import functools
from typing import TYPE_CHECKING, Any

from torch import nn

from paraminit import engines
from paraminit.engines.interface import Groups, Setup
from paraminit.fill.transaction import Options, fill
from paraminit.ranks import peers
from paraminit.recipe.config import Config

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def join_job(model: nn.Module, config: Config, mesh: "DeviceMesh | None") -> peers.Peers:
    """Start the process group if the engine needs one. Returns the ranks that share the model."""
    from torch.distributed.device_mesh import DeviceMesh

    if mesh is not None:
        if not isinstance(mesh, DeviceMesh):
            raise TypeError(f"mesh={mesh!r} is not a DeviceMesh. Make one with init_device_mesh().")
        return peers.Peers(peers.groups_of(mesh))
    return peers.Peers(engines.named(config.sharding.engine).join(setup_of(config, model=model)))


def groups_that_wait(config: object, mesh: object) -> Groups:
    """The groups of a call that has failed, perhaps before `config` could be read."""
    from torch.distributed.device_mesh import DeviceMesh

    if isinstance(config, Config) and config.sharding.engine == engines.NONE.name:
        return []
    if mesh is not None:
        return peers.groups_of(mesh) if isinstance(mesh, DeviceMesh) else []
    return peers.launched_job(peers.join_on_any_device)


def shard_and_materialize(model: nn.Module, config: Config, mesh: "DeviceMesh | None") -> nn.Module:
    filling = functools.partial(fill, [model], Options(**loading_options(config)))
    return engines.named(config.sharding.engine).distribute(
        model, setup_of(config, mesh, model), filling
    )


def setup_of(
    config: Config, mesh: "DeviceMesh | None" = None, model: nn.Module | None = None
) -> Setup:
    return Setup(
        **{key: value for key, value in vars(config.sharding).items() if key != "engine"},
        blocks=config.blocks,
        device=config.materialize.device,
        compiles=config.compile is not None,
        stores=config.storage is not None,
        mesh=mesh,
        blaming=config._blaming,
        model=model if isinstance(model, nn.Module) else None,  # `check` refuses the rest
    )


def loading_options(config: Config) -> dict[str, Any]:
    section = config.materialize
    return {
        "weights": list(section.weights) or None,
        "rename": section.rename,
        "on_mismatch": section.on_mismatch,
        "strict": section.strict,
    }
