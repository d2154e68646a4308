"""DeepSpeed's ZeRO-3 partitions, made ready for `deepspeed.initialize` to find.

Every use of DeepSpeed's internals is in this file. `internals` notices when they move.
"""

import contextlib
import functools
import importlib
import os
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from paraminit import rng
from paraminit.engines import launcher
from paraminit.engines.zero_config import ZeroConfig

TESTED_VERSION = "0.20.3"
_INTERNALS = {
    "deepspeed.runtime.zero.partition_parameters": (
        *("Init", "Init.param_id", "Init._convert_to_deepspeed_param"),
        *("Init._enable_mem_efficient_linear", "_quantize_nontrainable_partition"),
        *("ZeroParamStatus", "PartitionedParamStatus", "OffloadDeviceEnum"),
    ),
    "deepspeed.runtime.keep_in_fp32": ("keep_in_fp32_pattern", "tensors_to_keep_in_fp32"),
    "deepspeed.utils.groups": ("_get_zero_param_intra_parallel_group",),
    "deepspeed": ("get_accelerator", "init_distributed"),
}
_INIT_ATTRIBUTES = (
    *("local_device", "remote_device", "pin_memory", "param_swapper"),
    *("mem_efficient_linear", "quantized_nontrainable_weights"),
)
_PARAMETER_ATTRIBUTES = ("ds_id", "ds_numel", "ds_shape", "ds_status", "ds_process_group")


def internals() -> Any:
    """A namespace of what this file needs of DeepSpeed."""
    try:
        importlib.import_module("deepspeed")
    except ImportError as error:
        raise ImportError("deepspeed= needs DeepSpeed: pip install paraminit[deepspeed]") from error
    found = types.SimpleNamespace()
    for home, names in _INTERNALS.items():
        for name in names:
            try:
                module = importlib.import_module(home)
                setattr(found, name, functools.reduce(getattr, name.split("."), module))
            except (ImportError, AttributeError):
                raise _moved(f"{home}.{name}") from None
    return found


def _moved(what: str) -> RuntimeError:
    version = importlib.import_module("deepspeed").__version__
    return RuntimeError(
        f"DeepSpeed {version} has no {what}, which paraminit needs. "
        f"Install deepspeed=={TESTED_VERSION}, or a newer paraminit."
    )


def join_job() -> None:
    """Start DeepSpeed's communication, as `deepspeed.initialize` would."""
    deepspeed = internals()
    if not dist.is_initialized() and not {"RANK", "OMPI_COMM_WORLD_SIZE"} & set(os.environ):
        launcher.ensure_process_group(torch.device(deepspeed.get_accelerator().device_name()))
    if dist.is_initialized() and dist.get_world_size() == 1:
        os.environ.setdefault("LOCAL_RANK", "0")
    deepspeed.init_distributed()
    if "LOCAL_RANK" not in os.environ:
        raise RuntimeError("DeepSpeed needs LOCAL_RANK. Launch with torchrun or deepspeed.")
    deepspeed.get_accelerator().set_device(int(os.environ["LOCAL_RANK"]))


def kept_in_float32(model: nn.Module, config: ZeroConfig, dtype: torch.dtype) -> set[int]:
    """The ids of the parameters that the engine would take back to float32."""
    if config.stage < 3 or config.offload:
        return set()
    deepspeed = internals()
    setting = (config.values.get("data_types") or {}).get("keep_in_fp32_modules")
    if (pattern := deepspeed.keep_in_fp32_pattern(model, setting, dtype)) is None:
        return set()
    return {id(tensor) for _, tensor, _ in deepspeed.tensors_to_keep_in_fp32(model, pattern)}


def is_partitioned(tensor: torch.Tensor) -> bool:
    return "ds_id" in vars(tensor)


def is_local_expert(tensor: torch.Tensor) -> bool:
    """DeepSpeed's MoE layer gives each rank experts of its own, and marks them."""
    return vars(tensor).get("allreduce") is False


def is_on_disk(parameter: Any) -> bool:
    return parameter.ds_tensor.final_location is not None


def whole_shape(tensor: Any) -> torch.Size:
    return tensor.ds_shape if is_partitioned(tensor) else tensor.shape


@contextlib.contextmanager
def own_values(name: str, parameter: Any) -> Iterator[tuple[torch.Tensor, int, dist.ProcessGroup]]:
    """This rank's run of the flattened parameter, where it starts, and who has the rest."""
    partition, group = parameter.ds_tensor, parameter.ds_process_group
    if hasattr(partition, "ds_quant_scale"):
        raise ValueError(f"ZeRO++ has quantized {name}, so its values depend on the world size.")
    is_on_disk = partition.status.name == "NOT_AVAILABLE"
    if is_on_disk:
        parameter.nvme_swapper.swap_in([parameter], async_op=False)
    elif partition.status.name == "INFLIGHT":
        parameter.nvme_swapper.synchronize_reads()
    start = partition.ds_numel * group.rank()
    try:
        yield partition[: max(parameter.ds_numel - start, 0)], start, group
    finally:
        if is_on_disk:
            parameter.nvme_swapper.remove_partition_and_release_buffers([parameter])


def new_flat(numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if device.type != "cpu":
        return torch.empty(numel, dtype=dtype, device=device)
    return torch.empty(0, dtype=dtype, device="cpu").set_(rng.allocate(numel * dtype.itemsize))


class Partitions:
    """New partitions for parameters, which see nothing of them until `commit`."""

    def __init__(
        self,
        config: ZeroConfig,
        dtype: torch.dtype,
        group: dist.ProcessGroup,
        earlier: list[torch.Tensor],
    ) -> None:
        """`earlier` are the model's parameters that have partitions already."""
        self._deepspeed = deepspeed = internals()
        self._group = group
        # Entering it is what would patch every constructor. Unentered, it only holds settings.
        self._init = deepspeed.Init(
            config_dict_or_path=config.for_partitioning(),
            dtype=dtype,
            data_parallel_group=None if group is dist.group.WORLD else group,
            zero_param_parallel_group=deepspeed._get_zero_param_intra_parallel_group(),
            # A new one would start by deleting their files.
            param_swapper=vars(earlier[0]).get("nvme_swapper") if earlier else None,
        )
        self._check_init()
        self.device: torch.device = self._init.local_device
        self._home = torch.device("cpu") if config.offload else self.device
        self._ready: list[tuple[Any, torch.dtype, Any]] = []

    def _check_init(self) -> None:
        probe = nn.Parameter(torch.empty(0))
        self._init._convert_to_deepspeed_param(probe)
        self._deepspeed.Init.param_id = vars(probe).get("ds_id", 0)
        for owner, names in ((self._init, _INIT_ATTRIBUTES), (probe, _PARAMETER_ATTRIBUTES)):
            if missing := [name for name in names if not hasattr(owner, name)]:
                raise _moved(f"{type(owner).__name__}.{missing[0]}")

    def add(
        self,
        name: str,
        parameter: torch.Tensor,
        dtype: torch.dtype,
        write: Callable[[int, torch.Tensor], None],
    ) -> None:
        """`write(start, out)` fills `out` from the flattened parameter, from `start` on."""
        size = -(-parameter.numel() // self._group.size())
        start = min(size * self._group.rank(), parameter.numel())
        used = min(parameter.numel() - start, size)
        # The swapper needs only these two attributes of a parameter.
        slot = types.SimpleNamespace(ds_id=self._deepspeed.Init.param_id + len(self._ready))
        partition = slot.ds_tensor = self._allocate(name, slot, size, dtype)
        write(start, partition[:used])
        partition[used:].zero_()
        if partition.final_location is not None:
            self._init.param_swapper.swap_out_and_release([slot])
        self._ready.append((parameter, dtype, partition))

    def _allocate(self, name: str, slot: Any, size: int, dtype: torch.dtype) -> Any:
        swapper = self._init.param_swapper
        is_swapped = swapper is not None and swapper.swappable_tensor(numel=size)
        partition: Any
        if is_swapped:
            if dtype != swapper.dtype or size > swapper.elements_per_buffer:
                raise ValueError(
                    f"The partition of {name} has {size} elements of {dtype}, but the NVMe buffers "
                    f"take {swapper.elements_per_buffer} of {swapper.dtype}. Raise "
                    "offload_param.buffer_size, or keep all parameters in that dtype."
                )
            partition = swapper.get_buffer(slot, size).data
        else:
            partition = new_flat(size, dtype, self._home)
            if self._init.pin_memory:
                partition = self._deepspeed.get_accelerator().pin_memory(partition)
        partition.ds_numel = size
        partition.status = self._deepspeed.PartitionedParamStatus.AVAILABLE
        partition.final_location = self._deepspeed.OffloadDeviceEnum.nvme if is_swapped else None
        return partition

    def commit(self) -> None:
        deepspeed, init = self._deepspeed, self._init
        for parameter, dtype, partition in self._ready:
            # DeepSpeed reads the shape from the parameter, and no values.
            nothing = torch.empty((), dtype=dtype, device=self.device)
            parameter.data = nothing.expand(parameter.shape)
            init._convert_to_deepspeed_param(parameter)
            parameter.ds_tensor = partition
            parameter.ds_numel_aligned = partition.ds_numel * self._group.size()
            parameter.data = nothing.new_empty(0)
            parameter.ds_status = deepspeed.ZeroParamStatus.NOT_AVAILABLE
            deepspeed._quantize_nontrainable_partition(
                parameter, partition, init.quantized_nontrainable_weights
            )
        if init.mem_efficient_linear:
            # As `zero.Init` does. Without it, autograd keeps every gathered weight until backward.
            init._enable_mem_efficient_linear()
