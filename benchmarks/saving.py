"""Save and convert a bfloat16 Llama of 1.24B parameters, beside the usual ways to do it.

python -m benchmarks.saving [save] [zero] [merge]

Every method's time includes flushing its files to the disk of the temporary folder.
"""

import contextlib
import functools
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

import paraminit
from benchmarks.harness import Run, measure, table
from benchmarks.models import llama
from paraminit.cli.commands import main as command
from paraminit.converting import conversion
from paraminit.disk.writing import NewFile

Work = Callable[[], nn.Module]


def _lazy(layers: int | None = None) -> nn.Module:
    torch.manual_seed(0)
    with paraminit.InitContext(lazy=True, dtype=torch.bfloat16):
        return llama("1.24B", layers)()


def _timed(write: Callable[[], object], folder: Path) -> Work:
    def work() -> nn.Module:
        write()
        for path in folder.rglob("*.*"):
            os.fsync(descriptor := os.open(path, os.O_RDONLY))
            os.close(descriptor)
        if dist.is_initialized():
            dist.barrier()
        return nn.Module()

    return work


def from_shards(how: Callable[[nn.Module, Path], None], folder: Path) -> Work:
    paraminit.materialize(model := paraminit.shard(_lazy()))
    folder.mkdir(exist_ok=True)
    return _timed(functools.partial(how, model, folder), folder)


def plain_write(model: nn.Module, folder: Path) -> None:
    with open(folder / f"{dist.get_rank()}.raw", "wb", buffering=0) as file:
        for parameter in model.parameters():
            file.write(parameter.to_local().detach().view(torch.uint8).numpy())


def gather(model: nn.Module, folder: Path) -> None:
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    state = get_model_state_dict(model, options=options)
    state.pop("lm_head.weight", None)
    model.save_pretrained(folder, state_dict=state, is_main_process=dist.get_rank() == 0)


def storage_writer(model: nn.Module, folder: Path) -> None:
    state = {key: value for key, value in model.state_dict().items() if key != "lm_head.weight"}
    options = {"save_distributed": True, "enable_consolidation": True}
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(folder), **options))


def write_zero3(folder: Path) -> Work:
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 10**6, "sub_group_size": 10**8},
    }
    paraminit.materialize(model := _lazy(), deepspeed=config)
    optimizer = torch.optim.SGD(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, config=config, optimizer=optimizer)
    return _timed(lambda: engine.save_checkpoint(str(folder)), folder)


def zero_to_fp32(source: Path, folder: Path) -> Work:
    from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict as script

    return _timed(lambda: script(source, folder, safe_serialization=True), folder)


def converting(source: Path, flags: list[str], folder: Path) -> Work:
    import peft  # imports come before the clock

    assert peft and conversion

    def write() -> None:
        with contextlib.redirect_stdout(sys.stderr):
            status = command(["convert", str(source), str(folder), *flags])
        if status:
            raise RuntimeError("convert failed")

    return _timed(write, folder)


def as_many_bytes(folder: Path) -> Work:
    """The disk's limit for a conversion to float32, which also has to read its source."""
    size, chunk = (
        sum(4 * tensor.numel() for tensor in _lazy().state_dict().values()),
        os.urandom(8 << 20),
    )
    folder.mkdir(exist_ok=True)

    def write() -> None:
        with contextlib.closing(NewFile(folder / "bytes.raw")) as file:
            for _ in range(0, size, len(chunk)):
                file.append(chunk)

    return _timed(write, folder)


def _once(root: Path, method: Callable[..., Work], *args: object, ranks: int = 1) -> Run:
    run = measure(method, *args, root / "out", ranks=ranks, touch=5000 / ranks)
    shutil.rmtree(root / "out")
    return run


def _medians(methods: dict[str, Callable[[], Run]], repeats: int) -> dict[str, Run]:
    """The methods take turns, since a disk's speed drifts. The peak is the highest of all runs."""
    rounds = [[method() for method in methods.values()] for _ in range(repeats)]
    return {
        name: sorted(runs)[repeats // 2]._replace(peak=max(run.peak for run in runs))
        for name, runs in zip(methods, zip(*rounds, strict=True), strict=True)
    }


def _table(runs: dict[str, Run]) -> str:
    *_, ours = runs.values()
    rows = [
        [name, f"{run.seconds:.2f}", f"{run.seconds / ours.seconds:.2f}×", f"{run.peak:,.0f}"]
        for name, run in runs.items()
    ]
    return table(["Method", "Seconds", "Against ours", "Added MiB"], rows)


def save(root: Path) -> str:
    ways = {
        "Gather, then `save_pretrained`": gather,
        "`HuggingFaceStorageWriter`, consolidated": storage_writer,
        "A plain write of the same bytes": plain_write,
        "**`paraminit.save`**": paraminit.save,
    }
    once = functools.partial(_once, root, from_shards, ranks=2)
    return _table(_medians({name: functools.partial(once, how) for name, how in ways.items()}, 5))


def zero(root: Path) -> str:
    measure(write_zero3, root / "zero", ranks=2)
    methods: dict[str, Callable[[], Run]] = {
        "`zero_to_fp32.py`": lambda: _once(root, zero_to_fp32, root / "zero"),
        "A plain write of as many bytes": lambda: _once(root, as_many_bytes),
        "**`paraminit convert`**": lambda: _once(root, converting, root / "zero", []),
    }
    return _table(_medians(methods, 3))


def merge(root: Path) -> str:
    from peft import LoraConfig, get_peft_model

    rows = []
    for layers in (16, 80):
        paraminit.save(model := _lazy(layers), root / "base")
        config = LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
        paraminit.save(get_peft_model(model, config), root / "adapter")
        run = _once(root, converting, root / "base", ["--adapter", str(root / "adapter")])
        rows.append([layers, f"{run.seconds:.1f}", f"{run.peak:,.0f}"])
    return table(["Layers", "Seconds", "Added MiB"], rows)


if __name__ == "__main__":
    for part in (save, zero, merge):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as scratch:
                print(part(Path(scratch)), end="\n\n", flush=True)
