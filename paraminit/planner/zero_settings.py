"""The keys of a DeepSpeed config that decide how much memory a rank needs."""

import json
from dataclasses import dataclass, field
from typing import Any

from paraminit.engines.deepspeed.config import ZeroConfig, is_on

FLOAT32_SIZE = 4
_DEFAULT_COUNTS = {
    "reduce_bucket_size": 5e8,
    "sub_group_size": 1e9,
    "prefetch_bucket_size": 5e7,
    "param_persistence_threshold": 1e5,
    "max_live_parameters": 1e9,
    "max_reuse_distance": 1e9,
}
_ITEM_SIZES = {"fp32": 4, "fp16": 2, "bf16": 2}
# These keys change a rank's memory in ways that the planner has no rules for.
_NOT_COUNTED = (
    *(f"zero_optimization.zero_quantized_{what}" for what in ("weights", "gradients")),
    "zero_optimization.zero_quantized_nontrainable_weights",
    *(f"zero_optimization.{key}" for key in ("zenflow", "reflow", "leaf_module")),
    "zero_optimization.stage3_module_granularity_threshold",
    "zero_optimization.offload_optimizer.super_offload",
    "tensor_parallel.vocab_parallel_lm_head",
    "activation_checkpointing.partition_activations",
    "activation_checkpointing.cpu_checkpointing",
    *("torch_autocast.enabled", "quantization.subchannel.enabled", "compile.deepcompile"),
    *("sequence_parallel_size", "hybrid_engine.enabled"),
)


@dataclass(frozen=True)
class ZeroSettings:
    """The DeepSpeed settings that affect memory. Dtypes are given as item sizes.

    The defaults are DeepSpeed's own, which it also uses for `"auto"`.
    """

    section: dict[str, Any] = field(default_factory=dict)
    """The `zero_optimization` section of the config."""
    master_size: int = FLOAT32_SIZE
    """The item size of the master weights, their gradients and the optimizer's moments."""
    accumulation_size: int | None = None
    """The item size of accumulated gradients, or None for that of the parameters."""
    accumulates: bool = False
    """Whether a step has several microbatches, so that gradients exist during a forward pass."""
    secondary_ranks: int = 1
    """`zero_hpz_partition_size` (hpZ): how many ranks shard a second copy of the parameters."""
    parameter_device: str = "none"
    optimizer_device: str = "none"
    offload_ratio: float = 1.0
    tensor_parallel: int = 1
    expert_parallel: int = 1
    micro_batch: int = 1
    not_counted: tuple[str, ...] = ()

    def count(self, key: str) -> int:
        """Return a numeric key of `zero_optimization`, spelled with or without `stage3_`."""
        value = self.section.get(f"stage3_{key}", self.section.get(key, "auto"))
        return int(float(_DEFAULT_COUNTS[key] if value == "auto" else value))

    def is_on(self, key: str, default: bool) -> bool:
        value = self.section.get(key)
        return default if value in (None, "auto") else is_on(value)


def read_settings(config: ZeroConfig) -> ZeroSettings:
    values = config.values
    section = values.get("zero_optimization")
    has_half_masters = any(
        config.enabled[half] is not False
        and is_on(_at(values, f"{half}.{half}_master_weights_and_grads"))
        for half in ("bf16", "fp16")
    )
    has_experts = is_on(_at(values, "expert_parallel.enabled"))
    has_old_offload_key = is_on(_at(values, "zero_optimization.cpu_offload"))
    accumulation = _choice(values, "data_types.grad_accum_dtype", *_ITEM_SIZES)
    device = _choice(values, "zero_optimization.offload_optimizer.device", "none", "cpu", "nvme")
    return ZeroSettings(
        section=section if isinstance(section, dict) else {},
        master_size=2 if has_half_masters else FLOAT32_SIZE,
        accumulation_size=_ITEM_SIZES[accumulation] if accumulation else None,
        accumulates=_degree(values, "gradient_accumulation_steps") > 1,
        secondary_ranks=_degree(values, "zero_optimization.zero_hpz_partition_size"),
        parameter_device=config.offload or "none",
        optimizer_device=device or ("cpu" if has_old_offload_key else "none"),
        offload_ratio=_offload_ratio(config),
        tensor_parallel=_degree(values, "tensor_parallel.autotp_size"),
        expert_parallel=_degree(values, "expert_parallel.autoep_size") if has_experts else 1,
        micro_batch=_degree(values, "train_micro_batch_size_per_gpu"),
        not_counted=tuple(key for key in _NOT_COUNTED if _is_in_use(_at(values, key))),
    )


def _at(values: Any, path: str) -> Any:
    """Return the value of a dotted key, or None if it is absent or `"auto"`."""
    for key in path.split("."):
        values = values.get(key) if isinstance(values, dict) else None
    return None if values == "auto" else values


def _is_in_use(value: Any) -> bool:
    return value is not None and str(value).lower() not in ("false", "0")


def _refusal(path: str, value: Any, wanted: str) -> ValueError:
    shown = json.dumps(value, default=repr)
    return ValueError(f"{path} is {shown} in the DeepSpeed config. DeepSpeed takes {wanted}.")


def _choice(values: dict[str, Any], path: str, *choices: str) -> str | None:
    value = _at(values, path)
    if value is not None and value not in choices:
        raise _refusal(path, value, "only " + ", ".join(map(json.dumps, choices)))
    return value


def _number(values: dict[str, Any], path: str, default: float) -> float:
    value = _at(values, path)
    try:
        return default if value is None else float(value)
    except (TypeError, ValueError):
        raise _refusal(path, value, "a number") from None


def _degree(values: dict[str, Any], path: str) -> int:
    """Return a whole number of at least 1. To DeepSpeed, both 0 and 1 turn a feature off."""
    number = _number(values, path, 1.0)
    if number < 0 or not number.is_integer():
        raise _refusal(path, _at(values, path), "a whole number from 0 up")
    return max(int(number), 1)


def _offload_ratio(config: ZeroConfig) -> float:
    path = "zero_optimization.offload_optimizer.ratio"
    ratio = _number(config.values, path, 1.0)
    if not 0 <= ratio <= 1 or (ratio < 1 and config.stage < 3):
        raise _refusal(path, ratio, "a number from 0 to 1 at stage 3, and only 1 below it")
    return ratio
