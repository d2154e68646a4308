"""FSDP1's flat shards: have it lay them out over stand-ins, and say what belongs in each."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from paraminit.engines import _private, launcher, peers


class Run(NamedTuple):
    """This rank's part of one flattened parameter."""

    names: list[tuple[nn.Module, str]]
    """Each module that holds it, and under which key."""
    shape: torch.Size
    start: int
    values: torch.Tensor
    group: dist.ProcessGroup | None
    """The ranks that hold the rest."""


def compute_device(device_id: launcher.DeviceLike | None) -> torch.device:
    return launcher.job_device() if device_id is None else launcher.resolve_device(device_id)


def groups_in(options: dict[str, Any]) -> list[dist.ProcessGroup]:
    """The groups that FSDP1 will shard and replicate over."""
    if options.get("device_mesh") is not None:
        return peers.groups_of(options["device_mesh"])
    given = options.get("process_group") or peers.world()
    groups = list(given) if isinstance(given, tuple) else [given]
    for group in groups:
        peers.check_group(group)
    return groups


def ignored_in(options: dict[str, Any]) -> set[int]:
    """The ids of the parameters that FSDP1 will leave alone."""
    given = [*(options.get("ignored_modules") or ()), *(options.get("ignored_states") or ())]
    found = (item.parameters() if isinstance(item, nn.Module) else [item] for item in given)
    return {id(parameter) for parameters in found for parameter in parameters}


def stand_ins(parameters: list[torch.Tensor], device: torch.device) -> list[nn.Parameter]:
    """Parameters of the same shapes that share one stretch of memory, which nothing writes."""
    scratch = torch.empty(
        max((p.numel() * p.element_size() for p in parameters), default=0),
        dtype=torch.uint8,
        device=device,
    )
    views = (
        scratch[: p.numel() * p.element_size()].view(p.dtype).view(p.shape) for p in parameters
    )
    return [
        nn.Parameter(view.data, parameter.requires_grad)
        for view, parameter in zip(views, parameters, strict=True)
    ]


def restore_on(undo: contextlib.ExitStack, modules: list[nn.Module]) -> None:
    """Wrapping takes parameters off modules, swaps their children and adds hooks."""
    for module in modules:
        state = vars(module)
        for table in (state, *(value for value in state.values() if isinstance(value, dict))):
            undo.callback(_restore, table, dict(table))


def _restore(table: dict[Any, Any], contents: dict[Any, Any]) -> None:
    if list(table) != list(contents):
        table.clear()
    table.update(contents)


def runs_of(wrapper: nn.Module) -> Iterator[Run]:
    """What one wrapper, without those inside it, holds on this rank."""
    for names, shape, start, values, group in _private.flat_parameter_parts(wrapper):
        yield Run(names, shape, start, values, group)
