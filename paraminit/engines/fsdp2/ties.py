"""Restore the ties between parameters that were broken when a lazy model was distributed.

The tape shows which shards were cut from one tensor, and so which parameters were tied.
"""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import nn

from paraminit import tape
from paraminit._compat.torch_dist import tie_in_fsdp2
from paraminit._compat.torch_module import parameters_of
from paraminit.ranks.dtensor import is_dtensor, local


class _Use(NamedTuple):
    """One place where a module has a parameter."""

    name: str
    module: nn.Module
    key: str
    parameter: nn.Parameter


def retie(modules: Iterable[tuple[str, nn.Module]], undo: contextlib.ExitStack) -> list[str]:
    """Restore the ties that `parallelize_module` broke. Return a warning for each lost tie."""
    modules = list(modules)
    warnings = []
    for first, *others in _cut_from_one_tensor(modules):
        obstacles: dict[int, str | None] = {}
        for use in others:
            if use.parameter is first.parameter:
                continue
            if id(use.parameter) not in obstacles:
                obstacles[id(use.parameter)] = _join(first.parameter, use.parameter, modules, undo)
            if obstacle := obstacles[id(use.parameter)]:
                warnings.append(
                    f"{first.name} and {use.name} were tied, but will now be trained apart: "
                    f"{obstacle}"
                )
            else:
                undo.callback(setattr, use.module, use.key, use.parameter)
                setattr(use.module, use.key, first.parameter)
    return warnings


def _cut_from_one_tensor(modules: list[tuple[str, nn.Module]]) -> list[list[_Use]]:
    """Group the lazy parameters by the tensor that they came from. Keep groups with a DTensor."""
    if not any(is_dtensor(p) for _, module in modules for p in parameters_of(module).values()):
        return []
    groups: dict[object, list[_Use]] = {}
    for prefix, module in modules:
        for key, parameter in parameters_of(module).items():
            if parameter is not None and tape.is_pending(local(parameter)):
                storage, numel = tape.storage_of(local(parameter))
                if numel == parameter.numel():  # else they may be two parts of one buffer
                    use = _Use(f"{prefix}.{key}".lstrip("."), module, key, parameter)
                    groups.setdefault((storage, use.parameter.stride()), []).append(use)
    return [uses for uses in groups.values() if any(is_dtensor(use.parameter) for use in uses)]


def _join(
    first: torch.Tensor,
    second: torch.Tensor,
    modules: list[tuple[str, nn.Module]],
    undo: contextlib.ExitStack,
) -> str | None:
    """Prepare for `first` to replace `second`. Return None, or the reason why it cannot."""
    from torch.distributed.fsdp import FSDPModule

    if _layout(first) != _layout(second):
        return (
            f"one is {_in_words(first)} and the other {_in_words(second)}. Give both the same "
            "layout, as RowwiseParallel on an embedding and ColwiseParallel on its head do."
        )
    wrappers = [module for _, module in modules if isinstance(module, FSDPModule)]
    if wrappers and not any(tie_in_fsdp2(wrapper, first, second, undo) for wrapper in wrappers):
        return (
            "FSDP2 gathers them in two groups. Pass both of their modules to one fully_shard call, "
            "or leave both to the root."
        )
    return None


def _layout(tensor: torch.Tensor) -> object:
    return (tensor.device_mesh, tensor.placements) if is_dtensor(tensor) else None


def _in_words(tensor: torch.Tensor) -> str:
    return f"placed as {tensor.placements}" if is_dtensor(tensor) else "not distributed"
