"""`prepare`: run every step of a recipe, in the one order in which they all work."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from torch import nn

from paraminit.parallel.plans import Patterns
from paraminit.ranks.peers import failing_together
from paraminit.recipe import checks, distribution, layout, steps
from paraminit.recipe.config import Config, ConfigLike
from paraminit.recipe.rollback import all_or_nothing

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def prepare(
    model: nn.Module,
    config: ConfigLike,
    *,
    example_inputs: Any = None,
    mesh: "DeviceMesh | None" = None,
    tp_plan: Patterns | None = None,
    ep_plan: Patterns | None = None,
) -> nn.Module:
    """Apply `config` to a lazy or a real model. Call it on every rank.

    The whole config is checked against the model first. If that fails on any rank, all raise and
    the model is unchanged. A lazy model is also rolled back if a later step fails.

    Args:
        model: A model that no engine has sharded or wrapped yet. Freeze it and add adapters before
            the call. Tensor or expert parallelism may have split it.
        config: A `Config`, a dict, or the path of a YAML, JSON or TOML file.
        example_inputs: One rank's largest batch, which `checkpointing.budget` needs.
        mesh: FSDP2's data-parallel mesh: the ranks that take different batches. By default, all
            but those that split the model's layers between them.
        tp_plan: For `sharding.tensor_parallel`, in place of the model's own: a `ParallelStyle`,
            or the name of one of transformers' styles, for each pattern of module names.
        ep_plan: The same for `sharding.expert_parallel`.

    Returns:
        The model, ready for an optimizer or `deepspeed.initialize`. FSDP1 and DDP wrap it.
    """
    plans = layout.Plans(tp_plan, ep_plan)

    def on_all_ranks() -> AbstractContextManager[None]:
        return failing_together(lambda: distribution.groups_that_wait(model, config, mesh))

    with on_all_ranks():
        config = Config.load(config)
        with distribution.join_job(model, config, mesh).together():
            config = checks.check(
                model, config, example_inputs=example_inputs, mesh=mesh, plans=plans
            )

    with all_or_nothing(model) as commit, on_all_ranks():
        split_before = layout.meshes_of(model)
        setup = distribution.lay_out(model, config, mesh)
        steps.apply_norms(model, config)
        # Storage and splitting replace parameters, so they run before an engine records them.
        steps.apply_storage(model, config)
        layout.apply(model, config, plans, setup)
        # Checkpointing comes after splitting: a recomputed layer repeats its collectives.
        steps.apply_checkpointing(model, config)
        # Compiling here lets the compiler see what to recompute, and keeps FSDP's collectives
        # outside its graphs.
        steps.apply_compile(model, config)
        # Values come last, when each rank knows its shards.
        ready = distribution.shard_and_materialize(model, config, setup, on_commit=commit)
    layout.watch(model, setup, split_before)
    return ready
