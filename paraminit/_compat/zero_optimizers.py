"""Find the master weights and the loss scale in DeepSpeed's wrappers of a torch optimizer.

Each wrapper gives the inner optimizer master weights in the place of the model's parameters, mostly
as one flat tensor for several parameters. tests/resuming runs each wrapper, and so notices a
change.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

# The engine's counters, which a checkpoint saves under the same names.
COUNTS = ("global_steps", "global_samples", "skipped_steps")
_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class Master(NamedTuple):
    """One tensor of master weights, which `optimizer` steps with the settings of `group`.

    `parameters` has a triple for each parameter in the tensor: the parameter, the range of its
    elements that this rank holds, and the offset of that range in `tensor`. The range is None if
    `tensor` has the parameter's own shape.
    """

    tensor: torch.Tensor
    optimizer: Any
    group: dict[str, Any]
    parameters: list[tuple[Any, range | None, int]]


def is_wrapped(engine: Any) -> bool:
    """Return whether the optimizer has a wrapper. At stage 0 in float32 it has none."""
    return engine.optimizer is not engine.basic_optimizer


def shapes_by_group(engine: Any) -> list[dict[str, torch.Size]]:
    """Return the shapes of a ZeRO optimizer's parameters, as in a checkpoint's `param_shapes`."""
    return engine._get_zero_param_shapes()


def inner_optimizer(engine: Any) -> Any:
    return engine.optimizer.optimizer if is_wrapped(engine) else engine.optimizer


def is_optimizer_of(engine: Any, optimizer: object) -> bool:
    """Return whether `optimizer` is the engine's optimizer, with or without its wrapper."""
    if engine.basic_optimizer is None:
        return False
    known = engine.optimizer, engine.basic_optimizer, inner_optimizer(engine)
    return any(optimizer is candidate for candidate in known)


def masters(engine: Any) -> list[Master]:
    """Return this rank's master weights. Raise ValueError if they cannot be reached."""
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
        members: list[tuple[Any, range | None, int]] = []
        offset = 0
        for parameter in parameters:
            size = parameter.partition_numel()
            start = size * parameter.ds_process_group.rank()
            members.append((parameter, range(parameter.ds_numel)[start : start + size], offset))
            offset += size
        group = wrapper.optimizer.param_groups[wrapper.sub_group_to_group_id[number]]
        tensor = wrapper.fp32_partitioned_groups_flat[number]
        yield Master(tensor, wrapper._sub_group_optimizer(number), group, members)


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
    """Describe `tensor`, which is partition `rank` of the flattened parameter group `number`.

    `starts` has each parameter's offset in the group, by id. If it is empty, the parameters lie
    back to back.
    """
    members: list[tuple[Any, range | None, int]] = []
    first, end = rank * len(tensor), 0
    for parameter in parameters:
        start = starts.get(id(parameter), end)
        end = start + parameter.numel()
        run = range(parameter.numel())[max(first - start, 0) : max(first + len(tensor) - start, 0)]
        members.append((parameter, run, max(start - first, 0) if run else 0))
    return Master(tensor, wrapper.optimizer, wrapper.optimizer.param_groups[number], members)


_MASTERS: dict[str, Callable[[Any], Iterator[Master]]] = {
    "DeepSpeedZeroOptimizer_Stage3": _of_stage_3,
    "DeepSpeedZeroOptimizer": _of_stages_1_and_2,
    "BF16_Optimizer": _of_bfloat16,
    "FP16_Optimizer": _of_fused,
    "FP16_UnfusedOptimizer": _of_unfused,
}


def link_state(engine: Any) -> None:
    """Link the parameters to the optimizer's present state, after that state was replaced.

    Below stage 3, `safe_get_full_optimizer_state` would otherwise read views of the old moments.
    """
    if hasattr(wrapper := engine.optimizer, "_hp_optimizer_states_linked"):
        wrapper._hp_optimizer_states_linked = False
        if any(wrapper.optimizer.state.values()):
            wrapper._lazy_init_hp_params_optimizer_state()


def dynamic_scaler(engine: Any) -> Any:
    """Return the object that has the loss scale, or None unless the scale adapts to overflows."""
    if config := getattr(engine.optimizer, "loss_scale_config", None):
        return config if config.dynamic_loss_scale else None
    scaler = getattr(engine.optimizer, "loss_scaler", None)
    return scaler if getattr(scaler, "dynamic", False) else None


def dynamic_scale(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a scaler's attributes that change during training."""
    return {key: attributes[key] for key in _SCALE if key in attributes}
