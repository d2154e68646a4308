"""The state dicts that FSDP2, FSDP1 and ZeRO-3 gather on rank 0, with placeholders as values.

Each function is a collective, and returns on the other ranks only when the `Service` has ended.
It returns `DECLINED` on all ranks if the engine's own code has to gather.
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


def hold(name: str, whole: WholeTensor) -> LocalTensor:
    return LocalTensor(name, whole, True, (), None)


def of_dtensors(service: Service, state: dict[str, Any]) -> Any:
    """`state` is a model's or an optimizer's, after its hooks. Other values stay as they are."""
    leaves = tree_leaves(state)
    split = list(filter(_is_split, leaves))
    if not split or not all(map(_is_understood, leaves)):
        return DECLINED

    def describe() -> list[LocalTensor]:
        return [hold("A tensor", engines.whole_tensor(each.detach())) for each in split]

    if (found := service.start(describe)) is None:
        return DECLINED
    if dist.get_rank() != 0:
        return {}
    # Each use of a tied tensor is gathered by itself, so each has a placeholder of its own.
    placeholders = iter(found)
    return tree_map(lambda leaf: next(placeholders) if _is_split(leaf) else leaf, state)


def _is_split(leaf: Any) -> bool:
    if not (isinstance(leaf, torch.Tensor) and is_dtensor(leaf)):
        return False
    placements = enumerate(leaf.placements)
    return any(not each.is_replicate() and leaf.device_mesh.size(n) > 1 for n, each in placements)


def _is_understood(leaf: Any) -> bool:
    """Anything else might need a collective while the other ranks serve."""
    if isinstance(leaf, torch.Tensor) and is_dtensor(leaf):
        return not any(each.is_partial() for each in leaf.placements)
    return type(leaf) in (torch.Tensor, nn.Parameter) or not isinstance(leaf, torch.Tensor)


def of_fsdp1(service: Service, root: nn.Module) -> Any:
    """As `FULL_STATE_DICT` with `offload_to_cpu` and `rank0_only` gives it."""
    modules = list(walk(root, every_name=True))
    if not all(saving_targets.has_plain_state_dict(module) for _, module in modules):
        return DECLINED
    wrappers = [module for _, module in modules if engines.named("fsdp1").is_wrapper(module)]
    if any(each.sharding_strategy.name == "NO_SHARD" for each in wrappers):  # type: ignore[union-attr]
        return DECLINED  # one rank may save such a model alone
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
    """DeepSpeed calls no state-dict hook, keeps ties, and gives the other ranks None."""
    if not engine.zero_optimization_partition_weights() or zero.has_own_model_parallelism(engine):
        return DECLINED
    if not all(map(zero.has_partition, engine.module.parameters())):
        return DECLINED
    entries = dict(_as_zero3_lists("", engine.module, exclude_frozen))
    state = _served(service, entries)
    return state if state is DECLINED or dist.get_rank() == 0 else None


def _as_zero3_lists(prefix: str, module: nn.Module, exclude_frozen: bool) -> Iterator[Any]:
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
    return (each for each in torch_module.buffers_of(module).items() if is_saved(each[0]))


def _served(service: Service, entries: dict[str, WholeTensor | torch.Tensor]) -> Any:
    """Parameters of one identity share a placeholder. Buffers are rank 0's own."""
    firsts: dict[Hashable, tuple[str, WholeTensor]] = {}
    for key, value in entries.items():
        if isinstance(value, WholeTensor):
            firsts.setdefault(value.identity, (key, value))
    if (found := service.start(lambda: [hold(*each) for each in firsts.values()])) is None:
        return DECLINED
    if dist.get_rank() != 0:
        return OrderedDict()
    placeholders = dict(zip(firsts, found, strict=True))
    return OrderedDict(
        (key, placeholders[each.identity] if isinstance(each, WholeTensor) else each.detach().cpu())
        for key, each in entries.items()
    )
