"""Load a 1.24B Llama into FSDP2 shards on two ranks, beside the usual ways to do it.

python -m benchmarks.weights [bfloat16] [float32]

The file is bfloat16 and in the page cache; the arguments are the dtypes to load it as. The clock
covers everything from a sharded model without values to filled shards.
"""

import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

import paraminit
from benchmarks.harness import MIB, Run, best, table
from benchmarks.models import Build, llama

FILE = "model.safetensors"
# Each returns the model without its head, which `to_empty` unties and the peers leave unfilled.
Work = Callable[[], nn.Module]


def ours(build: Build, folder: Path, dtype: torch.dtype) -> Work:
    with paraminit.InitContext(lazy=True, dtype=dtype):
        model = build()
    paraminit.shard(model)

    def work() -> nn.Module:
        paraminit.materialize(model, weights=folder, threads=1, strict=True)
        return model.model

    return work


def storage_reader(build: Build, folder: Path, dtype: torch.dtype) -> Work:
    model = meta_shards(build, dtype)

    def work() -> nn.Module:
        state = model.to_empty(device="cpu").state_dict()
        del state["lm_head.weight"]
        dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
        return model.model

    return work


def broadcast(build: Build, folder: Path, dtype: torch.dtype) -> Work:
    model = meta_shards(build, dtype)

    def work() -> nn.Module:
        state = load_file(folder / FILE) if dist.get_rank() == 0 else {}
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True, strict=False)
        set_model_state_dict(model.to_empty(device="cpu"), state, options=options)
        return model.model

    return work


METHODS = {
    "paraminit": ours,
    "`HuggingFaceStorageReader`": storage_reader,
    "load on rank 0, broadcast": broadcast,
}


def figures(
    size: str = "1.24B", dtypes: tuple[str, ...] = ("bfloat16",), repeats: int = 2
) -> dict[str, Any]:
    """`loads[dtype][method]` is a `Run`. `one_of_64` has the shares of the file that it read."""
    build = llama(size)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        in_new_process(save, build, folder)
        return {
            "file_mib": (folder / FILE).stat().st_size / MIB,
            "loads": {d: _compare(build, folder, getattr(torch, d), repeats) for d in dtypes},
            "one_of_64": in_new_process(_share_read, build, folder, 64),
        }


def meta_shards(build: Build, dtype: torch.dtype) -> nn.Module:
    with torch.device("meta"):
        model = build().to(dtype)
    return paraminit.shard(model)


def _compare(build: Build, folder: Path, dtype: torch.dtype, repeats: int) -> dict[str, Run]:
    runs = {
        k: best(repeats, method, build, folder, dtype, ranks=2) for k, method in METHODS.items()
    }
    assert len({run.digest for run in runs.values()}) == 1, "the methods loaded different values"
    return runs


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def save(build: Build, folder: Path) -> None:
    with paraminit.InitContext(dtype=torch.bfloat16):
        model = build()
    model.save_pretrained(folder)
    with open(folder / FILE, "rb") as file:
        os.fsync(file.fileno())


def _share_read(build: Build, folder: Path, ranks: int) -> dict[str, float]:
    """What the process asked for, and what the disk gave with nothing cached."""
    dist.init_process_group("fake", rank=ranks // 2, world_size=ranks)
    ours(build, folder, torch.bfloat16)()  # imports read files too
    work = ours(build, folder, torch.bfloat16)
    with open(folder / FILE, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = _bytes_read()
    work()
    size = (folder / FILE).stat().st_size
    return {name: (count - before[name]) / size for name, count in _bytes_read().items()}


def _bytes_read() -> dict[str, int]:
    counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return {"asked": int(counters["rchar"]), "from_disk": int(counters["read_bytes"])}


def main() -> None:
    found = figures(dtypes=tuple(sys.argv[1:]) or ("bfloat16",))
    for dtype, runs in found["loads"].items():
        own = runs["paraminit"]
        print(f"\n{found['file_mib']:.0f} MiB into {dtype} shards of {own.shard:.0f} MiB\n")
        rows = [
            [name, f"{run.seconds:.2f}", f"{run.seconds / own.seconds:.1f}×", f"{run.peak:.0f}"]
            for name, run in runs.items()
        ]
        print(table(["Method", "Seconds", "Against paraminit", "Peak MiB"], rows))
    asked, given = (64 * share for share in found["one_of_64"].values())
    print(f"\nOne rank of 64 asks for {asked:.3f}/64 of the file; the disk gives {given:.3f}/64.")


if __name__ == "__main__":
    main()
