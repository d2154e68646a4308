"""Choose the device that a rank uses.

An explicit index wins; then the device that the user has selected; then `LOCAL_RANK`. As for
torch's `DeviceMesh`, the current device counts as selected once the accelerator has "started",
which means that torch has initialized CUDA or the like in this process.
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
    """Return the type of accelerator that this process can use, such as "cuda", or None."""
    device = torch.accelerator.current_accelerator(check_available=True)
    return None if device is None else device.type


def resolve_device(device: DeviceLike) -> torch.device:
    """Return an existing device with its index, without initializing or selecting any device."""
    named = _named(device)
    if named.type == "cpu" or named.index is not None:
        return named
    count = torch.accelerator.device_count()
    # A launcher may show each rank only one device, whatever the rank's `LOCAL_RANK`.
    if count == 1:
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
    """Resolve `device` for a caller that will put tensors there.

    If no index was given, this also makes the accelerator start on this rank's device.
    """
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
    """Return the device that this rank trains on, and make it the current device.

    If `device` has no index, the first of these wins: the process group's `device_id`, a selected
    device other than 0, the device of `model`, and the choice of `use_device`. A job whose group
    has only gloo uses the CPU, unless `device` or `model` says otherwise.
    """
    named = _named("auto" if device is None else device)
    model_device = None if model is None else device_of(model)
    if named.type == "cpu" or (
        device in (None, "auto") and not model_device and _is_host_job(named.type)
    ):
        return CPU
    if named.index is None:
        is_selected = torch_device.has_started(named.type) and resolve_device(named).index != 0
        # Device 0 is current by default, so it does not override the model's device.
        named = _bound_device() or (None if is_selected else model_device) or use_device(named)
    if torch.accelerator.device_count() > 1:
        torch.accelerator.set_device_index(named)
    return named


def device_of(model: nn.Module) -> torch.device | None:
    """Return the first accelerator that a parameter or buffer of `model` is on or bound for."""
    kind = accelerator()
    devices = (holding.tensor.device for holding in registered(walk(model))) if kind else ()
    return next((device for device in devices if device.type == kind), None)


def collective_device(group: dist.ProcessGroup) -> torch.device:
    """Return the device for `group`'s collectives: the CPU if possible, which NCCL refuses."""
    kinds = _kinds_of(group)
    return CPU if "cpu" in kinds else group.bound_device_id or use_device(kinds[0])


def current(device: torch.device | None) -> contextlib.AbstractContextManager[object]:
    """Make `device` the current device for a `with` block, if it is an accelerator."""
    if device is None or device.type == "cpu" or torch.accelerator.device_count() < 2:
        return contextlib.nullcontext()
    return torch.accelerator.device_index(device.index)


def _named(device: DeviceLike) -> torch.device:
    """Parse `device` without choosing an index. Raise if this process has no such device."""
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
    """Return the `device_id` that `init_process_group` was given, if any."""
    return dist.group.WORLD.bound_device_id if dist.group.WORLD else None


def _kinds_of(group: dist.ProcessGroup | None) -> list[str]:
    """Return the device types that `group` has a backend for."""
    return [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]


def _is_host_job(kind: str) -> bool:
    """Return whether the default group is gloo alone, or has no backend for the device `kind`."""
    return dist.is_initialized() and (dist.get_backend() == "gloo" or kind not in _kinds_of(None))


@functools.cache  # so that the warning is logged only once
def _note_first_device(device: torch.device) -> None:
    logger.warning(
        f"LOCAL_RANK is {_local_rank()}, but this process has already started on {device}, and "
        "stays there. If you did not choose that, call torch.accelerator.set_device_index("
        "LOCAL_RANK) at the top of the script."
    )
