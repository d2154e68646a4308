"""Start-up and loading on a GPU, beside their peers. `python -m tests.gpu` runs these on ranks.

Every model is a bfloat16 Llama. The clock covers everything from the first constructor to filled
parameters on the device.
"""

import hashlib
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

import paraminit
from benchmarks.harness import MIB, resident
from paraminit import rng
from paraminit.ranks.dtensor import local
from paraminit.ranks.launcher import default_threads
from paraminit.tape.replay.upload import BUFFER_BYTES

DTYPE = torch.bfloat16
PLAYED_RANKS = 8
WHOLE, FSDP2, TP = "one GPU", "FSDP2", "tensor parallelism"
# Width, feed-forward width, heads, key-value heads, vocabulary.
LLAMAS = {"8B": (4096, 14_336, 32, 8, 128_256), "tiny": (128, 256, 8, 8, 512)}


class Job(NamedTuple):
    """With one real rank, sharded layouts are played as the first of `PLAYED_RANKS`."""

    size: str
    layers: int
    files: Path
    device: str = "cuda"
    layout: str = WHOLE

    @property
    def folder(self) -> Path:
        return self.files / f"{self.size}-{self.layers}"

    @property
    def warm_up(self) -> "Job":
        return self._replace(size="tiny", layers=1)

    def build(self) -> nn.Module:
        width, inner, heads, key_heads, vocabulary = LLAMAS[self.size]
        config = LlamaConfig(
            hidden_size=width,
            intermediate_size=inner,
            num_hidden_layers=self.layers,
            num_attention_heads=heads,
            num_key_value_heads=key_heads,
            vocab_size=vocabulary,
        )
        torch.manual_seed(0)
        return LlamaForCausalLM(config)

    def lazy(self) -> nn.Module:
        with paraminit.InitContext(lazy=True, dtype=DTYPE):
            return self.build()

    def empty(self) -> nn.Module:
        with torch.device("meta"):
            model = self.build().to(DTYPE)
        return self.split(model).to_empty(device=self.device)

    def split(self, model: Any) -> nn.Module:
        if self.layout == WHOLE:
            return model
        mesh = init_device_mesh(torch.device(self.device).type, (dist.get_world_size(),))
        if self.layout == FSDP2:
            for module in (*model.model.layers, model):
                fully_shard(module, mesh=mesh)
            return model
        plan = {  # that of transformers, whose releases differ on the embedding
            name: RowwiseParallel() if "rowwise" in style else ColwiseParallel()
            for name, style in model.tp_plan.items()
        }
        return parallelize_module(model, mesh, plan, src_data_rank=None)


def ours(job: Job, weights: Path | None = None) -> nn.Module:
    model = job.split(job.lazy())
    model.report = paraminit.materialize(model, device=job.device, weights=weights)
    return model


def ours_on_the_host(job: Job) -> nn.Module:
    return ours(job._replace(device="cpu"))


def ours_from_file(job: Job) -> nn.Module:
    return ours(job, job.folder)


def meta_init(job: Job) -> nn.Module:
    model = job.empty()
    model.init_weights()
    return model


def built_on_the_gpu(job: Job) -> nn.Module:
    return job.split(_on_the_gpu(job))


def ours_drawn_on_the_gpu(job: Job) -> nn.Module:
    with paraminit.InitContext(lazy=True):
        model = _on_the_gpu(job)
    paraminit.materialize(job.split(model))
    return model


def _on_the_gpu(job: Job) -> nn.Module:
    torch.set_default_dtype(DTYPE)  # the process ends with this measurement
    with torch.device(job.device):
        return job.build()


def from_pretrained(job: Job) -> nn.Module:
    how: dict[str, Any] = {"device_map": job.device}
    if job.layout != WHOLE:
        key = "fsdp_size" if job.layout == FSDP2 else "tp_size"
        how = {"distributed_config": {key: dist.get_world_size()}}
    return LlamaForCausalLM.from_pretrained(job.folder, dtype=DTYPE, **how)


def storage_reader(job: Job) -> nn.Module:
    model, reader = job.empty(), dcp.HuggingFaceStorageReader(str(job.folder))
    dcp.load(model.state_dict(), storage_reader=reader, no_dist=True)
    return model


class Case(NamedTuple):
    """Cases of one layout whose `values` are the same must give the same weights."""

    task: str
    layout: str
    name: str
    method: Callable[[Job], nn.Module]
    values: str | None = "the CPU's"


START_UP, LOADING = "start-up", "loading"
OURS, TRANSFORMERS, META = "paraminit", "`from_pretrained`", "meta init on the GPU"
# The most important come first, in case time runs out.
CASES = [
    Case(START_UP, FSDP2, OURS, ours),
    Case(START_UP, FSDP2, META, meta_init, None),
    Case(LOADING, TP, OURS, ours_from_file),
    Case(LOADING, TP, TRANSFORMERS, from_pretrained),
    Case(LOADING, FSDP2, OURS, ours_from_file),
    Case(LOADING, FSDP2, TRANSFORMERS, from_pretrained),
    Case(START_UP, WHOLE, OURS, ours),
    Case(START_UP, WHOLE, META, meta_init, None),
    Case(LOADING, WHOLE, OURS, ours_from_file),
    Case(LOADING, WHOLE, TRANSFORMERS, from_pretrained),
    Case(START_UP, TP, OURS, ours),
    Case(START_UP, TP, META, meta_init, None),
    Case(START_UP, FSDP2, "paraminit, left on the host", ours_on_the_host),
    Case(START_UP, FSDP2, "paraminit, drawn on the GPU", ours_drawn_on_the_gpu, "the GPU's"),
    Case(START_UP, FSDP2, "build on the GPU, then shard", built_on_the_gpu, "the GPU's"),
    Case(LOADING, FSDP2, "`HuggingFaceStorageReader`", storage_reader),
]


def measure(case: Case, job: Job) -> dict[str, Any]:
    """One rank's figures. A tiny model goes first, to get imports and kernel loading behind it."""
    job = job._replace(layout=case.layout)
    if job.layout != WHOLE and not dist.is_initialized():
        os.environ["WORLD_SIZE"] = str(PLAYED_RANKS)
        dist.init_process_group("fake", rank=0, world_size=PLAYED_RANKS)
    case.method(job.warm_up)
    before = resident("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    model, seconds = _timed(lambda: case.method(job))
    host = resident("VmHWM") - before
    peak = torch.accelerator.max_memory_allocated() / MIB if job.device != "cpu" else 0
    parts = {name: local(parameter).detach() for name, parameter in model.named_parameters()}
    return {
        "seconds": seconds,
        "materialize_seconds": model.report.seconds if hasattr(model, "report") else None,
        "shard_mib": sum(part.nbytes for part in parts.values()) / MIB,
        "gpu_peak_mib": peak,
        "host_peak_mib": host,
        "digest": _digest(parts),
    }


def _timed(work: Callable[[], Any]) -> tuple[Any, float]:
    """The ranks start together, since they compete for the cores and the host's memory."""

    def wait() -> None:
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()

    if dist.is_initialized():
        dist.barrier()
    wait()
    began = time.perf_counter()
    result = work()
    wait()
    return result, time.perf_counter() - began


def _digest(parts: dict[str, torch.Tensor]) -> str:
    """Of the sums of each row's bits, which the device finds far sooner than a download ends."""
    digest = hashlib.sha1()
    for _, part in sorted(parts.items()):
        rows = part.view(torch.int16).reshape(-1, part.shape[-1])
        for some in rows.split(4096):
            digest.update(some.sum(1).cpu().numpy().data)
    return digest.hexdigest()


def write_files(job: Job) -> None:
    for each in (job.warm_up, job):
        paraminit.save(each.lazy(), each.folder)


def copy_rate(job: Job) -> float:
    """GB/s of a plain pinned copy."""
    host = torch.zeros(_probe_bytes(job), dtype=torch.uint8, pin_memory=True)
    device = host.to(job.device)
    seconds = min(_timed(lambda: device.copy_(host, non_blocking=True))[1] for _ in range(3))
    return host.nbytes / seconds / 1e9


def draw_rate(job: Job) -> float:
    """GB/s at which this rank's threads draw float32 normals into bfloat16 buffers."""
    draw = rng.Draw("normal", torch.float32, 1 << 40, (0.0, 0.02))
    position = rng.skip(torch.Generator().manual_seed(0), draw)
    return _fill_rate(job, lambda index, out: rng.fill(draw, position, index * len(out), out))


def read_rate(job: Job) -> float:
    """GB/s at which they read the page cache."""
    path = max(job.folder.glob("*.safetensors"), key=os.path.getsize)
    size = min(path.stat().st_size, BUFFER_BYTES)
    places = path.stat().st_size // size
    with open(path, "rb") as file:

        def read(index: int, out: torch.Tensor) -> None:
            os.preadv(file.fileno(), [out.view(torch.uint8).numpy()], index % places * size)

        return _fill_rate(job, read, size - size % DTYPE.itemsize)


def _fill_rate(job: Job, fill: Callable[[int, Any], None], size: int = BUFFER_BYTES) -> float:
    threads = default_threads()
    buffers = torch.zeros(threads, size // DTYPE.itemsize, dtype=DTYPE)
    trips = max(4 * _probe_bytes(job) // buffers.nbytes, 1)

    def work(thread: int) -> None:
        for trip in range(trips):
            fill(trip * threads + thread, buffers[thread])

    with ThreadPoolExecutor(threads) as pool:
        seconds = min(_timed(lambda: list(pool.map(work, range(threads))))[1] for _ in range(2))
    return trips * buffers.nbytes / seconds / 1e9


def _probe_bytes(job: Job) -> int:
    return (8 if job.size == "tiny" else 1024) * MIB


def describe() -> dict[str, Any]:
    """This also compiles the fill kernel, which happens once on a machine."""
    return {
        "gpu": torch.cuda.get_device_name(),
        "gpus": torch.accelerator.device_count(),
        "cores": len(os.sched_getaffinity(0)),
        "kernel": rng.kernel_status().name,
    }
