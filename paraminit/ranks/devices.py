"""Which device a rank uses.

An explicit index wins; then the device that the user has selected; then `LOCAL_RANK`. As for
torch's `DeviceMesh`, the current device counts as selected once the accelerator has started.
"""

import contextlib
import functools
import logging
import os

import torch
import torch.distributed as dist
from torch import nn

from paraminit._compat import torch_device
from paraminit.modules.holdings import registered, walk

DeviceLike = torch.device | str | int
CPU = torch.device("cpu")
logger = logging.getLogger("paraminit")


def accelerator() -> str | None:
    """The kind of accelerator that this process can use."""
    found = torch.accelerator.current_accelerator(check_available=True)
    return None if found is None else found.type


def resolve_device(device: DeviceLike) -> torch.device:
    """A device that exists, with its index. Asking neither starts nor selects anything."""
    named = _named(device)
    if named.type == "cpu" or named.index is not None:
        return named
    count = torch.accelerator.device_count()
    if count == 1:  # a launcher that shows each rank one device still numbers the ranks from 0
        return torch.device(named.type, 0)
    if torch_device.has_started(named.type):
        return torch.device(named.type, torch.accelerator.current_device_index())
    if _local_rank() >= count:
        raise ValueError(
            f"LOCAL_RANK is {_local_rank()}, but this node has {count} {named.type} devices. "
            f"Start at most {count} ranks on it."
        )
    return torch.device(named.type, _local_rank())


def use_device(device: DeviceLike) -> torch.device:
    """`resolve_device`, for a caller that will put tensors there."""
    resolved = resolve_device(device)
    if resolved.type != "cpu" and _named(device).index is None:
        default_to_local_rank()
        if resolved.index == 0 != _local_rank() and torch.accelerator.device_count() > 1:
            _note_first_device(resolved)
    return resolved


def default_to_local_rank() -> None:
    """Have the accelerator start on this rank's device. A later `set_device` still wins."""
    kind, index = accelerator(), _local_rank()
    if kind and 0 < index < torch.accelerator.device_count() and not torch_device.has_started(kind):
        torch_device.on_start(kind, functools.partial(torch.accelerator.set_device_index, index))


def job_device(device: DeviceLike | None = None, model: nn.Module | None = None) -> torch.device:
    """The device that this rank trains on, which is made the current one.

    With no index in `device`, that of the process group or of `model` counts as explicit. A job
    whose group has only gloo has chosen the CPU, unless `device` or `model` says otherwise.
    """
    named = _named("auto" if device is None else device)
    home = None if model is None else device_of(model)
    if named.type == "cpu" or (device in (None, "auto") and not home and _is_host_job(named.type)):
        return CPU
    if named.index is None:
        is_selected = torch_device.has_started(named.type) and resolve_device(named).index != 0
        # Device 0 is current without anyone's choosing it, so there the model knows better.
        named = _bound_device() or (None if is_selected else home) or use_device(named)
    if torch.accelerator.device_count() > 1:
        torch.accelerator.set_device_index(named)
    return named


def device_of(model: nn.Module) -> torch.device | None:
    """The first accelerator that a parameter or buffer of `model` is on, or is bound for."""
    kind = accelerator()
    devices = (held.tensor.device for held in registered(walk(model))) if kind else ()
    return next((device for device in devices if device.type == kind), None)


def collective_device(group: dist.ProcessGroup) -> torch.device:
    """Where a tensor must be for `group` to send it: the host if possible, which NCCL refuses."""
    kinds = _kinds_of(group)
    return CPU if "cpu" in kinds else group.bound_device_id or use_device(kinds[0])


def current(device: torch.device | None) -> contextlib.AbstractContextManager[object]:
    """A block in which `device` is the current one, if it is an accelerator."""
    if device is None or device.type == "cpu" or torch.accelerator.device_count() < 2:
        return contextlib.nullcontext()
    return torch.accelerator.device_index(device.index)


def _named(device: DeviceLike) -> torch.device:
    """The device as it was given, if there is such a one."""
    try:
        named = torch.device((accelerator() or "cpu") if device == "auto" else device)
    except (RuntimeError, TypeError):
        raise ValueError(
            f"device={device!r} is not a device. Use 'auto', 'cpu', 'cuda', 'cuda:0' or the like."
        ) from None
    if named.type == "cpu":
        return CPU
    if named.type == "meta":
        raise ValueError(
            "device='meta' can hold no values. To allocate nothing for now, use "
            "InitContext(lazy=True), outside any torch.device('meta') block."
        )
    count = torch.accelerator.device_count() if accelerator() == named.type else 0
    if (named.index or 0) >= count:
        raise ValueError(
            f"device={str(named)!r} is not available: this process sees {count} "
            f"{named.type} device(s). Use device='auto' to take what there is."
        )
    return named


def _local_rank() -> int:
    return max(int(os.environ.get("LOCAL_RANK") or 0), 0)


def _bound_device() -> torch.device | None:
    """What `init_process_group` was given as `device_id`."""
    return dist.group.WORLD.bound_device_id if dist.group.WORLD else None


def _kinds_of(group: dist.ProcessGroup | None) -> list[str]:
    return [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]


def _is_host_job(kind: str) -> bool:
    return dist.is_initialized() and (dist.get_backend() == "gloo" or kind not in _kinds_of(None))


@functools.cache  # once
def _note_first_device(device: torch.device) -> None:
    logger.warning(
        f"LOCAL_RANK is {_local_rank()}, but this process has already started on {device}, and "
        "stays there. If you did not choose that, call torch.accelerator.set_device_index("
        "LOCAL_RANK) at the top of the script."
    )
