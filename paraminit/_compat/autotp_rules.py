"""DeepSpeed's own rules for which layers AutoTP splits, read without starting an engine."""

from collections.abc import Callable
from typing import Any

from torch import nn

from paraminit._compat import zero

StyleOf = Callable[[str], str | None]


def styles_of_layers(model: nn.Module, section: dict[str, Any]) -> StyleOf | None:
    """Return a function from a linear layer's name to the style of AutoTP's split of that layer.

    Styles have transformers' names, such as "colwise". `section` is the config's `tensor_parallel`.
    Return None if AutoTP has no rules, and would guess from the layers' names.
    """
    zero.internals()  # without DeepSpeed, this raises an error that says how to install it
    from deepspeed.module_inject.autotp_config import AutoTPConfig
    from deepspeed.module_inject.tp_plan_converter import TPPlanConverter
    from deepspeed.runtime.tensor_parallel.config import TPTrainingConfig

    rules = TPTrainingConfig(**section).get_partition_config_object()
    if rules is None and (plan := plan_of(model)):
        rules = AutoTPConfig(layer_specs=TPPlanConverter.convert(plan))
    if rules is None:
        return None
    model_type = getattr(getattr(model, "config", None), "model_type", None)

    def style_of(name: str) -> str | None:
        rule = rules.find_matching_spec(f"{name}.weight", model_type)
        if rule is None:
            return None
        column = "colwise_gather_output" if rule.gather_output else "colwise"
        return {"column": column, "row": "rowwise"}.get(rule.partition_type.value)

    return style_of


def plan_of(model: nn.Module) -> dict[str, str]:
    """Return the model's own tensor-parallel plans, merged as DeepSpeed merges them."""
    from deepspeed.runtime.tensor_parallel.config import _get_hf_tp_plan

    return _get_hf_tp_plan(model) or {}
