"""Load a 1.24B Llama on two ranks from storage that is slower than the page cache.

python -m benchmarks.storage [cold] [latency] [--repeats N] [--size 1.24B]

cold: the file is evicted from the page cache before each run. The methods take turns, since a
disk's speed drifts. runai-model-streamer is measured if it is installed.

latency: the file is cached, and each of paraminit's reads sleeps 5 ms first, as on shared storage.
"""

import argparse
import importlib.util
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import paraminit
from benchmarks import pretrained, weights
from benchmarks.harness import Run, measure, table
from benchmarks.models import LLAMAS, Build, llama
from benchmarks.weights import FILE, Work
from paraminit import rng

RANKS = 2
DTYPE = torch.bfloat16
LATENCY = 0.005
_READ_BYTES = 16 << 20
Method = Callable[[Build, Path], Work]


def plain_read(build: Build, folder: Path) -> Work:
    """Each rank reads its half of the file in order, into the kind of memory that shards get."""
    size = (folder / FILE).stat().st_size // RANKS

    def work() -> nn.Module:
        values = torch.empty(0, dtype=torch.uint8).set_(rng.allocate(size))
        with open(folder / FILE, "rb", buffering=0) as file:
            file.seek(dist.get_rank() * size)
            for part in values.split(_READ_BYTES):
                assert file.readinto(part.numpy()) == len(part)
        return nn.ParameterList([nn.Parameter(values, requires_grad=False)])

    return work


def ours(build: Build, folder: Path) -> Work:
    return weights.ours(build, folder, DTYPE)


def ours_from_pretrained(build: Build, folder: Path) -> Work:
    return _pretrained(pretrained.ours, folder)


def transformers_sharded(build: Build, folder: Path) -> Work:
    return _pretrained(pretrained.theirs, folder)


def _pretrained(load: Callable[..., nn.Module], folder: Path) -> Work:
    work = pretrained.loading(load, folder, folder / "small", DTYPE, None)
    return lambda: work().model


def streamer(build: Build, folder: Path) -> Work:
    """It gives whole tensors, of which each rank keeps its rows."""
    from runai_model_streamer import SafetensorsStreamer

    model = weights.meta_shards(build, DTYPE)

    def work() -> nn.Module:
        state = model.to_empty(device="cpu").state_dict()
        with SafetensorsStreamer() as stream:
            stream.stream_file(str(folder / FILE))
            for name, tensor in stream.get_tensors():
                state[name].to_local().copy_(tensor.chunk(RANKS)[dist.get_rank()])
        return model.model

    return work


def evicted(method: Method, build: Build, folder: Path) -> Work:
    work = method(build, folder)
    with open(folder / FILE, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return work


def cold(build: Build, folder: Path, repeats: int) -> str:
    methods: dict[str, Method] = {
        "A plain read of the same bytes": plain_read,
        "paraminit, `weights=`": ours,
        "paraminit, `from_pretrained` in a block": ours_from_pretrained,
        "transformers' sharded `from_pretrained`": transformers_sharded,
    }
    if importlib.util.find_spec("runai_model_streamer"):
        methods["runai-model-streamer"] = streamer
    runs: dict[str, list[Run]] = {name: [] for name in methods}
    for _ in range(repeats):
        for name, method in methods.items():
            runs[name].append(_measure(evicted, method, build, folder))
    plain, *loads = runs.values()
    assert len({run.digest for each in loads for run in each}) == 1, "they loaded different values"
    rows = [
        [name, _span(each), f"{_median(each) / _median(plain):.2f}×", f"{each[0].peak:,.0f}"]
        for name, each in runs.items()
    ]
    return table(["Method", "Cold, s", "Against a plain read", "Peak MiB"], rows)


def tensor_parallel(build: Build, folder: Path) -> Work:
    """Each rank owns some columns of the row-wise layers."""
    with paraminit.InitContext(lazy=True, dtype=DTYPE):
        model: Any = build()
    mesh = init_device_mesh("cpu", (RANKS,))
    plan = {
        "self_attn.[qkv]_proj": ColwiseParallel(),
        "self_attn.o_proj": RowwiseParallel(),
        "mlp.[gu]*_proj": ColwiseParallel(),
        "mlp.down_proj": RowwiseParallel(),
    }
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)

    def work() -> nn.Module:
        paraminit.materialize(model, weights=folder, threads=1, strict=True)
        return model

    return work


def as_float32(build: Build, folder: Path) -> Work:
    return weights.ours(build, folder, torch.float32)


def delayed(method: Method, build: Build, folder: Path) -> Work:
    work, preadv = method(build, folder), os.preadv

    def slow_preadv(*args: Any) -> int:
        time.sleep(LATENCY)
        return preadv(*args)

    os.preadv = slow_preadv  # the process ends with the run
    return work


def latency(build: Build, folder: Path, repeats: int) -> str:
    layouts = {"FSDP2": ours, "FSDP2, cast to float32": as_float32, "Tensor": tensor_parallel}
    rows = []
    for name, method in layouts.items():
        _measure(method, build, folder)  # which caches the file
        near = [_measure(method, build, folder) for _ in range(repeats)]
        far = [_measure(delayed, method, build, folder) for _ in range(repeats)]
        assert len({run.digest for run in near + far}) == 1, "they loaded different values"
        rows.append([name, _span(near), _span(far)])
    return table(["Parallelism", "Warm, s", "With 5 ms a read, s"], rows)


def _measure(method: Callable[..., Work], *args: Any) -> Run:
    """Memory that a virtual machine has handed back to its host is fetched before the clock."""
    touch = 2 * (args[-1] / FILE).stat().st_size / 2**20
    return measure(method, *args, ranks=RANKS, start=pretrained.START, touch=touch)


def _median(runs: list[Run]) -> float:
    return statistics.median(run.seconds for run in runs)


def _span(runs: list[Run]) -> str:
    return f"{_median(runs):.2f} ({min(runs).seconds:.2f} to {max(runs).seconds:.2f})"


def main() -> None:
    parts = {"cold": cold, "latency": latency}
    parser = argparse.ArgumentParser("python -m benchmarks.storage", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="{cold,latency}")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--size", choices=LLAMAS, default="1.24B")
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"there is no part {unknown.pop()}")
    pretrained.preload()
    build = llama(options.size)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        weights.in_new_process(weights.save, build, folder)
        pretrained.shrunk(build)().save_pretrained(folder / "small")
        for part in options.parts or parts:
            print(f"\n{parts[part](build, folder, options.repeats)}", flush=True)


if __name__ == "__main__":
    main()
