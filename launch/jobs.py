"""This process's place in the job: its device, its process group and its meshes."""

import dataclasses
import os
import sys
from argparse import Namespace

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh


@dataclasses.dataclass(frozen=True)
class Job:
    """The ranks of a `tensor_mesh` see the same data, and those of a `data_mesh` share it out."""

    device: torch.device
    data_mesh: DeviceMesh
    tensor_mesh: DeviceMesh | None = None

    @property
    def data_ranks(self) -> int:
        return self.data_mesh.size()

    @property
    def data_rank(self) -> int:
        return self.data_mesh.mesh.flatten().tolist().index(dist.get_rank())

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
    job = _lay_out(device, options)
    if options.batch_size < job.data_ranks:
        sys.exit(f"--batch-size {options.batch_size} is less than the {job.data_ranks} data ranks.")
    return job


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


def _lay_out(device: torch.device, options: Namespace) -> Job:
    """The last dimension joins neighbouring ranks, so its heavy traffic stays within a node."""
    if options.engine == "hsdp":
        shape = _split_ranks(options.replicas or 2, "--replicas")
        return Job(device, init_device_mesh(device.type, shape, mesh_dim_names=("copy", "shard")))
    if options.engine == "fsdp2-tp":
        shape = _split_ranks(options.tp or 2, "--tp")[::-1]
        mesh = init_device_mesh(device.type, shape, mesh_dim_names=("shard", "tensor"))
        return Job(device, mesh["shard"], mesh["tensor"])
    return Job(device, init_device_mesh(device.type, (dist.get_world_size(),)))


def _split_ranks(size: int, flag: str) -> tuple[int, int]:
    if dist.get_world_size() % size:
        sys.exit(f"{flag} {size} does not divide the {dist.get_world_size()} rank(s).")
    return size, dist.get_world_size() // size
