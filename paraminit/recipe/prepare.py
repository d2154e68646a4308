"""`prepare`: every step of a recipe, in the one order in which they all work."""

from typing import TYPE_CHECKING, Any

from torch import nn

from paraminit.ranks.peers import failing_together
from paraminit.recipe import checks, distribution, steps
from paraminit.recipe.config import Config, ConfigLike

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def prepare(
    model: nn.Module,
    config: ConfigLike,
    *,
    example_inputs: Any = None,
    mesh: "DeviceMesh | None" = None,
) -> nn.Module:
    """Apply `config` to a lazy or a real model. Call it on every rank.

    The whole config is checked against the model first. If that fails on any rank, all raise and
    the model is as it was.

    Args:
        model: A model that is not sharded yet. Freeze it and add adapters before the call.
        config: A `Config`, a dict, or the path of a YAML, JSON or TOML file.
        example_inputs: One rank's largest batch, which `checkpointing.budget` needs.
        mesh: FSDP2's data-parallel mesh, if that is not all ranks, as over tensor parallelism.

    Returns:
        The model, ready for an optimizer or `deepspeed.initialize`. FSDP1 and DDP wrap it.
    """
    with failing_together(lambda: distribution.groups_that_wait(config, mesh)):
        config = Config.load(config)
        with distribution.join_job(model, config, mesh).together():
            config = checks.check(model, config, example_inputs=example_inputs, mesh=mesh)

    with failing_together(lambda: distribution.groups_that_wait(config, mesh)):
        steps.apply_norms(model, config)
        # It replaces parameters, so it comes before an engine takes stock of them.
        steps.apply_storage(model, config)
        steps.apply_checkpointing(model, config)
        # The compiler sees what to recompute, and collectives stay outside its graphs.
        steps.apply_compile(model, config)
        # Values come last, when each rank knows which of them are its own.
        return distribution.shard_and_materialize(model, config, mesh)
