"""Apply a config's degrees of tensor and expert parallelism to a model, by the model's plans."""

from typing import TYPE_CHECKING, NamedTuple

from torch import nn

from paraminit.engines.fsdp2.meshes import ranks_of, splits_of
from paraminit.engines.interface import Setup
from paraminit.parallel import degrees, plans
from paraminit.parallel.degrees import Count
from paraminit.parallel.drift import Copies
from paraminit.parallel.plans import Patterns, PlanEntry
from paraminit.parallel.split import split
from paraminit.parallel.summed import sum_each_gradient_once
from paraminit.ranks.dtensor import is_dtensor
from paraminit.recipe.config import Config
from paraminit.simulate import one_rank
from paraminit.simulate.one_rank import WholeShapes

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class Plans(NamedTuple):
    """The parallel plans that the caller gives in place of the model's own."""

    tp_plan: Patterns | None = None
    ep_plan: Patterns | None = None


class Rules(NamedTuple):
    """The resolved entries of the tensor-parallel plan (`layers`) and of the experts' plan."""

    layers: list[PlanEntry]
    experts: list[PlanEntry]


def is_split(model: nn.Module) -> bool:
    return any(map(is_dtensor, model.parameters()))


def rules_for(model: nn.Module, config: Config, user_plans: Plans) -> Rules:
    """Resolve the plans. A plan is empty if its degree is 1 or the model is already split."""
    entries = []
    for key, (attribute, plan) in zip(
        ("tensor_parallel", "expert_parallel"), user_plans._asdict().items(), strict=True
    ):
        with config._blaming(f"sharding.{key}"):
            if plan is not None and is_split(model):
                raise ValueError(f"The model is already split. Leave out {attribute}=.")
            is_wanted = getattr(config.sharding, key) > 1 and not is_split(model)
            entries.append(plans.resolve(model, attribute, plan) if is_wanted else [])
    layers, experts = entries
    in_experts = {inner for rule in experts for inner in rule.module.modules()}
    return Rules([rule for rule in layers if rule.module not in in_experts], experts)


def check(model: nn.Module, config: Config, user_plans: Plans, ranks: int) -> None:
    """Raise unless the replicas and the degrees divide the ranks, the heads and the experts."""
    sharding, rules = config.sharding, rules_for(model, config, user_plans)
    with config._blaming("sharding.replicas"):
        degrees.check(sharding.replicas, Count(ranks, "rank(s)"), [])
    where = " of each replica" if sharding.replicas > 1 else ""
    shared = Count(ranks // sharding.replicas, f"rank(s){where}")
    with config._blaming("sharding.tensor_parallel"):
        degrees.check(sharding.tensor_parallel, shared, degrees.heads(model, rules.layers))
    with config._blaming("sharding.expert_parallel"):
        counts = degrees.experts(rules.experts)
        degrees.check(sharding.expert_parallel, shared, counts, sharding.tensor_parallel)


def apply(model: nn.Module, config: Config, user_plans: Plans, setup: Setup) -> None:
    """Split the layers and the experts over the meshes of `setup`. All ranks must call it."""
    if setup.tensor_mesh is not None:
        rules = rules_for(model, config, user_plans)
        split(model, rules.layers, setup.tensor_mesh, setup.tensor_mesh)
        if setup.expert_mesh is not None:
            split(model, rules.experts, setup.expert_mesh, setup.tensor_mesh)


def watch(model: nn.Module, setup: Setup, split_before: "list[DeviceMesh]") -> None:
    """After sharding, guard the parameters that tensor parallelism has left replicated.

    This replaces transformers' hooks that all-reduce their gradients, so that no gradient is summed
    twice, and adds hooks that compare the replicas for drift. `split_before` has the meshes that
    the user had split the model over before `prepare`.
    """
    if setup.mesh is None or (setup.tensor_mesh is None and not split_before):
        return
    sum_each_gradient_once(model)
    if setup.tensor_mesh is not None and setup.tensor_parallel > 1:
        Copies(model, setup.tensor_mesh, setup.mesh, compare_inputs=True)
    for mesh in split_before:
        if mesh.size() > 1 and len(ranks_of(mesh) & ranks_of(setup.mesh)) == 1:
            # The user's own styles may take a different part of the input on each rank.
            Copies(model, mesh, setup.mesh, compare_inputs=False)
            break


def meshes_of(model: nn.Module) -> "list[DeviceMesh]":
    """Return the meshes that the model's parameters are already split over."""
    return list(splits_of(model.named_parameters()))


def shrink(twin: nn.Module, config: Config, user_plans: Plans) -> tuple[WholeShapes, WholeShapes]:
    """Imitate `apply` on a twin, with no process group.

    Return the whole shapes of the split layers' weights, and those of the experts' weights.
    """
    rules, sharding = rules_for(twin, config, user_plans), config.sharding
    layers = one_rank.shrink(rules.layers, sharding.tensor_parallel, sharding.tensor_parallel)
    experts = one_rank.shrink(rules.experts, sharding.expert_parallel, sharding.tensor_parallel)
    return layers, experts
