"""Build the state dicts that FSDP2, FSDP1 and ZeRO-3 gather on rank 0, with placeholder values.

All ranks must call the `of_*` functions. On ranks other than 0, they return only when the `Service`
has ended. They return `DECLINED` on all ranks if the engine's own code has to gather.
"""

import functools
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

from paraminit import engines
from paraminit._compat import saving_targets, torch_module, zero
from paraminit.engines.interface import WholeTensor
from paraminit.modules.holdings import join, walk
from paraminit.ranks.dtensor import is_dtensor
from paraminit.saving.local_tensors import LocalTensor
from paraminit.saving.serving import Service

DECLINED: Any = object()


def local_tensor(name: str, whole: WholeTensor) -> LocalTensor:
    """Return a source for this rank's shard of the parameter `whole`."""
    return LocalTensor(name, whole, True, (), None)


def of_dtensors(service: Service, state: dict[str, Any]) -> Any:
    """Return `state` with a placeholder for each sharded DTensor. Other values stay as they are.

    `state` is the state dict of a model or an optimizer, after its hooks have run.
    """
    leaves = tree_leaves(state)
    split = list(filter(_is_split, leaves))
    if not split or not all(map(_is_understood, leaves)):
        return DECLINED

    def describe() -> list[LocalTensor]:
        return [
            local_tensor("A tensor", engines.whole_tensor(dtensor.detach())) for dtensor in split
        ]

    if (served := service.start(describe)) is None:
        return DECLINED
    if dist.get_rank() != 0:
        return {}
    # Each use of a tied tensor is gathered by itself, so each has a placeholder of its own.
    placeholders = iter(served)
    return tree_map(lambda leaf: next(placeholders) if _is_split(leaf) else leaf, state)


def _is_split(leaf: Any) -> bool:
    if not (isinstance(leaf, torch.Tensor) and is_dtensor(leaf)):
        return False
    placements = enumerate(leaf.placements)
    return any(
        not placement.is_replicate() and leaf.device_mesh.size(n) > 1 for n, placement in placements
    )


def _is_understood(leaf: Any) -> bool:
    """Return whether rank 0 can use `leaf` without a collective while the other ranks serve."""
    if isinstance(leaf, torch.Tensor) and is_dtensor(leaf):
        return not any(placement.is_partial() for placement in leaf.placements)
    return type(leaf) in (torch.Tensor, nn.Parameter) or not isinstance(leaf, torch.Tensor)


def of_fsdp1(service: Service, root: nn.Module) -> Any:
    """Return the state dict of `FULL_STATE_DICT` with `offload_to_cpu` and `rank0_only`."""
    modules = list(walk(root, every_name=True))
    if not all(saving_targets.has_plain_state_dict(module) for _, module in modules):
        return DECLINED
    wrappers = [module for _, module in modules if engines.named("fsdp1").is_wrapper(module)]
    if any(unit.sharding_strategy.name == "NO_SHARD" for unit in wrappers):  # type: ignore[union-attr]
        # Rank 0 may save an unsharded model alone, so a collective could hang.
        return DECLINED
    wholes = engines.whole_parameters(root)
    entries: dict[str, Any] = {}
    for prefix, module in modules:
        for name, value in (*wholes[module].items(), *_buffers_of(module)):
            key = saving_targets.fsdp1_key(join(prefix, name))
            if isinstance(value, torch.Tensor):
                entries[key] = saving_targets.fsdp1_saved_buffer(root, key, value)
            elif value is not None:
                entries[key] = value._replace(identity=key)  # FSDP1 clones each use of a tied one
        for name, scales in saving_targets.fsdp1_saved_scales(root, module).items():
            entries[saving_targets.fsdp1_key(join(prefix, name))] = scales
    if (state := _served(service, entries)) is not DECLINED:
        saving_targets.note_versions(state, modules)
    return state


def of_zero3(service: Service, engine: Any, exclude_frozen: bool) -> Any:
    """Return ZeRO-3's consolidated state dict on rank 0, and None on the other ranks.

    Like DeepSpeed, this calls no state-dict hook, and keeps ties.
    """
    if not engine.zero_optimization_partition_weights() or zero.has_own_model_parallelism(engine):
        return DECLINED
    if not all(map(zero.has_partition, engine.module.parameters())):
        return DECLINED
    entries = dict(_as_zero3_lists("", engine.module, exclude_frozen))
    state = _served(service, entries)
    return state if state is DECLINED or dist.get_rank() == 0 else None


def _as_zero3_lists(prefix: str, module: nn.Module, exclude_frozen: bool) -> Iterator[Any]:
    """Yield each key with its parameter or buffer, in the order of ZeRO-3's state dict."""
    for name, parameter in module.named_parameters(recurse=False):
        if parameter.requires_grad or not exclude_frozen:
            yield join(prefix, name), engines.whole_tensor(parameter)
    for name, buffer in module.named_buffers(recurse=False):
        if torch_module.is_persistent(module, name):
            yield join(prefix, name), buffer
    for name, child in module.named_children():
        yield from _as_zero3_lists(join(prefix, name), child, exclude_frozen)


def _buffers_of(module: nn.Module) -> Iterator[tuple[str, torch.Tensor | None]]:
    is_saved = functools.partial(torch_module.is_persistent, module)
    return (item for item in torch_module.buffers_of(module).items() if is_saved(item[0]))


def _served(service: Service, entries: dict[str, WholeTensor | torch.Tensor]) -> Any:
    """Start the service, and return `entries` with a placeholder for each parameter.

    Parameters with the same identity share a placeholder. Buffers are rank 0's own.
    """
    firsts: dict[Hashable, tuple[str, WholeTensor]] = {}
    for key, value in entries.items():
        if isinstance(value, WholeTensor):
            firsts.setdefault(value.identity, (key, value))
    if (
        served := service.start(lambda: [local_tensor(*named) for named in firsts.values()])
    ) is None:
        return DECLINED
    if dist.get_rank() != 0:
        return OrderedDict()
    placeholders = dict(zip(firsts, served, strict=True))
    return OrderedDict(
        (
            key,
            placeholders[entry.identity]
            if isinstance(entry, WholeTensor)
            else entry.detach().cpu(),
        )
        for key, entry in entries.items()
    )
