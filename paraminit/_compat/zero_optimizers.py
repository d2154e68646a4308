"""The wrappers that a DeepSpeed engine puts around a torch optimizer, and where they keep what.

Each gives the inner optimizer master weights in the place of the model's parameters, mostly as one
flat tensor for several of them. tests/resuming runs each wrapper, and so notices a change.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

COUNTS = ("global_steps", "global_samples", "skipped_steps")
_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class Master(NamedTuple):
    """One tensor that `optimizer` steps with the settings of `group`.

    `parameters` has each parameter in it, with the range of its elements that this rank holds and
    where that begins in `tensor`. The range is None if `tensor` has the parameter's own shape.
    """

    tensor: torch.Tensor
    optimizer: Any
    group: dict[str, Any]
    parameters: list[tuple[Any, range | None, int]]


def is_wrapped(engine: Any) -> bool:
    """At stage 0 in float32, the engine steps the model's own parameters."""
    return engine.optimizer is not engine.basic_optimizer


def shapes_by_group(engine: Any) -> list[dict[str, torch.Size]]:
    """The parameters of a ZeRO optimizer, as a checkpoint's `param_shapes` has them."""
    return engine._get_zero_param_shapes()


def inner_optimizer(engine: Any) -> Any:
    return engine.optimizer.optimizer if is_wrapped(engine) else engine.optimizer


def is_optimizer_of(engine: Any, optimizer: object) -> bool:
    if engine.basic_optimizer is None:
        return False
    known = engine.optimizer, engine.basic_optimizer, inner_optimizer(engine)
    return any(optimizer is each for each in known)


def masters(engine: Any) -> list[Master]:
    wrapper, kind = engine.optimizer, type(engine.optimizer).__name__
    if getattr(wrapper, "swap_optimizer", False):
        raise ValueError(
            "This optimizer's state is on NVMe, where paraminit cannot reach it. Use the engine's "
            "save_checkpoint and load_checkpoint, or offload to the CPU."
        )
    if kind not in _MASTERS:
        raise ValueError(
            f"paraminit does not know where DeepSpeed's {kind} keeps its state. Use the engine's "
            "save_checkpoint and load_checkpoint."
        )
    return list(_MASTERS[kind](wrapper))


def _of_stage_3(wrapper: Any) -> Iterator[Master]:
    for number, parameters in enumerate(wrapper.fp16_groups):
        held: list[tuple[Any, range | None, int]] = []
        offset = 0
        for parameter in parameters:
            size = parameter.partition_numel()
            start = size * parameter.ds_process_group.rank()
            held.append((parameter, range(parameter.ds_numel)[start : start + size], offset))
            offset += size
        group = wrapper.optimizer.param_groups[wrapper.sub_group_to_group_id[number]]
        tensor = wrapper.fp32_partitioned_groups_flat[number]
        yield Master(tensor, wrapper._sub_group_optimizer(number), group, held)


def _of_stages_1_and_2(wrapper: Any) -> Iterator[Master]:
    for number, tensor in enumerate(wrapper.single_partition_of_fp32_groups):
        placed = wrapper.round_robin_bit16_groups[number], wrapper.round_robin_bit16_offsets[number]
        starts = {id(parameter): start for parameter, start in zip(*placed, strict=True)}
        rank = wrapper.real_dp_process_group[number].rank()
        yield _partition(wrapper, number, tensor, wrapper.bit16_groups[number], rank, starts)


def _of_bfloat16(wrapper: Any) -> Iterator[Master]:
    for number, tensor in enumerate(wrapper.fp32_groups_flat_partition):
        rank = wrapper.real_dp_process_group[number].rank()
        yield _partition(wrapper, number, tensor, wrapper.bf16_groups[number], rank, {})


def _of_fused(wrapper: Any) -> Iterator[Master]:
    for number, tensor in enumerate(wrapper.fp32_groups_flat):
        yield _partition(wrapper, number, tensor, wrapper.fp16_groups[number], 0, {})


def _of_unfused(wrapper: Any) -> Iterator[Master]:
    for number, group in enumerate(wrapper.optimizer.param_groups):
        pairs = zip(wrapper.fp32_groups[number], wrapper.fp16_groups[number], strict=True)
        for tensor, parameter in pairs:
            yield Master(tensor, wrapper.optimizer, group, [(parameter, None, 0)])


def _partition(
    wrapper: Any,
    number: int,
    tensor: torch.Tensor,
    parameters: list[Any],
    rank: int,
    starts: dict[int, int],
) -> Master:
    """Part `rank` of a joined group. Without `starts`, its parameters lie back to back."""
    held: list[tuple[Any, range | None, int]] = []
    first, end = rank * len(tensor), 0
    for parameter in parameters:
        start = starts.get(id(parameter), end)
        end = start + parameter.numel()
        own = range(parameter.numel())[max(first - start, 0) : max(first + len(tensor) - start, 0)]
        held.append((parameter, own, max(start - first, 0) if own else 0))
    return Master(tensor, wrapper.optimizer, wrapper.optimizer.param_groups[number], held)


_MASTERS: dict[str, Callable[[Any], Iterator[Master]]] = {
    "DeepSpeedZeroOptimizer_Stage3": _of_stage_3,
    "DeepSpeedZeroOptimizer": _of_stages_1_and_2,
    "BF16_Optimizer": _of_bfloat16,
    "FP16_Optimizer": _of_fused,
    "FP16_UnfusedOptimizer": _of_unfused,
}


def link_state(engine: Any) -> None:
    """Below stage 3, `safe_get_full_optimizer_state` reads through views of the old moments."""
    if hasattr(wrapper := engine.optimizer, "_hp_optimizer_states_linked"):
        wrapper._hp_optimizer_states_linked = False
        if any(wrapper.optimizer.state.values()):
            wrapper._lazy_init_hp_params_optimizer_state()


def dynamic_scaler(engine: Any) -> Any:
    """What holds the loss scale, if that changes as float16 overflows. Or else None."""
    if config := getattr(engine.optimizer, "loss_scale_config", None):
        return config if config.dynamic_loss_scale else None
    scaler = getattr(engine.optimizer, "loss_scaler", None)
    return scaler if getattr(scaler, "dynamic", False) else None


def dynamic_scale(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a scaler's attributes that change during training."""
    return {key: attributes[key] for key in _SCALE if key in attributes}
