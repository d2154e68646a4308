"""`Trainer`'s saves and its resume on two GPUs, with and without `paraminit.enable()`.

python -m benchmarks.checkpoints [fsdp2] [fsdp1] [zero3] [--layers 16] [--repeats 2]

The Llama has 308M float32 parameters, and AdamW has taken one step. Each figure is the slower or
fuller rank's. Memory is what the rank gains, on the host and the device together. The clock stops
when the call has returned on both ranks. Without GPUs, they are simulated.
"""

import argparse
import contextlib
import ctypes
import gc
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
import torch.distributed as dist
import transformers
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import paraminit
from benchmarks.harness import MIB, resident, table
from benchmarks.trainers import _M_MMAP_THRESHOLD, ZERO3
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
    seconds, peak = time.perf_counter() - began, resident("VmHWM") - on_host
    if not SIMULATED:
        peak += (torch.cuda.max_memory_allocated() - on_device) / MIB
    return Run(seconds, peak)


def job(folder: str, engine: str, is_lora: bool, repeats: int) -> dict[tuple[str, bool], Run]:
    """Runs on each rank. One trained model serves both methods, which take turns."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, MIB)  # so that the peak is of memory in use
    if SIMULATED:
        simulator.stop_checking_copies()
    if "fsdp" in engine:
        os.environ["ACCELERATE_USE_FSDP"] = "true"  # as `accelerate launch` does
    transformers.logging.disable_progress_bar()
    output = f"{folder}/output"
    options = {"report_to": "none", "save_strategy": "no", "per_device_train_batch_size": 1}
    arguments = TrainingArguments(output, max_steps=1, **options, **ENGINES[engine])
    with paraminit.enable(), contextlib.redirect_stdout(None):
        model = AutoModelForCausalLM.from_pretrained(f"{folder}/model")
        if is_lora:
            model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
        rows = [dict.fromkeys(("input_ids", "labels"), torch.arange(2))] * 2
        (trainer := Trainer(model, arguments, train_dataset=rows)).train()

    works: dict[str, Callable[[], Any]] = {"LoRA `save_model`": trainer.save_model}
    if not is_lora:
        works = {
            "`save_model`": trainer.save_model,
            "checkpoint": lambda: trainer._save_checkpoint(trainer.model, None),
            "resume": lambda: resume(trainer, f"{output}/checkpoint-1"),
        }
    runs: dict[tuple[str, bool], list[Run]] = {}
    for is_enabled in (False, True) * repeats:
        for name, work in works.items():
            with paraminit.enable() if is_enabled else contextlib.nullcontext():
                runs.setdefault((name, is_enabled), []).append(measure(work))
            os.sync()  # so that no row pays for the writes of the one before
        if dist.get_rank() == 0:
            shutil.rmtree(output)
    return {
        key: Run(min(each).seconds, max(run.peak for run in each)) for key, each in runs.items()
    }


def resume(trainer: Any, folder: str) -> None:
    """What `train(resume_from_checkpoint=)` does once the engine is there."""
    if trainer.is_deepspeed_enabled:
        trainer.model_wrapped.load_checkpoint(folder)
    else:
        trainer._load_from_checkpoint(folder, trainer.model_wrapped)
    trainer._load_optimizer_and_scheduler(folder)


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
            rows = []
            for is_lora in (False, True):
                ranks = run_on_gpus(2, job, folder, engine, is_lora, options.repeats, timeout=900)
                for name in dict.fromkeys(name for name, _ in ranks[0]):
                    rows.append(
                        [name, *_row(*([r[name, on] for r in ranks] for on in (False, True)))]
                    )
            header = ["Stock seconds", "`enable()` seconds", "Ratio", "Stock MiB", "`enable()` MiB"]
            print(f"\n{table([engine, *header], rows)}", flush=True)


def _row(stock: list[Run], own: list[Run]) -> list[str]:
    theirs, ours = max(stock).seconds, max(own).seconds
    peaks = (f"{max(run.peak for run in runs):,.0f}" for runs in (stock, own))
    return [f"{theirs:.2f}", f"{ours:.2f}", f"{theirs / ours:.1f}×", *peaks]


if __name__ == "__main__":
    from benchmarks import checkpoints  # under its own name, by which the ranks can import it

    checkpoints.main()
