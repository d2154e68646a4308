"""`Trainer`'s saves and its resume on two GPUs, with and without `paraminit.enable()`.

python -m benchmarks.checkpoints [fsdp2] [fsdp1] [zero3] [--layers 16] [--repeats 2]

The Llama has 308M float32 parameters, and AdamW has taken one step. Each figure is the slower or
fuller rank's. Memory is what the rank gains, on the host and the device together. The clock stops
when the call has returned on both ranks. A resume is timed in new processes, from `train()` to the
first step, and its memory is that above what the rank keeps. Without GPUs, they are simulated.
"""

import argparse
import contextlib
import ctypes
import gc
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import peft
import torch
import torch.distributed as dist
import transformers
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import paraminit
from benchmarks.harness import MIB, resident, return_freed_memory, table
from benchmarks.trainers import ZERO3, FirstStep, StopAtFirstStep
from paraminit import rng
from tests.gpu import SIMULATED, run_on_gpus, simulator

GATHERING = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}
ENGINES = {
    "fsdp2": {"fsdp": True, "fsdp_config": {"version": 2}},
    "fsdp1": {"fsdp": True, "fsdp_config": {"version": 1}},
    "zero3": {
        "deepspeed": ZERO3 | {"zero_optimization": ZERO3["zero_optimization"] | GATHERING},
        "bf16": True,
    },
}


class Run(NamedTuple):
    seconds: float
    peak: float


def measure(work: Callable[[], object]) -> Run:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    torch.cuda.reset_peak_memory_stats()
    dist.barrier()
    Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    on_host, on_device = resident("VmRSS"), torch.cuda.memory_allocated()
    began = time.perf_counter()
    work()
    dist.barrier()
    seconds, peak = time.perf_counter() - began, resident("VmHWM") - max(on_host, resident("VmRSS"))
    if not SIMULATED:
        kept = max(on_device, torch.cuda.memory_allocated())
        peak += (torch.cuda.max_memory_allocated() - kept) / MIB
    return Run(seconds, peak)


def new_trainer(folder: str, engine: str, is_lora: bool, steps: int) -> Trainer:
    return_freed_memory()
    if SIMULATED:
        simulator.stop_checking_copies()
    if "fsdp" in engine:
        os.environ["ACCELERATE_USE_FSDP"] = "true"  # as `accelerate launch` does
    transformers.logging.disable_progress_bar()
    options = {"report_to": "none", "save_strategy": "no", "per_device_train_batch_size": 1}
    arguments = TrainingArguments(f"{folder}/output", max_steps=steps, **options, **ENGINES[engine])
    model = AutoModelForCausalLM.from_pretrained(f"{folder}/model")
    if is_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    rows = [dict.fromkeys(("input_ids", "labels"), torch.arange(2))] * 4
    return Trainer(model, arguments, train_dataset=rows)


def saves(folder: str, engine: str, is_lora: bool, repeats: int) -> dict[tuple[str, bool], Run]:
    """Runs on each rank. One trained model serves both methods, which take turns."""
    with paraminit.enable(), contextlib.redirect_stdout(None):
        (trainer := new_trainer(folder, engine, is_lora, steps=1)).train()
    works = {"LoRA " * is_lora + "`save_model`": lambda: trainer.save_model()}
    if not is_lora:
        works["checkpoint"] = lambda: trainer._save_checkpoint(trainer.model, None)
    runs: dict[tuple[str, bool], list[Run]] = {}
    for is_enabled in (False, True) * repeats:
        if dist.get_rank() == 0:
            shutil.rmtree(trainer.args.output_dir, ignore_errors=True)
        for name, work in works.items():
            os.sync()  # so that no row pays for the writes of the one before
            with paraminit.enable() if is_enabled else contextlib.nullcontext():
                runs.setdefault((name, is_enabled), []).append(measure(work))
    return {key: Run(min(each).seconds, max(r.peak for r in each)) for key, each in runs.items()}


def resume(folder: str, engine: str, is_enabled: bool) -> Run:
    """Runs on each rank."""

    def until_the_first_step() -> None:
        with contextlib.suppress(FirstStep):
            trainer.train(resume_from_checkpoint=True)

    with paraminit.enable() if is_enabled else contextlib.nullcontext():
        (trainer := new_trainer(folder, engine, False, steps=2)).add_callback(StopAtFirstStep)
        return measure(until_the_first_step)


def compare(folder: str, engine: str, repeats: int) -> Iterator[list[str]]:
    for is_lora in (True, False):
        ranks = run_on_gpus(2, saves, folder, engine, is_lora, repeats, timeout=900)
        for name in dict.fromkeys(name for name, _ in ranks[0]):
            yield _row(name, *([runs[name, on] for runs in ranks] for on in (False, True)))
    os.sync()
    for path in Path(folder).glob("output/checkpoint-1/**/*.*"):  # both read from the page cache
        with path.open("rb") as file, open(os.devnull, "wb") as nowhere:
            shutil.copyfileobj(file, nowhere)
    yield _row("resume", *(run_on_gpus(2, resume, folder, engine, on) for on in (False, True)))


def save(folder: str, layers: int) -> None:
    config = transformers.LlamaConfig(
        hidden_size=1024, intermediate_size=3584, num_hidden_layers=layers, num_attention_heads=16
    )
    with paraminit.InitContext(lazy=True):
        model = transformers.LlamaForCausalLM(config)
    paraminit.save(model, f"{folder}/model")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.checkpoints", description=__doc__)
    parser.add_argument("engines", nargs="*", default=["fsdp2"])
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    rng.kernel_status()  # the one compilation on a new machine is no part of a save
    with tempfile.TemporaryDirectory() as folder:
        save(folder, options.layers)
        for engine in options.engines:
            rows = list(compare(folder, engine, options.repeats))
            header = ["Stock seconds", "`enable()` seconds", "Ratio", "Stock MiB", "`enable()` MiB"]
            print(f"\n{table([engine, *header], rows)}", flush=True)


def _row(name: str, stock: list[Run], own: list[Run]) -> list[str]:
    theirs, ours = max(stock).seconds, max(own).seconds
    peaks = (f"{max(run.peak for run in runs):,.0f}" for runs in (stock, own))
    return [name, f"{theirs:.2f}", f"{ours:.2f}", f"{theirs / ours:.1f}×", *peaks]


if __name__ == "__main__":
    from benchmarks import checkpoints  # under its own name, by which the ranks can import it

    checkpoints.main()
