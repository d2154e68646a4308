"""`Trainer`'s start-up on two GPUs, with and without `paraminit.enable()`.

python -m benchmarks.trainers [fsdp2] [zero3] [--size 1.24B] [--repeats 2] [--no-optimizer]

The clock runs from the script's `from_pretrained` to the start of the first step. The file is
bfloat16 and in the page cache. Without GPUs, they are simulated.
"""

import argparse
import contextlib
import os
import re
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import deepspeed
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

import paraminit
from benchmarks.harness import MIB, return_freed_memory, table
from benchmarks.models import LLAMAS, llama
from paraminit import enable, rng
from paraminit.ranks.dtensor import local
from tests.gpu import SIMULATED, run_on_gpus, simulator

ZERO3 = {
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto"},
    "bf16": {"enabled": "auto"},
    "train_micro_batch_size_per_gpu": "auto",
}


def fsdp2(ram_efficient: bool) -> dict[str, Any]:
    return {"fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": ram_efficient}}


# For each engine, the settings to compare. The last of them is also run with the line.
ENGINES = {
    "fsdp2": {"every rank loads": fsdp2(False), "`cpu_ram_efficient_loading`": fsdp2(True)},
    "zero3": {"`zero.Init`": {"deepspeed": ZERO3, "bf16": True}},
}


class Run(NamedTuple):
    seconds: float
    loading: float
    """The seconds until DeepSpeed starts on its optimizer's state; under FSDP2, all of them."""
    peak: float
    """By then, the most MiB that the rank had gained, on the host and the device together."""
    sent: float
    """By then, the MiB that it had copied from the host to a simulated device."""
    shard: float
    fingerprint: str


class FirstStep(Exception):
    pass


class StopAtFirstStep(TrainerCallback):
    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        raise FirstStep


def start_up(folder: str, settings: dict[str, Any], enabled: bool, optimizer: bool) -> Run:
    """Runs on each rank."""
    if SIMULATED:
        simulator.stop_checking_copies()
    if "fsdp" in settings:
        os.environ["ACCELERATE_USE_FSDP"] = "true"  # as `accelerate launch` does
    arguments = TrainingArguments(f"{folder}/output", report_to="none", max_steps=1, **settings)
    rows = [dict.fromkeys(("input_ids", "labels"), torch.arange(8))] * 16
    if enabled:
        enable()
    marks = []

    def mark() -> None:
        torch.cuda.synchronize()
        on_device = 0 if SIMULATED else torch.cuda.max_memory_allocated() / MIB
        seconds, peak = time.perf_counter() - began, _memory("VmHWM") - before + on_device
        marks.append((seconds, peak, simulator.counts().uploaded_bytes / MIB if SIMULATED else 0))

    configure = deepspeed.DeepSpeedEngine._configure_optimizer

    def at_optimizer(*args: Any) -> None:
        if not optimizer:
            raise FirstStep
        mark()
        configure(*args)

    deepspeed.DeepSpeedEngine._configure_optimizer = at_optimizer
    dist.barrier()
    Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    before, began = _memory("VmRSS"), time.perf_counter()
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[StopAtFirstStep])
    with contextlib.suppress(FirstStep):
        trainer.train()
    mark()
    shard = sum(local(getattr(p, "ds_tensor", p)).nbytes for p in model.parameters()) / MIB
    return Run(marks[-1][0], *marks[0], shard, paraminit.fingerprint(model))


def weigh(*args: Any) -> Run:
    """A run in which malloc returns what is freed, so that the peak is of memory in use."""
    return_freed_memory()
    return start_up(*args)


def compare(folder: str, engine: str, repeats: int, optimizer: bool) -> dict[str, Run]:
    """The fastest run of each method, by its slower rank, with its fuller rank's memory."""
    methods = {name: (settings, False) for name, settings in ENGINES[engine].items()}
    methods["`paraminit.enable()`"] = [*ENGINES[engine].values()][-1], True
    runs = {}
    for name, method in methods.items():
        arguments = (folder, *method, optimizer)
        weighed = run_on_gpus(2, weigh, *arguments)
        fastest = min(max(run_on_gpus(2, start_up, *arguments)) for _ in range(repeats))
        peak, sent = max(run.peak for run in weighed), max(run.sent for run in weighed)
        runs[name] = fastest._replace(peak=peak, sent=sent)
    assert len({run.fingerprint for run in runs.values()}) == 1, "the methods loaded other values"
    return runs


def save(size: str, folder: str) -> None:
    with paraminit.InitContext(lazy=True, dtype=torch.bfloat16):
        model = llama(size)()
    paraminit.save(model, folder)


def _memory(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.trainers", description=__doc__)
    parser.add_argument("engines", nargs="*", default=list(ENGINES))
    parser.add_argument("--size", choices=LLAMAS, default="1.24B")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument(
        "--no-optimizer", action="store_true", help="stop before ZeRO-3 allocates its state"
    )
    options = parser.parse_args()
    rng.kernel_status()  # the one compilation on a new machine is no part of a start-up
    with tempfile.TemporaryDirectory() as folder:
        save(options.size, folder)
        os.sync()
        for engine in options.engines:
            runs = compare(folder, engine, options.repeats, not options.no_optimizer)
            own = [*runs.values()][-1]
            print(f"\n{engine}, shards of {own.shard:.0f} MiB\n")
            header = ["Seconds", "Ratio", "Before the optimizer", "Ratio", "Peak MiB", "Sent MiB"]
            rows = [[name, *_row(run, own)] for name, run in runs.items()]
            print(table(["Method", *header], rows), flush=True)


def _row(run: Run, own: Run) -> list[str]:
    pairs = ((run.seconds, own.seconds), (run.loading, own.loading))
    times = [text for its, ours in pairs for text in (f"{its:.1f}", f"{its / ours:.1f}×")]
    return [*times, f"{run.peak:,.0f}", f"{run.sent:,.0f}" if SIMULATED else ""]


if __name__ == "__main__":
    from benchmarks import trainers  # under its own name, by which the ranks can import it

    trainers.main()
