"""The result of `plan`, and its forms as a table, a plot and plain data."""

import functools
import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paraminit.base.sizes import format_size
from paraminit.recipe.config import Config

FORMAT = 1
_BAR = 30
_GIB = 2**30
Bytes = dict[str, int | None]
"""The bytes of each part of a ledger, with "peak" and "reserved". Untraced activations are None."""


@dataclass(frozen=True)
class Suggestion:
    """A change that makes the job fit. `prepare` accepts its `config`."""

    changes: tuple[str, ...]
    config: Config
    world_size: int
    peak: int
    reserved: int | None = None
    """None in a plan that an earlier release has pickled."""


@dataclass(frozen=True, repr=False)
class Plan:
    """The fullest rank's memory in one training step. It prints as a table.

    Attributes:
        engine: The config's engine.
        engines: The `per_rank_bytes` of that engine and of each engine that could replace it.
        peak_phase: Where the peak is: `"forward"`, `"backward"` or `"optimizer"`.
        suggestion: If the job does not fit `memory`, the cheapest change that does, if any.
        notes: What the figures leave out.
        layout: The degrees of `"tensor_parallel"`, `"expert_parallel"` and `"pipeline_parallel"`.
        startup: `node_host_bytes` for a node of `node_ranks`, and `rank_read_bytes` from a
            checkpoint in `checkpoint_dtype`.
    """

    model: str
    parameter_count: int
    world_size: int
    engine: str
    device: str
    optimizer: str
    engines: dict[str, Bytes]
    peak_phase: str
    memory: int | None
    suggestion: Suggestion | None
    notes: tuple[str, ...]
    _peak_at: Callable[[str, int], int | None] = field(compare=False)
    # Both are None in a plan that an earlier release has pickled.
    layout: dict[str, int] | None = None
    startup: dict[str, Any] | None = None

    @property
    def per_rank_bytes(self) -> Bytes:
        """Each part's maximum, the `"peak"` of their sum, and the `"reserved"` bytes.

        `"activations"` is not a maximum: it is what the forward pass leaves allocated.
        """
        return self.engines[self.engine]

    @property
    def fits(self) -> bool | None:
        """Whether the reserved bytes fit in `memory`, or None if no `memory` was given."""
        return None if self.memory is None else _needed(self.per_rank_bytes) <= self.memory

    @property
    def sources(self) -> dict[str, str]:
        """How each figure was found."""
        is_traced = self.per_rank_bytes["activations"] is not None
        special = {
            "activations": "traced" if is_traced else "left out",
            "peak": "traced + formula" if is_traced else "formula",
            "reserved": "the peak" if self.device == "cpu" else "with the allocator's cache",
        }
        return {part: special.get(part, "formula") for part in self.per_rank_bytes}

    def to_dict(self) -> dict[str, Any]:
        """Return the plain data that `paraminit plan --json` prints."""
        suggestion = self.suggestion and {
            "changes": list(self.suggestion.changes),
            "config": self.suggestion.config.to_dict(),
            "world_size": self.suggestion.world_size,
            "peak": self.suggestion.peak,
            **({"reserved": self.suggestion.reserved} if self.suggestion.reserved else {}),
        }
        return {
            "format": FORMAT,
            "model": self.model,
            "parameter_count": self.parameter_count,
            "world_size": self.world_size,
            "engine": self.engine,
            "device": self.device,
            "optimizer": self.optimizer,
            "per_rank_bytes": dict(self.per_rank_bytes),
            "sources": self.sources,
            "peak_phase": self.peak_phase,
            "engines": {name: dict(parts) for name, parts in self.engines.items()},
            "memory": self.memory,
            "fits": self.fits,
            "suggestion": suggestion,
            "notes": list(self.notes),
            "layout": self.layout and dict(self.layout),
            "startup": self.startup and dict(self.startup),
        }

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Plot each engine's reserved memory against the world size. This needs matplotlib."""
        figure = blank_figure(path)
        axes = figure.add_subplot()
        sizes = self._plotted_sizes()
        for engine in self.engines:
            peaks = {size: peak / _GIB for size in sizes if (peak := self._peak_at(engine, size))}
            width = 2.5 if engine == self.engine else 1
            axes.plot(list(peaks), list(peaks.values()), marker=".", linewidth=width, label=engine)
        if self.memory is not None:
            axes.axhline(self.memory / _GIB, color="black", linestyle="--", label="memory")
        axes.axvline(self.world_size, color="gray", linestyle=":")
        axes.set_xscale("log", base=2)
        axes.set_yscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_major_formatter("{x:g}")
        without = ", without activations" if self.per_rank_bytes["activations"] is None else ""
        axes.set(title=self.model, xlabel="ranks", ylabel=f"GiB reserved on each rank{without}")
        axes.legend()
        figure.savefig(path, dpi=150)

    def _plotted_sizes(self) -> list[int]:
        powers = range(max(self.world_size, 8).bit_length() + 2)
        return sorted({*(self.world_size * 2**n for n in range(3)), *(2**n for n in powers)})

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the figures of the plot in place of `_peak_at`, which refers to the model."""
        points = [(engine, size) for engine in self.engines for size in self._plotted_sizes()]
        peaks = {point: self._peak_at(*point) for point in points}
        return vars(self) | {"_peak_at": functools.partial(_stored_peak, peaks)}

    def __repr__(self) -> str:
        plural = "s" if self.world_size > 1 else ""
        ranks = f"{self.world_size:,} rank{plural}"
        ranks += "".join(f", {key} {n}" for key, n in (self.layout or {}).items() if n > 1)
        title = (
            f"{self.model}, {self.parameter_count:,} parameters: {self.engine} on {ranks}, "
            f"{self.optimizer}, {self.device}"
        )
        tables = [self._bars(), self._comparison() if len(self.engines) > 1 else []]
        sections = [[title], *tables, self._startup(), self._verdict(), self.notes]
        return "\n\n".join("\n".join(lines) for lines in sections if lines)

    def _bars(self) -> list[str]:
        sizes = self.per_rank_bytes | ({} if self.memory is None else {"memory": self.memory})
        longest = max(size or 1 for size in sizes.values())
        sources = self.sources | {"peak": f"{self.sources['peak']}, in the {self.peak_phase} phase"}
        lines = []
        for part, size in sizes.items():
            bar = "#" * -(-(size or 0) * _BAR // longest)
            lines.append(
                f"{part:12}{_shown(size):>10}  {bar:{_BAR}}  {sources.get(part, '')}".rstrip()
            )
        return lines

    def _comparison(self) -> list[str]:
        rows = [("", list(self.engines))]
        for part in self.per_rank_bytes:
            rows.append((part, [_shown(parts[part]) for parts in self.engines.values()]))
        if self.memory is not None:
            needs = map(_needed, self.engines.values())
            rows.append(("fits", ["yes" if needed <= self.memory else "no" for needed in needs]))
        return [f"{name:11}" + "".join(f"{cell:>11}" for cell in cells) for name, cells in rows]

    def _startup(self) -> list[str]:
        if (figures := self.startup) is None:
            return []
        host, read = (format_size(figures[key]) for key in ("node_host_bytes", "rank_read_bytes"))
        return [
            f"At start-up, a node of {figures['node_ranks']} rank(s) needs {host} of host memory.",
            f"From a checkpoint in {figures['checkpoint_dtype']}, each rank reads {read}.",
        ]

    def _verdict(self) -> list[str]:
        """Return the lines that say whether the job fits, and what to change if it does not."""
        if self.memory is None:
            return []
        spare, limit = self.memory - _needed(self.per_rank_bytes), format_size(self.memory)
        if self.fits:
            purpose = " for activations" if self.per_rank_bytes["activations"] is None else ""
            return [f"It fits in {limit}, with {format_size(spare)} to spare{purpose}."]
        verdict = f"It does not fit in {limit}: it needs {format_size(-spare)} more."
        fitting = [name for name, sizes in self.engines.items() if _needed(sizes) <= self.memory]
        if self.suggestion is None and fitting:
            return [verdict, f"It would fit under {' or '.join(fitting)}."]
        if self.suggestion is None:
            return [
                verdict,
                "No checkpointing, storage, layout or number of ranks changes that. Use a smaller "
                "batch, a smaller dtype or smaller blocks.",
            ]
        changes = ", and ".join(self.suggestion.changes)
        needed = format_size(self.suggestion.reserved or self.suggestion.peak)
        config = json.dumps(
            {"version": self.suggestion.config.version} | self.suggestion.config.to_dict()
        )
        return [verdict, f"To fit, {changes}. It then needs {needed}, with this config:", config]


def blank_figure(path: str | os.PathLike[str]) -> Any:
    """Return a figure that can be saved to `path`. It avoids pyplot, so needs no display."""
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


def _stored_peak(peaks: dict[tuple[str, int], int | None], engine: str, size: int) -> int | None:
    """Look up a figure of the plot. Pickled plans name this function, so do not rename it."""
    return peaks[engine, size]


def _needed(sizes: Bytes) -> int:
    """Return the reserved bytes, or the peak for an old pickled plan that lacks them."""
    return sizes.get("reserved", sizes["peak"]) or 0


def _shown(size: int | None) -> str:
    return "-" if size is None else format_size(size)
