"""This process's place in the job: its device, its process group and its share of the data."""

import dataclasses
import os
import sys
from argparse import Namespace

import torch
import torch.distributed as dist


@dataclasses.dataclass(frozen=True)
class Job:
    """Each run of `tensor_parallel` neighbouring ranks sees the same data."""

    device: torch.device
    tensor_parallel: int

    @property
    def data_ranks(self) -> int:
        return -(-dist.get_world_size() // self.tensor_parallel)

    @property
    def data_rank(self) -> int:
        return dist.get_rank() // self.tensor_parallel

    def mean(self, value: torch.Tensor) -> float:
        total = value.detach().float().clone()
        dist.all_reduce(total)
        return total.item() / dist.get_world_size()

    def say(self, message: str) -> None:
        if dist.get_rank() == 0:
            print(message, flush=True)


def join_job(options: Namespace) -> Job | None:
    """Start the process group. Returns None on a rank that has no GPU left for it."""
    if "RANK" not in os.environ:
        sys.exit("Start train.py with a launcher: torchrun --standalone --nproc-per-node 2 ...")
    gpus = count_gpus()
    if not _fit_ranks_to(gpus):
        return None
    device = _select_device(gpus)
    backend = dist.get_default_backend_for_device(device)
    # Checkpoints and offloaded shards are exchanged on the host.
    dist.init_process_group(f"cpu:gloo,{device.type}:{backend}" if gpus else backend)
    job = Job(device, options.recipe.sharding.tensor_parallel * _autotp_size(options))
    if options.batch_size < job.data_ranks:
        sys.exit(f"--batch-size {options.batch_size} is less than the {job.data_ranks} data ranks.")
    return job


def _autotp_size(options: Namespace) -> int:
    """How many ranks DeepSpeed splits each layer over."""
    config = options.deepspeed if options.engine == "deepspeed" else {}
    size = (config.get("tensor_parallel") or {}).get("autotp_size") or 1
    if type(size) is not int or dist.get_world_size() % size:
        sys.exit(f"autotp_size {size} does not divide the {dist.get_world_size()} rank(s).")
    return size


def count_gpus() -> int:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    has_collectives = accelerator is not None and accelerator.type != "mps"
    return torch.accelerator.device_count() if has_collectives else 0


def _fit_ranks_to(gpus: int) -> bool:
    """NCCL refuses two ranks on one GPU, so a job on one node shrinks. Whether this rank stays."""
    rank, here = int(os.environ["RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if not 0 < gpus < here:
        return True
    problem = f"This node has {gpus} GPU(s) for {here} ranks."
    if here != int(os.environ["WORLD_SIZE"]):
        sys.exit(f"{problem} Start one rank for each GPU.")
    if rank == 0:
        print(f"{problem} Going on with {gpus}.", flush=True)
    os.environ.update(WORLD_SIZE=str(gpus), LOCAL_WORLD_SIZE=str(gpus))
    return rank < gpus


def _select_device(gpus: int) -> torch.device:
    if not gpus:
        return torch.device("cpu")
    index = int(os.environ["LOCAL_RANK"]) if gpus > 1 else 0
    torch.accelerator.set_device_index(index)
    return torch.device(torch.accelerator.current_accelerator().type, index)
