"""The engines' use of torch's private API. tests/engines/test_private.py notices when it moves."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

# Where torch.compile's and checkpoint_wrapper's modules keep the one that they wrap.
WRAPPED_MODULE_KEYS = {
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}


def local_tensor(dtensor: torch.Tensor) -> torch.Tensor:
    """The object itself. `to_local()` gives a view of it."""
    return dtensor._local_tensor  # type: ignore[attr-defined]


def pieces_of(placement: Any) -> int:
    """How many pieces of a dimension a strided shard splits, each on its own."""
    return int(getattr(placement, "split_factor", 1))


def tensors_of(module: nn.Module) -> dict[str, torch.Tensor | None]:
    """A module's own parameters and buffers, without FSDP1's flat parameter."""
    tensors = (*module._parameters.items(), *module._buffers.items())
    return {key: tensor for key, tensor in tensors if key != "_flat_param"}


def flat_parameter_parts(wrapper: Any) -> Iterator[tuple[Any, ...]]:
    """For each parameter that an FSDP1 wrapper flattened: the fields of `fsdp1.Run`."""
    if (handle := wrapper._handle) is None:
        return
    flat = handle.flat_param
    shard = getattr(flat, "_local_shard", flat).detach()  # `flat` itself may be gathered
    group = handle.process_group if handle.uses_sharded_strategy else None
    for info, shape, part in zip(
        flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True
    ):
        names = [(info.module, info.param_name)]
        names += [
            (tie.module, tie.param_name)
            for tie in flat._shared_param_infos
            if tie.prim_module is info.module and tie.prim_param_name == info.param_name
        ]
        if part.in_shard:
            values = shard.narrow(0, part.offset_in_shard, part.numel_in_shard)
            yield names, shape, part.intra_param_start_idx, values, group
        else:
            yield names, shape, 0, shard[:0], group
