"""New ZeRO-3 partitions, made as `zero.Init` makes them, for `deepspeed.initialize` to find."""

import types
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from paraminit._compat.zero import internals, moved
from paraminit._compat.zero_start import partition_group

_INIT_ATTRIBUTES = (
    *("local_device", "remote_device", "pin_memory", "param_swapper", "ds_process_group"),
    *("mem_efficient_linear", "quantized_nontrainable_weights"),
)
_PARAMETER_ATTRIBUTES = ("ds_id", "ds_numel", "ds_shape", "ds_status", "ds_process_group")


def gathered_by(block: Any) -> tuple[list[torch.Tensor], bool]:
    """The parameters of a `GatheredParameters` block, and whether it keeps a rank's writes."""
    return (block.params, block.src_rank is not None) if block.enabled else ([], False)


def new_init(
    config: dict[str, Any],
    dtype: torch.dtype,
    group: dist.ProcessGroup,
    earlier: list[torch.Tensor],
) -> Any:
    """A `zero.Init` that is never entered, so it patches no constructor and only holds settings.

    `earlier` are the model's parameters that have partitions already.
    """
    deepspeed = internals()
    return deepspeed.Init(
        config_dict_or_path=config,
        dtype=dtype,
        data_parallel_group=None if group is dist.group.WORLD else group,
        zero_param_parallel_group=deepspeed._get_zero_param_intra_parallel_group(),
        # A new one would start by deleting their files.
        param_swapper=vars(earlier[0]).get("nvme_swapper") if earlier else None,
    )


class Partitions:
    """New partitions for parameters, which see nothing of them until `commit`."""

    def __init__(
        self, init: Any, allocate: Callable[[int, torch.dtype, torch.device], torch.Tensor]
    ) -> None:
        self._deepspeed, self._init, self._new_flat = internals(), init, allocate
        self._check_init()
        self.device: torch.device = init.local_device
        self._home = torch.device("cpu") if init.remote_device in ("cpu", "nvme") else self.device
        self._ready: list[tuple[Any, torch.dtype, Any]] = []

    def _check_init(self) -> None:
        probe = nn.Parameter(torch.empty(0))
        self._init._convert_to_deepspeed_param(probe)
        self._deepspeed.Init.param_id = vars(probe).get("ds_id", 0)
        for owner, names in ((self._init, _INIT_ATTRIBUTES), (probe, _PARAMETER_ATTRIBUTES)):
            if missing := [name for name in names if not hasattr(owner, name)]:
                raise moved(f"{type(owner).__name__}.{missing[0]}")
        self._attributes = (*vars(probe), "ds_numel_aligned")

    def reserve_id(self) -> int:
        """The `ds_id` that `zero.Init` would give to the next parameter."""
        self._deepspeed.Init.param_id += 1
        return self._deepspeed.Init.param_id - 1

    def add(
        self,
        name: str,
        parameter: torch.Tensor,
        dtype: torch.dtype,
        write: Callable[..., None],
        number: int | None = None,
    ) -> None:
        """`write` is the filler's `cut` for this parameter. `number` is from `reserve_id`."""
        group = partition_group(self._init, parameter)
        size = -(-parameter.numel() // group.size())
        start = min(size * group.rank(), parameter.numel())
        used = min(parameter.numel() - start, size)
        # The swapper needs only these two attributes of a parameter.
        entry = types.SimpleNamespace(ds_id=self.reserve_id() if number is None else number)
        partition = entry.ds_tensor = self._allocate(name, entry, size, dtype)
        write(start, partition[:used], later=partition.final_location is None)
        partition[used:].zero_()
        if partition.final_location is not None:
            self._init.param_swapper.swap_out_and_release([entry])
        self._ready.append((parameter, dtype, entry))

    def _allocate(self, name: str, entry: Any, size: int, dtype: torch.dtype) -> Any:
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
            partition = swapper.get_buffer(entry, size).data
        else:
            partition = self._new_flat(size, dtype, self._home)
            if self._init.pin_memory:
                partition = self._deepspeed.get_accelerator().pin_memory(partition)
        partition.ds_numel = size
        partition.status = self._deepspeed.PartitionedParamStatus.AVAILABLE
        partition.final_location = self._deepspeed.OffloadDeviceEnum.nvme if is_swapped else None
        return partition

    def gather(self, parameter: Any, device: torch.device) -> torch.Tensor:
        """A copy of a released parameter's whole value. A collective."""
        parameter.all_gather(param_list=[parameter])
        value = parameter.data.to(device, copy=True)
        parameter.partition(param_list=[parameter], has_been_updated=False)
        return value

    def remove(self, parameter: torch.Tensor) -> None:
        """Take a parameter's partition away, and all else that DeepSpeed knows it by."""
        for name in self._attributes:
            vars(parameter).pop(name, None)

    def discard(self) -> None:
        self._ready = []

    def commit(self) -> None:
        deepspeed, init = self._deepspeed, self._init
        ready, self._ready, next_id = self._ready, [], deepspeed.Init.param_id
        for parameter, dtype, entry in ready:
            # DeepSpeed reads the shape from the parameter, and no values.
            nothing = torch.empty((), dtype=dtype, device=self.device)
            parameter.data = nothing.expand(parameter.shape)
            init._convert_to_deepspeed_param(parameter)
            parameter.ds_id, deepspeed.Init.param_id = entry.ds_id, next_id
            parameter.ds_tensor = partition = entry.ds_tensor
            parameter.ds_numel_aligned = partition.ds_numel * parameter.ds_process_group.size()
            parameter.data = nothing.new_empty(0)
            parameter.ds_status = deepspeed.ZeroParamStatus.NOT_AVAILABLE
            deepspeed._quantize_nontrainable_partition(
                parameter, partition, init.quantized_nontrainable_weights
            )
        self.replace_linear()

    def replace_linear(self) -> None:
        """As `zero.Init` does. Without it, autograd keeps every gathered weight until backward."""
        if self._init.mem_efficient_linear:
            self._init._enable_mem_efficient_linear()
