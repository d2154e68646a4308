"""QLoRA's start-up on GPUs, with and without `paraminit.enable()`.

python -m benchmarks.qlora [fsdp2] [fsdp1] [zero3] [70B] [--layers N] [--repeats 2]

The clock runs from `from_pretrained` of a bfloat16 file in the page cache, through PEFT and
`Trainer`, to the start of the first step. Without GPUs they are simulated, and both sides run
bitsandbytes' pure-torch kernels. "70B" is the first of 8 ranks under FSDP2, from sparse files.
"""

import argparse
import contextlib
import os
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import deepspeed
import numpy as np
import torch
import torch.distributed as dist
from peft import get_peft_model
from torch.distributed.fsdp import fully_shard
from transformers import Trainer, TrainingArguments

import paraminit
from benchmarks.harness import MIB, table
from benchmarks.models import llama
from benchmarks.pretrained import save_without_values
from benchmarks.trainers import ZERO3, FirstStep, StopAtFirstStep
from paraminit._compat import bnb
from paraminit.ranks.dtensor import local
from paraminit.tape.four_bit import UNKNOWN, Scales
from tests.gpu import SIMULATED, run_on_gpus, simulator
from tests.quantized import jobs
from tests.weights.deferral.common import counting_reads

ENGINES: dict[str, dict[str, Any]] = {
    "fsdp2": {"fsdp": True, "fsdp_config": {"version": 2}},
    "fsdp1": {"fsdp": True, "fsdp_config": {"version": 1}},
    "zero3": {"deepspeed": ZERO3},
}


class Run(NamedTuple):
    seconds: float
    peak: float
    """The device's, in MiB. Under ZeRO-3 it is taken before the optimizer allocates its buckets."""
    kept: float
    """The MiB of this rank's shard, and of the scales."""
    read: int


def start_up(folder: str, engine: str, enabled: bool) -> Run:
    """Runs on each rank."""
    if SIMULATED:
        simulator.stop_checking_copies()
    if engine.startswith("fsdp"):
        os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_VERSION=engine[-1])
    options = {"report_to": "none", "max_steps": 1, "bf16": True, **ENGINES[engine]}
    arguments = TrainingArguments(f"{folder}/output", **options)
    rows = [dict.fromkeys(("input_ids", "labels"), torch.arange(8))] * 16
    if enabled:
        paraminit.enable()
    peaks, configure = [], deepspeed.DeepSpeedEngine._configure_zero_optimizer

    def before_the_optimizer(*args: Any) -> Any:
        peaks.append(torch.cuda.max_memory_allocated())
        return configure(*args)

    deepspeed.DeepSpeedEngine._configure_zero_optimizer = before_the_optimizer
    dist.barrier()
    began = time.perf_counter()
    with counting_reads() as sizes, contextlib.suppress(FirstStep):
        model = get_peft_model(jobs.load(folder, {}), jobs.adapters())
        Trainer(model, arguments, train_dataset=rows, callbacks=[StopAtFirstStep]).train()
    torch.cuda.synchronize()
    peak = [*peaks, torch.cuda.max_memory_allocated()][0]
    return Run(time.perf_counter() - began, peak / MIB, _kept_bytes(model) / MIB, sum(sizes))


def first_of_eight(folder: str) -> Run:
    """The fake backend moves nothing, so zeros stand for the scales that the others would send."""
    if SIMULATED:
        simulator.stop_checking_copies()
    torch.cuda.set_device(0)
    dist.init_process_group("fake", rank=0, world_size=8)
    learn, began = Scales.learn, time.perf_counter()

    def with_the_others(scales: Scales, bits: np.ndarray) -> None:
        learn(scales, np.where(bits == UNKNOWN, 0, bits))

    with mock.patch.object(Scales, "learn", with_the_others), counting_reads() as sizes:
        with paraminit.enable():
            model = jobs.load(folder, {})
            for module in (*model.model.layers, model):
                fully_shard(module)
    peak = torch.cuda.max_memory_allocated()
    return Run(time.perf_counter() - began, peak / MIB, _kept_bytes(model) / MIB, sum(sizes))


def _kept_bytes(model: torch.nn.Module) -> int:
    shards = (local(getattr(each, "ds_tensor", each)) for each in model.parameters())
    states = filter(None, map(bnb.state_of, model.modules()))
    scales = {id(each): each for state in states for each in bnb.scales_in(state)}
    return sum(tensor.nbytes for tensor in (*shards, *scales.values()))


def _row(name: str, run: Run, own: Run, folder: str) -> list[str]:
    stored = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))
    read = f"{run.read / MIB:,.0f} ({run.read / stored:.3f})" if run.read else "all"
    times = [f"{run.seconds:.1f}", f"{run.seconds / own.seconds:.2f}×"]
    return [name, *times, f"{run.peak:,.0f}", f"{run.kept:,.0f}", read]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.qlora", description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*ENGINES, "70B"])
    parser.add_argument("--layers", type=int, help="of the 16 of Llama-1.24B, or the 80 of 70B")
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    header = ["Case", "Seconds", "Ratio", "Peak MiB", "Shard and scales", "MiB read (of all)"]
    print(table(header, []))
    with tempfile.TemporaryDirectory() as folder:
        if engines := [name for name in options.cases if name in ENGINES]:
            with paraminit.InitContext(lazy=True, dtype=torch.bfloat16):
                model = llama("1.24B", options.layers)()
            paraminit.save(model, folder)
            os.sync()
        for engine in engines:
            stock, own = (
                min(
                    max(run_on_gpus(2, start_up, folder, engine, enabled, timeout=1800))
                    for _ in range(options.repeats)
                )
                for enabled in (False, True)
            )
            for name, run in ((f"{engine}, stock", stock), (f"{engine}, `enable()`", own)):
                print(f"| {' | '.join(_row(name, run, own, folder))} |", flush=True)
    if "70B" in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            save_without_values(llama("70B", options.layers), Path(folder))
            (run,) = run_on_gpus(1, first_of_eight, folder, timeout=3600)
            print(f"| {' | '.join(_row('70B, the first of 8', run, run, folder))} |")


if __name__ == "__main__":
    from benchmarks import qlora  # under its own name, by which the ranks can import it

    qlora.main()
