"""Start-up time and memory beside the usual methods. `python -m benchmarks` runs these."""

from functools import partial
from pathlib import Path

import torch

from benchmarks import methods, models, zero3
from benchmarks.harness import Run, best, measure, table

WORLD_SIZES = (1, 4, 16, 64, 256, 1024)
LLAMA = partial(models.llama, "1.24B")


def _bound(run: Run) -> str:
    return f"{1.05 * run.shard + 128:,.0f}"


def two_ranks(repeats: int) -> str:
    """The slow methods run once: their noise is small beside their ratio."""
    ranks = min(torch.accelerator.device_count() or 2, 2)
    options = {"ranks": 2} if ranks == 2 else {"playing": 2}
    runs = {"build, then `fully_shard`": measure(methods.build_then_shard, LLAMA, **options)}
    if ranks == 2:
        runs["build on rank 0, broadcast"] = measure(methods.broadcast_from_rank_0, LLAMA, ranks=2)
        runs["`deepspeed.zero.Init`"] = measure(zero3.zero_init, "1.24B", ranks=2)
    runs["meta, `to_empty`, `init_weights`"] = best(repeats, methods.meta_recipe, LLAMA, **options)
    ours = runs["**paraminit**"] = best(repeats, methods.ours_sharded, LLAMA, **options)
    exact = runs["build, then `fully_shard`"].digest
    rows = [
        [
            name,
            f"{run.seconds:.2f}",
            f"{run.seconds / ours.seconds:.1f}×",
            f"{run.peak:,.0f}",
            "yes" if run.digest == exact else "no",
        ]
        for name, run in runs.items()
    ]
    header = ["Method", "Seconds", "Against ours", "Peak MiB", "A plain build's weights"]
    return (
        f"{table(header, rows)}\n\nA shard is {ours.shard:,.0f} MiB; the bound is {_bound(ours)}."
    )


def one_process(repeats: int) -> str:
    rows = []
    for name, model in (("Llama, 1.24B", LLAMA), ("ModernBERT-base", models.modernbert)):
        plain, ours = measure(methods.plain, model), best(repeats, methods.ours_whole, model)
        if ours.digest != plain.digest:
            raise RuntimeError(f"{name} differs from its plain build")
        times = (
            f"{plain.seconds:.2f}",
            f"{ours.seconds:.2f}",
            f"{plain.seconds / ours.seconds:.1f}×",
        )
        rows.append([name, *times, f"{plain.peak:,.0f}", f"{ours.peak:,.0f}", _bound(ours)])
    header = ["Model", "Plain, s", "Ours, s", "Speed-up", "Plain peak MiB", "Our peak MiB", "Bound"]
    return table(header, rows)


def one_of_many(repeats: int) -> str:
    cases = [
        ("Llama-70B", partial(models.llama, "70B"), 512, repeats),
        ("Llama-405B", partial(models.llama, "405B"), 1024, repeats),
        ("41,000 expert tensors", models.experts, 256, 1),
    ]
    rows = []
    for name, model, ranks, count in cases:
        meta = best(count, methods.meta_recipe, model, playing=ranks)
        ours = best(count, methods.ours_sharded, model, playing=ranks)
        times = f"{meta.seconds:.2f}", f"{ours.seconds:.2f}", f"{meta.seconds / ours.seconds:.2f}×"
        rows.append([name, ranks, *times, f"{meta.peak:,.0f}", f"{ours.peak:,.0f}", _bound(ours)])
    header = ["Model", "Ranks", "Meta recipe, s", "Ours, s", "Speed-up", "Meta peak MiB"]
    return table([*header, "Our peak MiB", "Bound"], rows)


def ten_times(repeats: int) -> str:
    small, large = (
        best(repeats, methods.ours_sharded, partial(models.llama, "70B", layers), playing=512)
        for layers in (32, 345)  # with the embeddings, 29.5B and 297B parameters
    )
    figures = [(run.shard, run.seconds, run.peak) for run in (small, large)]
    rows = [[f"{shard:,.0f}", f"{seconds:.2f}", f"{peak:,.0f}"] for shard, seconds, peak in figures]
    rows.append([f"{b / a:.1f}×" for a, b in zip(*figures, strict=True)])
    return table(["Shard MiB", "Seconds", "Peak MiB"], rows)


def recording() -> str:
    cases = {"Llama-70B": partial(models.llama, "70B"), "Mixtral-8x7B": models.mixtral}
    rows = []
    for name, model in (cases | {"Flux": models.flux}).items():
        meta, ours = measure(methods.on_meta, model), measure(methods.recorded, model)
        times = meta.seconds, ours.seconds, 3 * meta.seconds + 1
        rows.append([name, *(f"{seconds:.2f}" for seconds in times), f"{ours.peak:.0f}"])
    return table(["Model", "On meta, s", "Recorded, s", "3 × meta + 1 s", "Peak MiB"], rows)


def world_sizes(plot: Path) -> str:
    from matplotlib.figure import Figure

    peers = {
        "build, then shard": (methods.build_then_shard, (WORLD_SIZES[0], 32, WORLD_SIZES[-1])),
        "meta recipe (other weights)": (methods.meta_recipe, WORLD_SIZES),
        "paraminit": (methods.ours_sharded, WORLD_SIZES),
    }
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    seconds, memory = figure.subplots(1, 2)
    rows = []
    for name, (method, sizes) in peers.items():
        runs = [measure(method, LLAMA, playing=size) for size in sizes]
        seconds.loglog(sizes, [run.seconds for run in runs], "o-", label=name)
        memory.loglog(sizes, [run.peak for run in runs], "o-")
        for size, run in zip(sizes, runs, strict=True):
            rows.append([name, size, f"{run.seconds:.2f}", f"{run.peak:,.0f}"])
    for axes, label in ((seconds, "seconds"), (memory, "peak MiB")):
        axes.set(xlabel="ranks", ylabel=label)
        axes.set_xticks(WORLD_SIZES, map(str, WORLD_SIZES))
        axes.tick_params(axis="x", which="minor", bottom=False)
        axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle("One rank's start-up for a Llama of 1.24B parameters")
    figure.savefig(plot, dpi=110)
    return table(["Method", "Ranks", "Seconds", "Peak MiB"], rows)
