"""Update the copies that a running DeepSpeed engine keeps of its parameters.

Each optimizer step writes the master weights over the parameters. With hierarchical partitioning
(ZeRO++'s hpZ), the engine also gathers from a second set of partitions. So new values in a
parameter last only if both copies are updated too.
"""

import gc
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch

# The module and class of some optimizers. The first two serve stage 0 in half precision, where a
# parameter has no reference to its optimizer.
FUSED = "deepspeed.runtime.fp16.fused_optimizer", "FP16_Optimizer"
UNFUSED = "deepspeed.runtime.fp16.unfused_optimizer", "FP16_UnfusedOptimizer"
STAGES_1_AND_2 = "deepspeed.runtime.zero.stage_1_and_2", "DeepSpeedZeroOptimizer"


@torch.no_grad()
def refresh(parameters: Sequence[Any]) -> None:
    """Write the present values of `parameters` into the engine's copies of them.

    The master weights of all other parameters are left alone, and so keep their full precision.
    """
    unlinked, of_stage_3 = set(), dict[Any, list[Any]]()
    linked = {id(parameter) for parameter in parameters if "_hp_mapping" in vars(parameter)}
    done = _refresh_flat_partitions(linked) if linked else set()
    for parameter in parameters:
        if id(parameter) in done:
            continue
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
    if unlinked:
        for parameter, master in _masters_of_stage_0():
            if id(parameter) in unlinked:
                master.copy_(parameter.view_as(master))


def _refresh_flat_partitions(wanted: set[int]) -> set[int]:
    """Update the master weights of stages 1 and 2, and return the ids of the updated parameters.

    With `round_robin_gradients`, DeepSpeed's own map from a parameter to its master weights points
    at those of other parameters. So this goes by where the parameter lies in its group's flat
    buffer.
    """
    updated = set()
    for optimizer in instances(*STAGES_1_AND_2):
        for number, group in enumerate(optimizer.bit16_groups):
            rank = optimizer.real_dp_process_group[number].rank()
            partition = optimizer.parallel_partitioned_bit16_groups[number][rank]
            master = optimizer.single_partition_of_fp32_groups[number]
            memory = partition.untyped_storage()
            for parameter in group:
                if id(parameter) in wanted and parameter.untyped_storage() is memory:
                    start = parameter.storage_offset() - partition.storage_offset()
                    part = slice(max(start, 0), max(min(start + parameter.numel(), len(master)), 0))
                    master[part].copy_(partition[part])
                    updated.add(id(parameter))
    return updated


def _refresh_partitions(optimizer: Any, parameters: list[Any]) -> None:
    """Copy the ZeRO-3 partitions of `parameters` into the master weights of `optimizer`."""
    optimized = {id(parameter) for group in optimizer.fp16_groups for parameter in group}
    for parameter in parameters:
        if id(parameter) in optimized:
            # The setter skips a parameter that has been frozen since the optimizer was made, but
            # the optimizer's step still overwrites that parameter.
            was_trained, parameter.requires_grad = parameter.requires_grad, True
            optimizer.set_local_hp_param(parameter.ds_tensor, parameter)
            parameter.requires_grad = was_trained


def _masters_of_stage_0() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield each parameter with its master weights, for every live stage-0 optimizer."""
    for optimizer in instances(*FUSED):
        for group, flat in zip(optimizer.fp16_groups, optimizer.fp32_groups_flat, strict=True):
            yield from zip(group, flat.split([p.numel() for p in group]), strict=True)
    for optimizer in instances(*UNFUSED):
        for group, masters in zip(optimizer.fp16_groups, optimizer.fp32_groups, strict=True):
            yield from zip(group, masters, strict=True)


def instances(module: str, name: str) -> list[Any]:
    """Return all live instances of a class, by searching the heap.

    A user may have passed any part of the model, with no reference to the engine or its optimizer.
    """
    if module not in sys.modules:
        return []
    cls = getattr(sys.modules[module], name)
    referrers = gc.get_referrers(cls, *cls.__subclasses__())
    return [referrer for referrer in referrers if issubclass(type(referrer), cls)]
