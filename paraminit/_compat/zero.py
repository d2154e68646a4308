"""The state that DeepSpeed keeps on parameters, modules and engines.

`internals` raises a clear error if one of the private names that it lists has moved.
"""

import contextlib
import functools
import importlib
import types
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

TESTED_VERSION = "0.20.3"
# Prefixes of the attributes that ZeRO-3 adds to modules in order to count their passes.
MODULE_ATTRIBUTES = ("ds_", "applied_pre_backward", "pre_bwd_fn", "post_bwd_fn", "_original_param")
# The module and name of two globals: the number of open `zero.Init` blocks, and transformers' weak
# reference to a ZeRO config.
INIT_HOME, INIT_DEPTH = "deepspeed.runtime.zero.partition_parameters", "zero_init_context"
SETTING_HOME, SETTING = "transformers.integrations.deepspeed", "_hf_deepspeed_config_weak_ref"
# The attributes of a partitioned parameter, besides the sizes of `set_sizes`.
PARTITION_ATTRIBUTES = (
    *("ds_id", "ds_tensor", "ds_status", "ds_persist", "ds_process_group", "ds_param_type"),
    *("ds_active_sub_modules", "ds_numel_aligned", "ds_summary", "convert_to_zero_parameters"),
    *("all_gather", "all_gather_coalesced", "partition", "partition_numel"),
)
_INTERNALS = {
    INIT_HOME: (
        *("Init", "Init.param_id", "Init._convert_to_deepspeed_param"),
        *("Init._enable_mem_efficient_linear", "_quantize_nontrainable_partition"),
        *("ZeroParamStatus", "PartitionedParamStatus", "OffloadDeviceEnum"),
    ),
    "deepspeed.runtime.keep_in_fp32": ("keep_in_fp32_pattern", "tensors_to_keep_in_fp32"),
    "deepspeed.utils.groups": ("_get_zero_param_intra_parallel_group",),
    "deepspeed": ("get_accelerator", "init_distributed"),
}


def internals() -> Any:
    """Import DeepSpeed, and return a namespace with the names in `_INTERNALS`."""
    try:
        importlib.import_module("deepspeed")
    except ImportError as error:
        raise ImportError("deepspeed= needs DeepSpeed: pip install paraminit[deepspeed]") from error
    namespace = types.SimpleNamespace()
    for home, names in _INTERNALS.items():
        for name in names:
            try:
                module = importlib.import_module(home)
                setattr(namespace, name, functools.reduce(getattr, name.split("."), module))
            except (ImportError, AttributeError):
                raise moved(f"{home}.{name}") from None
    return namespace


def moved(what: str) -> RuntimeError:
    """Return the error to raise when the installed DeepSpeed lacks `what`."""
    version = importlib.import_module("deepspeed").__version__
    return RuntimeError(
        f"DeepSpeed {version} has no {what}, which paraminit needs. "
        f"Install deepspeed=={TESTED_VERSION}, or a newer paraminit."
    )


def kept_in_float32(model: nn.Module, setting: Any, dtype: torch.dtype) -> set[int]:
    """Return the ids of the tensors that DeepSpeed leaves out of its cast of `model` to `dtype`."""
    deepspeed = internals()
    if (pattern := deepspeed.keep_in_fp32_pattern(model, setting, dtype)) is None:
        return set()
    return {id(tensor) for _, tensor, _ in deepspeed.tensors_to_keep_in_fp32(model, pattern)}


def has_partition(tensor: torch.Tensor) -> bool:
    """Return whether ZeRO-3 has partitioned `tensor`. It may be gathered at the moment."""
    return "ds_id" in vars(tensor)


def set_sizes(parameter: Any) -> None:
    """Set `ds_shape` and `ds_numel`, which scripts read since a released parameter is empty."""
    parameter.ds_shape, parameter.ds_numel = parameter.shape, parameter.numel()


def has_sizes(parameter: torch.Tensor) -> bool:
    return "ds_numel" in vars(parameter)


def is_released(parameter: Any) -> bool:
    """Return whether a partitioned parameter is not gathered at the moment."""
    return parameter.ds_status.name != "AVAILABLE"


def partition_like(parameter: Any, others: list[nn.Parameter]) -> None:
    """Partition the parameters `others` with the `zero.Init` that partitioned `parameter`."""
    parameter.convert_to_zero_parameters(param_list=others)


def mark_as_export_of(values: torch.Tensor, parameter: Any) -> None:
    """Give `values` the `ds_id` of `parameter`, by which `save_16bit_model` finds tied weights."""
    vars(values)["ds_id"] = parameter.ds_id


def is_in_engine(module: nn.Module) -> bool:
    """Return whether a ZeRO-3 engine has taken `module`."""
    return type(module._parameters).__name__ == "ZeROOrderedDict"


def is_local_expert(tensor: torch.Tensor) -> bool:
    """Return whether DeepSpeed's MoE layer has marked `tensor` as part of this rank's experts."""
    return vars(tensor).get("allreduce") is False


def replica_group(engine: Any, parameter: Any) -> dist.ProcessGroup | None:
    """Return the ranks on which `engine` keeps this parameter equal, as by its first broadcast."""
    if hasattr(parameter, "ds_optim_param"):  # each rank has its own shard of an OptimizedLinear
        return None
    if is_local_expert(parameter):
        return engine.expert_data_parallel_group[parameter.group_name]
    return engine.seq_data_parallel_group


def is_partitioned_by_an_optimizer(parameter: torch.Tensor) -> bool:
    """Return whether the gradient is in a DeepSpeed optimizer's buffers, and not in `.grad`."""
    return hasattr(parameter, "_hp_mapping") or hasattr(parameter, "_z3_optimizer")


def has_own_model_parallelism(engine: Any) -> bool:
    """Return whether the ranks hold different parameters, apart from ZeRO's partitions."""
    has_fewer_replicas = engine.seq_data_parallel_group.size() < dist.get_world_size()
    return has_fewer_replicas or engine.has_moe_layers or engine.autotp_size() > 1


def loss_scale(engine: Any) -> float:
    """Return the factor that the gradients are multiplied by until the optimizer's step."""
    if (scaler := getattr(engine, "torch_autocast_z0_gradscaler", None)) is not None:
        return scaler.get_scale()
    optimizer = engine.optimizer
    if getattr(optimizer, "custom_loss_scaler", False):
        return optimizer.external_loss_scale
    return getattr(optimizer, "loss_scale", 1.0)


def set_full_gradient(parameter: Any, value: torch.Tensor) -> None:
    """Set the whole gradient of `parameter`, wherever the engine keeps it.

    `safe_set_full_grad` alone misses the float32 gradients that the bfloat16 optimizer steps with.
    """
    from deepspeed.utils import safe_set_full_grad

    if (accumulated := getattr(parameter, "_hp_grad", None)) is not None:
        accumulated.copy_(value.view_as(accumulated))
    else:
        safe_set_full_grad(parameter, value)


def is_on_disk(parameter: Any) -> bool:
    return parameter.ds_tensor.final_location == "nvme"  # it is "not-nvme" on the CPU


def whole_shape(parameter: Any) -> torch.Size:
    return parameter.ds_shape


def group_of(parameter: Any) -> dist.ProcessGroup:
    return parameter.ds_process_group


def start_of_partition(parameter: Any) -> int:
    """Return the index in the flattened parameter at which this rank's partition starts."""
    return parameter.ds_tensor.ds_numel * group_of(parameter).rank()


@contextlib.contextmanager
def local_partition(
    name: str, parameter: Any
) -> Iterator[tuple[torch.Tensor, int, dist.ProcessGroup]]:
    """Yield this rank's partition without padding, its start index, and its process group.

    A partition on NVMe is in memory for the `with` block. Raise ValueError for a quantized
    partition.
    """
    partition, group = parameter.ds_tensor, group_of(parameter)
    if hasattr(partition, "ds_quant_scale"):
        raise ValueError(f"ZeRO++ has quantized {name}, so its values depend on the world size.")
    is_on_disk = partition.status.name == "NOT_AVAILABLE"
    if is_on_disk:
        parameter.nvme_swapper.swap_in([parameter], async_op=False)
    elif partition.status.name == "INFLIGHT":
        parameter.nvme_swapper.synchronize_reads()
    start = start_of_partition(parameter)
    try:
        yield partition[: max(parameter.ds_numel - start, 0)], start, group
    finally:
        if is_on_disk:
            parameter.nvme_swapper.remove_partition_and_release_buffers([parameter])


@contextlib.contextmanager
def ids_restored_on_error() -> Iterator[None]:
    """If the `with` block fails, take back the `ds_id`s that it gave out.

    All ranks must number their parameters alike.
    """
    init = internals().Init
    next_id = init.param_id
    try:
        yield
    except BaseException:
        init.param_id = next_id
        raise
