"""This process's place in the job: its device, its process group and its share of the cores."""

import os

import torch
import torch.distributed as dist

DeviceLike = torch.device | str | int


def resolve_device(device: DeviceLike) -> torch.device:
    """A device that exists, with its index. `"auto"` also makes it the current one."""
    if isinstance(device, str) and device == "auto":
        return select_device()
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(
            f"device={device!r} is not a device. Use 'auto', 'cpu', 'cuda', 'cuda:0' or the like."
        ) from None
    if resolved.type == "cpu":
        return torch.device("cpu")
    if resolved.type == "meta":
        raise ValueError(
            "device='meta' can hold no values. To allocate nothing for now, use "
            "InitContext(lazy=True), outside any torch.device('meta') block."
        )
    accelerator = _accelerator()
    count = torch.accelerator.device_count() if accelerator == resolved.type else 0
    if (resolved.index or 0) >= count:
        raise ValueError(
            f"device={str(resolved)!r} is not available: this process sees {count} "
            f"{resolved.type} device(s). Use device='auto' to take what there is."
        )
    if resolved.index is None:
        return torch.device(resolved.type, torch.accelerator.current_device_index())
    return resolved


def select_device() -> torch.device:
    """This rank's accelerator, made current, or else the CPU."""
    accelerator = _accelerator()
    if accelerator is None:
        return torch.device("cpu")
    # A launcher that shows each rank one device still numbers the ranks from 0.
    if "LOCAL_RANK" in os.environ and (count := torch.accelerator.device_count()) > 1:
        local_rank = int(os.environ["LOCAL_RANK"])
        if local_rank >= count:
            raise ValueError(
                f"LOCAL_RANK is {local_rank}, but this node has {count} {accelerator} devices. "
                f"Start at most {count} ranks on it."
            )
        torch.accelerator.set_device_index(local_rank)
    return torch.device(accelerator, torch.accelerator.current_device_index())


def job_device() -> torch.device:
    """Like `select_device`, but a job that chose gloo alone has chosen the CPU."""
    on_host = dist.is_initialized() and dist.get_backend() == "gloo"
    return torch.device("cpu") if on_host else select_device()


def ensure_process_group(device: torch.device) -> None:
    """Join the launcher's job, or start a world of one in a plain process."""
    if dist.is_initialized():
        return
    backend = dist.get_default_backend_for_device(device)
    if device.type != "cpu":
        backend = f"cpu:gloo,{device.type}:{backend}"  # offloaded shards live on the host
    if "RANK" in os.environ:
        dist.init_process_group(backend)
        return
    for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"):
        if int(os.environ.get(name, 1)) > 1:
            raise RuntimeError(
                f"{name} says that this is one of {os.environ[name]} processes, but RANK is not "
                "set, so each would keep the whole model. Launch with torchrun, or call "
                "torch.distributed.init_process_group first."
            )
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


def default_threads() -> int:
    """The usable cores, shared among this node's ranks. torchrun sets torch's own count to 1."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    ranks = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1
    return max(cores // int(ranks), 1)


def _accelerator() -> str | None:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return None if accelerator is None else accelerator.type
