"""This process's place in the job: its process group and its share of the cores."""

import os

import torch
import torch.distributed as dist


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
    """Return this process's global rank, even before the process group has started."""
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


def default_threads() -> int:
    """Return this rank's share of the node's usable cores.

    torch's own thread count is no guide, since torchrun sets it to 1.
    """
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    ranks = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1
    return max(cores // int(ranks), 1)
