"""The copies that a running DeepSpeed engine keeps of parameters, beside the parameters themselves.

Each step writes the optimizer's master weights over the parameters, and with hpZ a forward pass
gathers from a second set of partitions. So new values in a parameter last only if both follow.
"""

import gc
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch

# The optimizers of stage 0 in half precision, whose parameters do not lead to them.
FUSED = "deepspeed.runtime.fp16.fused_optimizer", "FP16_Optimizer"
UNFUSED = "deepspeed.runtime.fp16.unfused_optimizer", "FP16_UnfusedOptimizer"
STAGES_1_AND_2 = "deepspeed.runtime.zero.stage_1_and_2", "DeepSpeedZeroOptimizer"


@torch.no_grad()
def refresh(parameters: Sequence[Any]) -> None:
    """Make all copies of `parameters` equal to them. Other parameters' keep their precision."""
    unlinked, of_stage_3 = set(), dict[Any, list[Any]]()
    linked = {id(parameter) for parameter in parameters if "_hp_mapping" in vars(parameter)}
    done = _refresh_flat_partitions(linked) if linked else set()
    for parameter in (parameter for parameter in parameters if id(parameter) not in done):
        attributes = vars(parameter)
        if "ds_secondary_tensor" in attributes:
            parameter.ds_secondary_tensor = None  # as after a step: it is cut anew when needed
        if (optimizer := attributes.get("_z3_optimizer")) is not None:
            of_stage_3.setdefault(optimizer, []).append(parameter)
        elif (mapping := attributes.get("_hp_mapping")) is not None:
            place = mapping.lp_fragment_address
            mapping.hp_fragment.copy_(parameter.flatten().narrow(0, place.start, place.numel))
        elif parameter.dtype in (torch.float16, torch.bfloat16):
            unlinked.add(id(parameter))
    for optimizer, partitioned in of_stage_3.items():
        _refresh_partitions(optimizer, partitioned)
    for parameter, master in _masters_of_stage_0() if unlinked else ():
        if id(parameter) in unlinked:
            master.copy_(parameter.view_as(master))


def _refresh_flat_partitions(wanted: set[int]) -> set[int]:
    """For stages 1 and 2. Returns the ids of the parameters that it found.

    With `round_robin_gradients`, DeepSpeed's own map from a parameter to its master weights points
    at other parameters'. So this goes by where the parameter lies in its group's flat buffer.
    """
    found = set()
    for optimizer in instances(*STAGES_1_AND_2):
        for number, group in enumerate(optimizer.bit16_groups):
            rank = optimizer.real_dp_process_group[number].rank()
            own = optimizer.parallel_partitioned_bit16_groups[number][rank]
            master, memory = (
                optimizer.single_partition_of_fp32_groups[number],
                own.untyped_storage(),
            )
            for parameter in group:
                if id(parameter) in wanted and parameter.untyped_storage() is memory:
                    start = parameter.storage_offset() - own.storage_offset()
                    part = slice(max(start, 0), max(min(start + parameter.numel(), len(master)), 0))
                    master[part].copy_(own[part])
                    found.add(id(parameter))
    return found


def _refresh_partitions(optimizer: Any, parameters: list[Any]) -> None:
    optimized = {id(parameter) for group in optimizer.fp16_groups for parameter in group}
    for parameter in parameters:
        if id(parameter) in optimized:
            # The setter skips a parameter that was frozen since, and the step does not.
            was_trained, parameter.requires_grad = parameter.requires_grad, True
            optimizer.set_local_hp_param(parameter.ds_tensor, parameter)
            parameter.requires_grad = was_trained


def _masters_of_stage_0() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    for optimizer in instances(*FUSED):
        for group, flat in zip(optimizer.fp16_groups, optimizer.fp32_groups_flat, strict=True):
            yield from zip(group, flat.split([each.numel() for each in group]), strict=True)
    for optimizer in instances(*UNFUSED):
        for group, masters in zip(optimizer.fp16_groups, optimizer.fp32_groups, strict=True):
            yield from zip(group, masters, strict=True)


def instances(module: str, name: str) -> list[Any]:
    """The caller may have passed any part of the model, and not the engine that holds these."""
    if module not in sys.modules:
        return []
    cls = getattr(sys.modules[module], name)
    found = gc.get_referrers(cls, *cls.__subclasses__())
    return [each for each in found if issubclass(type(each), cls)]
