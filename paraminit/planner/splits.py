"""Read the tensor and expert parallelism that a config asks of FSDP2 or DeepSpeed.

DeepSpeed's AutoTP and AutoEP give a rank the same shards as a recipe's degrees would. So a
DeepSpeed config is traced as that recipe, with a tensor-parallel plan that follows DeepSpeed's
rules.
"""

from torch import nn

from paraminit._compat import autotp_rules
from paraminit.engines.deepspeed.config import read_config
from paraminit.parallel import degrees
from paraminit.parallel.plans import Patterns
from paraminit.planner.zero_settings import ZeroSettings, read_settings
from paraminit.recipe import layout
from paraminit.recipe.config import Config

_ROWS = "embedding_rowwise"


def zero_settings(config: Config) -> ZeroSettings:
    """Return the config's DeepSpeed settings, or the defaults if it has none."""
    if config.sharding.deepspeed is None:
        return ZeroSettings()
    with config._blaming("sharding.deepspeed"):
        return read_settings(read_config(config.sharding.deepspeed))


def degrees_of(config: Config) -> dict[str, int]:
    settings = config.sharding if config.sharding.deepspeed is None else zero_settings(config)
    return {
        "tensor_parallel": settings.tensor_parallel,
        "expert_parallel": settings.expert_parallel,
    }


def as_recipe(
    model: nn.Module, config: Config, user_plans: layout.Plans
) -> tuple[Config, layout.Plans]:
    """Return a config and plans under which FSDP2 splits the layers as `config` does."""
    if config.sharding.deepspeed is None:
        return config, user_plans
    sharding = degrees_of(config)
    if sharding["tensor_parallel"] > 1 and user_plans.tp_plan is None:
        with config._blaming("sharding.deepspeed"):
            section = read_config(config.sharding.deepspeed).values["tensor_parallel"]
            user_plans = user_plans._replace(tp_plan=_autotp_plan(model, section))
    return Config.load({"sharding": sharding}), user_plans


def _autotp_plan(model: nn.Module, section: dict[str, object]) -> Patterns:
    """Return the plan that AutoTP follows for DeepSpeed's `tensor_parallel` section."""
    style_of = autotp_rules.styles_of_layers(model, section)
    layers = dict(model.named_modules())
    linear = [name for name, layer in layers.items() if isinstance(layer, nn.Linear)]
    plan = {name: style for name in linear if style_of and (style := style_of(name))}
    if not plan:
        raise ValueError(
            f"Neither {type(model).__name__} nor the config says which linear layers AutoTP "
            "splits. Set tensor_parallel.partition_config, or pass tp_plan=."
        )
    embeddings = {layer.weight: n for n, layer in layers.items() if isinstance(layer, nn.Embedding)}
    tied_heads = {
        name: embeddings[w] for name in linear if (w := layers[name].weight) in embeddings
    }
    splits_head = section.get("vocab_parallel_lm_head")
    if splits_head is None and not (section.get("preset_model") or section.get("partition_config")):
        splits_head = _ROWS in autotp_rules.plan_of(model).values()
    for head, embedding in tied_heads.items():
        plan.pop(head, None)
        if splits_head:
            plan |= {head: "colwise_gather_output", embedding: _ROWS}
    return plan


def check_deepspeed(model: nn.Module, config: Config, user_plans: layout.Plans, ranks: int) -> None:
    """Raise if the config's degrees do not fit the ranks or the model."""
    if config.sharding.deepspeed is None:
        return
    settings, (recipe, plans) = zero_settings(config), as_recipe(model, config, user_plans)
    with config._blaming("sharding.deepspeed"):
        rules = layout.rules_for(model, recipe, plans)
        for key, degree, counts in (
            ("autotp_size", settings.tensor_parallel, degrees.heads(model, rules.layers)),
            ("autoep_size", settings.expert_parallel, degrees.experts(rules.experts)),
            ("zero_hpz_partition_size", settings.secondary_ranks, []),
        ):
            try:
                degrees.check(degree, degrees.Count(ranks, "rank(s)"), counts)
            except ValueError as error:
                raise ValueError(f"Cannot plan this {key}: {error}") from None
