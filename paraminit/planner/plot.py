"""Memory against world size."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paraminit.planner.result import Plan

_GIB = 2**30


def blank_figure(path: str | os.PathLike[str]) -> Any:
    """A figure that can be saved to `path`. It is not pyplot's, so it needs no display."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("A plot needs matplotlib: pip install 'paraminit[plot]'.") from None
    figure, path = Figure(figsize=(7, 4.5), layout="constrained"), Path(path)
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise ValueError(f"Cannot plot to {str(path)!r}. End the name in .png, .svg or .pdf.")
    if not path.absolute().parent.is_dir():
        raise FileNotFoundError(f"Cannot plot to {str(path)!r}: its folder does not exist.")
    return figure


def draw(
    plan: "Plan", peak_at: Callable[[str, int], int | None], path: str | os.PathLike[str]
) -> None:
    figure = blank_figure(path)
    axes = figure.add_subplot()
    sizes = sorted(
        {plan.world_size, *(2**n for n in range(max(plan.world_size, 8).bit_length() + 2))}
    )
    for engine in plan.engines:
        peaks = {size: peak / _GIB for size in sizes if (peak := peak_at(engine, size))}
        width = 2.5 if engine == plan.engine else 1
        axes.plot(list(peaks), list(peaks.values()), marker=".", linewidth=width, label=engine)
    if plan.memory is not None:
        axes.axhline(plan.memory / _GIB, color="black", linestyle="--", label="memory")
    axes.axvline(plan.world_size, color="gray", linestyle=":")
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_major_formatter("{x:g}")
    without = ", without activations" * (plan.per_rank_bytes["activations"] is None)
    axes.set(title=plan.model, xlabel="ranks", ylabel=f"peak GiB on each rank{without}")
    axes.legend()
    figure.savefig(path, dpi=150)
