"""Fill a model for DeepSpeed: partitions under ZeRO-3, and whole tensors under the other stages."""

import functools
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from paraminit import rng
from paraminit._compat import bnb, zero
from paraminit._compat.zero_partitions import Partitions, new_init
from paraminit.engines.deepspeed.config import ZeroConfig
from paraminit.engines.interface import Filler
from paraminit.managed.record import record_of
from paraminit.managed.targets import Target, find_targets
from paraminit.modules.holdings import TensorKind, walk
from paraminit.ranks import launcher
from paraminit.ranks.dtensor import is_dtensor


def config_of(roots: list[nn.Module]) -> ZeroConfig | None:
    """Return the DeepSpeed config that a still lazy model was built with, or None."""
    records = (record_of(module) for root in roots for _, module in walk(root))
    return next((r.deepspeed for r in records if r and r.tape and r.deepspeed), None)


def dtype_for_deepspeed(model: nn.Module, config: ZeroConfig) -> torch.dtype:
    """Return the dtype that `model` would be trained in. Raise if DeepSpeed cannot take it."""
    return checked_dtype(find_targets([model]), config)


def checked_dtype(targets: list[Target], config: ZeroConfig) -> torch.dtype:
    """Return the dtype that `targets` would be trained in. Raise if DeepSpeed cannot take one."""
    parameters = whole_parameters(targets)
    for target in parameters:
        _check(target, config)
    return config.dtype(_dtype_asked_for(parameters, config))


def join_job() -> None:
    """Start DeepSpeed's communication, as `deepspeed.initialize` would."""
    deepspeed = zero.internals()
    if not dist.is_initialized() and not {"RANK", "OMPI_COMM_WORLD_SIZE"} & set(os.environ):
        launcher.ensure_process_group(torch.device(deepspeed.get_accelerator().device_name()))
    if dist.is_initialized() and dist.get_world_size() == 1:
        os.environ.setdefault("LOCAL_RANK", "0")
    deepspeed.init_distributed()
    if "LOCAL_RANK" not in os.environ:
        raise RuntimeError("DeepSpeed needs LOCAL_RANK. Launch with torchrun or deepspeed.")
    deepspeed.get_accelerator().set_device(int(os.environ["LOCAL_RANK"]))


def whole_parameters(targets: list[Target]) -> list[Target]:
    """Return the targets that are parameters and are not partitioned yet."""
    return [
        t for t in targets if t.kind is TensorKind.PARAMETER and not zero.has_partition(t.tensor)
    ]


def is_kept_from(target: Target, dtype: torch.dtype) -> bool:
    """Return whether `InitContext` left the parameter out of its cast to `dtype`."""
    holding = target.holdings[0]
    record = record_of(holding.module)
    return record is not None and holding.key in record.kept and target.tensor.dtype != dtype


def new_partitions(
    config: ZeroConfig, dtype: torch.dtype, group: dist.ProcessGroup, earlier: list[torch.Tensor]
) -> Partitions:
    """Return an empty set of partitions over `group`.

    `earlier` lists the model's parameters that are already partitioned.
    """
    return Partitions(new_init(config.for_partitioning(), dtype, group, earlier), new_flat)


def has_float32_patterns(model: nn.Module, config: ZeroConfig, dtype: torch.dtype) -> bool:
    """Return whether DeepSpeed has any pattern of parameters to keep in float32 for `model`."""
    return zero.internals().keep_in_fp32_pattern(model, _float32_setting(config), dtype) is not None


def kept_in_float32(model: nn.Module, config: ZeroConfig, dtype: torch.dtype) -> set[int]:
    """Return the ids of the parameters that the engine would cast back to float32."""
    if config.stage < 3 or config.offload:
        return set()
    return zero.kept_in_float32(model, _float32_setting(config), dtype)


def stage(
    roots: list[nn.Module],
    config: ZeroConfig,
    group: dist.ProcessGroup,
    device: torch.device | None,
    cast: bool,
    filler: Filler,
) -> None:
    """Ask `filler` for this rank's partitions at stage 3, or for whole tensors at other stages.

    Without `cast`, each parameter keeps its dtype, whatever the config's precision.
    """
    earlier = [t.tensor for t in filler.targets if zero.has_partition(t.tensor)]
    parameters = whole_parameters(filler.targets)
    dtype = checked_dtype(parameters, config)
    float32_ids = set[int]().union(*(kept_in_float32(root, config, dtype) for root in roots))
    dtypes = [
        _dtype_of(t, dtype, float32_ids, config) if cast else t.tensor.dtype for t in parameters
    ]
    if config.stage < 3:
        for target, wanted in zip(parameters, dtypes, strict=True):
            if wanted != target.tensor.dtype:
                _cast(target, wanted, device, filler)
    elif parameters:
        partitions = new_partitions(config, dtype, group, earlier)
        if device is not None and device.type != partitions.device.type:
            raise ValueError(
                f"ZeRO-3 computes on {partitions.device}, not on device={str(device)!r}. Leave "
                "device= out. To keep parameters on the host, set offload_param in the config."
            )
        device = partitions.device
        for target, wanted in zip(parameters, dtypes, strict=True):
            partitions.add(
                target.name, target.tensor, wanted, functools.partial(filler.cut, target)
            )
        filler.on_commit.append(partitions.commit)
    filler.fill_the_rest(device)


def _float32_setting(config: ZeroConfig) -> Any:
    return (config.values.get("data_types") or {}).get("keep_in_fp32_modules")


def _check(target: Target, config: ZeroConfig) -> None:
    """Raise if DeepSpeed cannot take this parameter."""
    if nn.parameter.is_lazy(target.tensor) or target.tensor.is_meta:
        raise ValueError(
            f"{target.name} has no shape yet, or is on the meta device, so DeepSpeed cannot take "
            "it. Give it values inside the block: for a lazy layer, run one forward pass there."
        )
    if is_dtensor(target.tensor):
        raise ValueError(
            f"{target.name} is a DTensor, which DeepSpeed cannot train. Pass deepspeed= or shard "
            "the model, not both."
        )
    if config.stage == 3 and zero.is_local_expert(target.tensor):
        raise ValueError(f"{target.name} belongs to a DeepSpeed MoE layer. Use stage 2 or lower.")


def _dtype_asked_for(parameters: list[Target], config: ZeroConfig) -> torch.dtype | None:
    """Return the `dtype` that `InitContext` was given, or None.

    If the config says `"auto"`, a model that is all in one half precision also decides the dtype.
    """
    records = (record_of(target.holdings[0].module) for target in parameters)
    if asked := next((record.dtype for record in records if record and record.dtype), None):
        return asked
    dtypes = {target.tensor.dtype for target in parameters if target.tensor.is_floating_point()}
    is_half = dtypes in ({torch.bfloat16}, {torch.float16})
    return dtypes.pop() if config.has_open_precision and is_half else None


def _dtype_of(
    target: Target, dtype: torch.dtype, float32_ids: set[int], config: ZeroConfig
) -> torch.dtype:
    """Return the dtype to fill one parameter in, when the engine trains in `dtype`."""
    current = target.tensor.dtype
    if not current.is_floating_point or current.itemsize == 1 or bnb.is_4_bit(target.tensor):
        return current
    if id(target.tensor) in float32_ids:
        return torch.float32
    if not is_kept_from(target, dtype):
        return dtype
    if config.stage < 3 or config.offload:
        raise ValueError(
            f"keep_fp32 covers {target.name}, but DeepSpeed holds parameters of two dtypes only at "
            "stage 3 without offload_param. Leave keep_fp32 out, or change the config."
        )
    return current


def _cast(target: Target, dtype: torch.dtype, device: torch.device | None, filler: Filler) -> None:
    """Fill a parameter directly in `dtype`.

    The engine would cast it too, but only after the whole model had been made in float32.
    """
    parameter = target.tensor
    flat = new_flat(parameter.numel(), dtype, device or parameter.device)
    filler.cut(target, 0, flat, later=True)
    filler.on_commit.append(lambda: setattr(parameter, "data", flat.view(parameter.shape)))


def new_flat(numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return an uninitialized 1-D tensor. On the CPU its memory comes from `rng.allocate`."""
    if device.type != "cpu":
        return torch.empty(numel, dtype=dtype, device=device)
    return torch.empty(0, dtype=dtype, device="cpu").set_(rng.allocate(numel * dtype.itemsize))
