"""Make ZeRO-3 partitions as `zero.Init` makes them, for `deepspeed.initialize` to find.

`Partitions.add` allocates this rank's partition and has the caller write its values, so the whole
parameter never exists. `commit` then attaches all new partitions to their parameters, or `discard`
drops them.
"""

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
    """Return a `GatheredParameters` block's parameters, and whether it keeps a rank's writes."""
    return (block.params, block.src_rank is not None) if block.enabled else ([], False)


def new_init(
    config: dict[str, Any],
    dtype: torch.dtype,
    group: dist.ProcessGroup,
    earlier: list[torch.Tensor],
) -> Any:
    """Return a `zero.Init` that only carries settings. It is never entered, so it patches nothing.

    `earlier` are the model's parameters that have partitions already.
    """
    deepspeed = internals()
    return deepspeed.Init(
        config_dict_or_path=config,
        dtype=dtype,
        data_parallel_group=None if group is dist.group.WORLD else group,
        zero_param_parallel_group=deepspeed._get_zero_param_intra_parallel_group(),
        # Reuse their NVMe swapper, because a new swapper would start by deleting their files.
        param_swapper=vars(earlier[0]).get("nvme_swapper") if earlier else None,
    )


class Partitions:
    """New partitions for parameters. The parameters do not change until `commit`."""

    def __init__(
        self, init: Any, allocate: Callable[[int, torch.dtype, torch.device], torch.Tensor]
    ) -> None:
        self._deepspeed, self._init, self._new_flat = internals(), init, allocate
        self._check_init()
        self.device: torch.device = init.local_device
        self._home = torch.device("cpu") if init.remote_device in ("cpu", "nvme") else self.device
        self._ready: list[tuple[Any, torch.dtype, Any]] = []

    def _check_init(self) -> None:
        """Convert a probe parameter, to check DeepSpeed's attributes and to learn their names."""
        probe = nn.Parameter(torch.empty(0))
        self._init._convert_to_deepspeed_param(probe)
        self._deepspeed.Init.param_id = vars(probe).get("ds_id", 0)
        for owner, names in ((self._init, _INIT_ATTRIBUTES), (probe, _PARAMETER_ATTRIBUTES)):
            if missing := [name for name in names if not hasattr(owner, name)]:
                raise moved(f"{type(owner).__name__}.{missing[0]}")
        self._attributes = (*vars(probe), "ds_numel_aligned")

    def reserve_id(self) -> int:
        """Take and return the `ds_id` that `zero.Init` would give to the next parameter."""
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
        """Allocate this rank's partition of `parameter`, and have `write` fill it.

        `write(start, out, later=)` copies the flattened values from `start` on into `out`, as
        `Filler.cut` does. `number` is a `ds_id` from `reserve_id`.
        """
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
        """Return a copy of a released parameter's whole value. All ranks must call it."""
        parameter.all_gather(param_list=[parameter])
        value = parameter.data.to(device, copy=True)
        parameter.partition(param_list=[parameter], has_been_updated=False)
        return value

    def remove(self, parameter: torch.Tensor) -> None:
        """Remove a parameter's partition, and all other attributes that DeepSpeed gave it."""
        for name in self._attributes:
            vars(parameter).pop(name, None)

    def discard(self) -> None:
        self._ready = []

    def commit(self) -> None:
        """Attach the added partitions to their parameters, which become empty tensors."""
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
        """Install DeepSpeed's memory-efficient `linear` if the config asks, as `zero.Init` does.

        Without it, autograd keeps every gathered weight until the backward pass.
        """
        if self._init.mem_efficient_linear:
            self._init._enable_mem_efficient_linear()
