"""The engine's part in `prepare`: join the ranks, make the meshes, and shard and fill the model."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import nn

from paraminit import engines
from paraminit.engines.fsdp2.meshes import ranks_of, splits_of
from paraminit.engines.interface import Filler, Groups, Setup
from paraminit.fill.report import Report
from paraminit.fill.transaction import Options, fill
from paraminit.ranks import peers
from paraminit.recipe.config import Config

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def join_job(model: nn.Module, config: Config, mesh: "DeviceMesh | None") -> peers.Peers:
    """Start the process group if the engine needs one, and return the ranks that share the model.

    All ranks must call it.
    """
    from torch.distributed.device_mesh import DeviceMesh

    if mesh is not None:
        if not isinstance(mesh, DeviceMesh):
            raise TypeError(f"mesh={mesh!r} is not a DeviceMesh. Make one with init_device_mesh().")
        return peers.Peers(_groups_with(mesh, model))
    return peers.Peers(engines.named(config.sharding.engine).join(setup_of(config, model=model)))


def groups_that_wait(model: object, config: object, mesh: object) -> Groups:
    """Return the process groups whose ranks must be told that `prepare` has failed here.

    The failure may have come before the arguments were checked, so they may be of any type.
    """
    from torch.distributed.device_mesh import DeviceMesh

    if isinstance(config, Config) and config.sharding.engine == engines.NONE.name:
        return []
    if mesh is not None:
        return _groups_with(mesh, model) if isinstance(mesh, DeviceMesh) else []
    return peers.launched_job(peers.join_on_any_device)


def _groups_with(mesh: "DeviceMesh", model: object) -> Groups:
    """Return the groups that the fill will use: those of `mesh` and of the model's DTensors.

    If `mesh` and a DTensor's mesh together cover all ranks, return just the world group.
    """
    splits = splits_of(model.named_parameters()) if isinstance(model, nn.Module) else {}
    groups = [group for any_mesh in (mesh, *splits) for group in peers.groups_of(any_mesh)]
    # The number of ranks that `mesh` and each split's mesh cover together.
    spans = (
        mesh.size() * split.size() // len(ranks_of(mesh) & ranks_of(split)) for split in splits
    )
    return [peers.world()] if dist.get_world_size() in spans else groups


def lay_out(model: nn.Module, config: Config, mesh: "DeviceMesh | None") -> Setup:
    """Return the engine's setup, with the meshes that it needs. All ranks must call it."""
    return engines.named(config.sharding.engine).lay_out(model, setup_of(config, mesh, model))


def shard_and_materialize(
    model: nn.Module, config: Config, setup: Setup, on_commit: Callable[[], object]
) -> nn.Module:
    """Shard and fill the model, and return it or its wrapper. All ranks must call it.

    `on_commit` is called when the new values go into the model, which cannot be rolled back.
    """

    def filling(stage: Callable[[Filler], None], groups: Groups, shared: Any = None) -> Report:
        def stage_and_note(filler: Filler) -> None:
            filler.on_commit.append(on_commit)
            stage(filler)

        return fill([model], Options(**loading_options(config)), stage_and_note, groups, shared)

    return engines.named(config.sharding.engine).distribute(model, setup, filling)


def setup_of(
    config: Config, mesh: "DeviceMesh | None" = None, model: nn.Module | None = None
) -> Setup:
    """Return the settings that an engine needs from `config`."""
    # Go by the fields and not by `vars`: an old pickled section lacks the newer keys.
    keys = dataclasses.fields(config.sharding)
    return Setup(
        **{key.name: getattr(config.sharding, key.name) for key in keys if key.name != "engine"},
        blocks=config.blocks,
        device=config.materialize.device,
        compiles=config.compile is not None,
        stores=config.storage is not None,
        mesh=mesh,
        blaming=config._blaming,
        model=model if isinstance(model, nn.Module) else None,  # `check` refuses other types.
    )


def loading_options(config: Config) -> dict[str, Any]:
    """Return the `materialize` section as keyword arguments for loading weights."""
    section = config.materialize
    return {
        "weights": list(section.weights) or None,
        "rename": section.rename,
        "on_mismatch": section.on_mismatch,
        "strict": section.strict,
    }
