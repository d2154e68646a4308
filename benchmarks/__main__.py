"""Run the start-up benchmarks, on GPUs if there are any, and write their tables and plot."""

import argparse
from pathlib import Path

import torch

from benchmarks import fill, overhead, pretraining, startup
from benchmarks.harness import table
from paraminit import rng
from paraminit.ranks.devices import job_device


def fill_rates() -> str:
    rows = [[name, f"{a:,.0f}", f"{b:,.0f}"] for name, (a, b) in fill.fill_rates().items()]
    return table(["Million elements a second, one thread", "Ours", "torch"], rows)


def main() -> None:
    sections = {
        "two-ranks": lambda: startup.two_ranks(options.repeats),
        "deepspeed": lambda: startup.deepspeed(options.repeats),
        "autotp": lambda: startup.autotp(options.repeats),
        "one-process": lambda: startup.one_process(options.repeats),
        "one-of-many": lambda: startup.one_of_many(options.repeats),
        "experts": lambda: startup.experts(options.expert_layers),
        "truncated": lambda: pretraining.truncated(options.repeats),
        "shared-search": lambda: pretraining.shared_search(options.repeats),
        "torchtitan": lambda: pretraining.torchtitan(options.repeats),
        "ten-times": lambda: startup.ten_times(options.repeats),
        "world-sizes": lambda: startup.world_sizes(options.output / "startup.png"),
        "recording": startup.recording,
        "overheads": overhead.overheads,
        "fill-rates": fill_rates,
    }
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=list(sections))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--expert-layers", type=int, default=53)
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    text = f"torch {torch.__version__} on {job_device()}, kernel {rng.kernel_status().name}\n"
    print(text)
    for name in options.only:
        section = f"\n## {name}\n\n{sections[name]()}\n"
        print(section, flush=True)
        text += section
        (options.output / "startup.md").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
