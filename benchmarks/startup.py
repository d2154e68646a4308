"""Start-up time and memory beside the usual methods. `python -m benchmarks` runs these."""

from functools import partial
from pathlib import Path

import torch

from benchmarks import methods, models
from benchmarks.harness import Run, best, measure, table

WORLD_SIZES = (1, 4, 16, 64, 256, 1024)
LLAMA = partial(models.llama, "1.24B")
COLUMNS = ["Method", "Seconds", "Against ours", "In the kernel, s", "First run, s", "Peak MiB"]
OURS, META = "**paraminit**", "meta, `to_empty`, `init_weights`"


def _rows(runs: dict[str, Run]) -> list[list[str]]:
    """The last run is ours."""
    *_, ours = runs.values()
    return [
        [
            name,
            f"{run.seconds:.2f}",
            f"{run.seconds / ours.seconds:.2f}×",
            f"{run.system:.2f}",
            f"{run.first:.2f}",
            f"{run.peak:,.0f}" + f" (bound {1.05 * run.shard + 128:,.0f})" * (run is ours),
        ]
        for name, run in runs.items()
    ]


def by_model(cases: dict[str, dict[str, Run]]) -> str:
    rows = [[name, *row] for name, runs in cases.items() for row in _rows(runs)]
    return table(["Model", *COLUMNS], rows)


def _ranks() -> dict[str, int]:
    """Two ranks cannot share one GPU, so there one of them is played."""
    return {"playing": 2} if torch.accelerator.device_count() == 1 else {"ranks": 2}


def two_ranks(repeats: int) -> str:
    """The slow methods are repeated once: their noise is small beside their ratio."""
    runs = {"build, then `fully_shard`": best(1, methods.build_then_shard, LLAMA, **_ranks())}
    if "ranks" in _ranks():
        runs["build on rank 0, broadcast"] = best(1, methods.broadcast_from_rank_0, LLAMA, ranks=2)
    runs[META] = best(repeats, methods.meta_recipe, LLAMA, **_ranks())
    runs[OURS] = best(repeats, methods.ours_sharded, LLAMA, **_ranks())
    digests = [run.digest for run in runs.values()]
    if digests[-1] != digests[0]:
        raise RuntimeError("Our shards differ from a plain build's")
    same = ["yes" if digest == digests[0] else "no" for digest in digests]
    rows = [[*row, word] for row, word in zip(_rows(runs), same, strict=True)]
    return table([*COLUMNS, "A plain build's weights"], rows)


def deepspeed(repeats: int) -> str:
    from benchmarks import zero3

    if "ranks" not in _ranks():
        return "DeepSpeed needs a GPU for each of two ranks."
    runs = {
        "`deepspeed.zero.Init`": best(1, zero3.zero_init, "1.24B", ranks=2),
        OURS: best(repeats, zero3.ours, "1.24B", ranks=2),
    }
    return table(COLUMNS, _rows(runs))


def autotp(repeats: int, size: str = "1.24B") -> str:
    from benchmarks.autotp import start

    if "ranks" not in _ranks():
        return "DeepSpeed needs a GPU for each of two ranks."
    stock, ours = (best(repeats, start, size, is_ours, ranks=2) for is_ours in (False, True))
    if ours.digest != stock.digest:
        raise RuntimeError("Our slices differ from stock DeepSpeed's")
    return table(COLUMNS, _rows({"build, then `deepspeed.initialize`": stock, OURS: ours}))


def one_process(repeats: int) -> str:
    plain, ours = best(1, methods.plain, LLAMA), best(repeats, methods.ours_whole, LLAMA)
    if ours.digest != plain.digest:
        raise RuntimeError("Our weights differ from a plain build's")
    return table(COLUMNS, _rows({"plain": plain, OURS: ours}))


def _beside_meta(repeats: int, model: methods.Model, ranks: int) -> dict[str, Run]:
    return {
        "meta recipe": best(repeats, methods.meta_recipe, model, playing=ranks),
        OURS: best(repeats, methods.ours_sharded, model, playing=ranks),
    }


def one_of_many(repeats: int) -> str:
    return by_model(
        {
            f"Llama-{size} on {ranks:,}": _beside_meta(repeats, partial(models.llama, size), ranks)
            for size, ranks in (("70B", 512), ("405B", 1024))
        }
    )


def experts(layers: int) -> str:
    return table(COLUMNS, _rows(_beside_meta(1, partial(models.experts, layers), 256)))


def ten_times(repeats: int) -> str:
    small, large = (
        best(repeats, methods.ours_sharded, partial(models.llama, "70B", layers), playing=512)
        for layers in (32, 345)  # with the embeddings, 29.5B and 297B parameters
    )
    figures = [(r.shard, r.seconds, r.seconds - r.system, r.peak) for r in (small, large)]
    rows = [list(map(format, row, (",.0f", ".2f", ".2f", ",.0f"))) for row in figures]
    rows.append([f"{b / a:.1f}×" for a, b in zip(*figures, strict=True)])
    return table(["Shard MiB", "Seconds", "Outside the kernel, s", "Peak MiB"], rows)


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
        "build, then shard": (methods.build_then_shard, (WORLD_SIZES[0], WORLD_SIZES[-1])),
        "meta recipe (other weights)": (methods.meta_recipe, WORLD_SIZES),
        "paraminit": (methods.ours_sharded, WORLD_SIZES),
    }
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    seconds, memory = figure.subplots(1, 2)
    rows = []
    for name, (method, sizes) in peers.items():
        runs = [best(1, method, LLAMA, playing=size) for size in sizes]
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
