"""The report that `materialize` returns, and the functions that build its entries."""

import dataclasses
from typing import Any

import torch
from torch import nn

from paraminit import tape
from paraminit.base.sizes import format_size
from paraminit.loading.outcome import loaded_note
from paraminit.managed.notes import notes_of
from paraminit.managed.record import record_of
from paraminit.managed.targets import Target
from paraminit.modules.holdings import join, walk
from paraminit.modules.matcher import plain_name
from paraminit.ranks.dtensor import is_dtensor, local


@dataclasses.dataclass(frozen=True)
class TensorReport:
    """The report's entry for one tensor.

    Attributes:
        name: Its first name in the model.
        kind: `"parameter"`, `"buffer"` or `"attribute"`.
        source: Where its values came from, such as `normal_(0, 0.02)`.
        site: The file and line that asked for them.
        bytes: The size of this rank's shard.
        slow_path: Why more than this rank's part was computed, if it was.
        unwritten: Whether some of this rank's part was never written, and is zeros.
    """

    name: str
    kind: str
    source: str
    site: str | None
    bytes: int
    slow_path: str | None = None
    unwritten: bool = False


@dataclasses.dataclass(frozen=True)
class Report:
    """A summary of one `materialize` call.

    It prints as a table. `to_dict()` is ready for JSON, and `summary()` is one line.

    Attributes:
        tensors: One entry for each tensor; a tied one comes once.
        kernel: What made the random numbers: a native kernel, or `"torch"`.
        threads: How many threads filled.
        seconds: How long the call took.
        notes: Anything else that the caller should know.
        loaded: After `load` or with `weights=`, the state_dict keys that were loaded.
        initialized: The tensors that were not loaded, and have their constructor's values.
        unused: The keys of the weights that were not loaded.
        recording_seconds: The time spent in the `InitContext` blocks that built the model.
    """

    tensors: tuple[TensorReport, ...]
    kernel: str
    threads: int
    seconds: float
    notes: tuple[str, ...] = ()
    loaded: tuple[str, ...] = ()
    initialized: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()
    recording_seconds: float = 0.0

    @property
    def bytes(self) -> int:
        return sum(entry.bytes for entry in self.tensors)

    @property
    def slow(self) -> tuple[TensorReport, ...]:
        """The tensors that took a slow path."""
        return tuple(entry for entry in self.tensors if entry.slow_path)

    def __getitem__(self, name: str) -> TensorReport:
        return {entry.name: entry for entry in self.tensors}[name]

    def to_dict(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        lists = {name: list(value) for name, value in fields.items() if isinstance(value, tuple)}
        tensors = {entry.name: dataclasses.asdict(entry) for entry in self.tensors}
        return {"format": 1, **fields, **lists, "bytes": self.bytes, "tensors": tensors}

    def summary(self) -> str:
        slow = format_size(sum(entry.bytes for entry in self.slow))
        line = (
            f"Materialized {len(self.tensors)} tensors, {format_size(self.bytes)} on this rank, in "
            f"{self.seconds:.2f} s (kernel {self.kernel}, threads {self.threads})."
        )
        if self.recording_seconds:
            line += f" Recording took {self.recording_seconds:.2f} s."
        if self.loaded and not self.tensors:
            line = "Bound the weights to the model."
        slow_paths = [f"{len(self.slow)} ({slow}) took a slow path."] if self.slow else []
        if self.loaded or self.unused:
            line += (
                f" {len(self.loaded)} loaded, {len(self.initialized)} initialized, "
                f"{len(self.unused)} unused."
            )
        return " ".join([line, *slow_paths, *self.notes])

    def __str__(self) -> str:
        rows = [("tensor", "here", "values", "asked for at", "remark")]
        for entry in self.tensors:
            remarks = [entry.slow_path, entry.unwritten and "unwritten parts are zeros"]
            remark = "; ".join(text for text in remarks if text)
            site = "/".join((entry.site or "").replace("\\", "/").split("/")[-2:])
            rows.append((entry.name, format_size(entry.bytes), entry.source, site, remark))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        unused = [f"Unused: {', '.join(self.unused)}"] if self.unused else []
        return "\n".join([*lines, *unused, self.summary()])

    def __repr__(self) -> str:
        return f"<Report: {self.summary()}>"


def entry_for_computed(
    target: Target, origin: tape.Origin, findings: tape.Findings
) -> TensorReport:
    """Return the entry for a lazy tensor that this call has filled."""
    site = str(origin.site) if origin.site else None
    reasons = "; ".join(findings.slow_paths)
    slow_paths = [_search(origin.searched_by), reasons and f"replayed whole ({reasons})"]
    slow_path = "; ".join(filter(None, slow_paths)) or None
    return TensorReport(
        target.name,
        target.kind.value,
        origin.steps,
        site,
        _bytes(target),
        slow_path,
        findings.unwritten,
    )


def entry_for_real(target: Target) -> TensorReport:
    """Return the entry for a tensor that was not lazy when the call began."""
    why = tape.why_early(target.local) or tape.why_early(local(_as_built(target)))
    slow_path = why and f"computed whole and early, for {why}"
    source = "left on the meta device" if target.local.is_meta else "had its values already"
    return TensorReport(target.name, target.kind.value, source, None, _bytes(target), slow_path)


def _as_built(target: Target) -> torch.Tensor:
    """Return the real parameter that sharding copied the target from, or else its own tensor."""
    holding = target.holdings[0]
    record = record_of(holding.module)
    original = record.originals.get(holding.key) if record and is_dtensor(target.tensor) else None
    return target.tensor if original is None or tape.is_pending(local(original)) else original


def _search(ranks: int) -> str:
    """Describe a search that `ranks` ranks made while recording, or return "" if there was none.

    A search scans a whole random draw for values that are out of bounds, as `trunc_normal_` needs
    (tape/rules/rejection.py).
    """
    if ranks > 1:
        return f"searched while recording, in equal parts on {ranks} ranks"
    return "searched whole while recording (InitContext(group=) splits that)" if ranks else ""


def _bytes(target: Target) -> int:
    if torch.nn.parameter.is_lazy(target.local):
        return 0
    return target.local.numel() * target.local.element_size()


def with_loads(report: Report, roots: list[nn.Module], targets: list[Target]) -> Report:
    """Return `report` with the loaded, initialized and unused keys, and each loaded tensor's
    source.
    """
    labels = {target.name: note.label for target in targets if (note := loaded_note(target))}
    if not labels:
        return report
    notes = [(name, notes_of(m)) for root in roots for name, m in walk(root, every_name=True)]
    keys = (
        join(name, note.key)
        for name, module_notes in notes
        for note in module_notes.loaded.values()
    )
    rows = (
        dataclasses.replace(row, source=labels.get(row.name, row.source)) for row in report.tensors
    )
    return dataclasses.replace(
        report,
        tensors=tuple(rows),
        notes=(
            *report.notes,
            *(remark for _, module_notes in notes for remark in module_notes.remarks),
        ),
        loaded=tuple(dict.fromkeys(map(plain_name, keys))),
        initialized=tuple(row.name for row in report.tensors if row.name not in labels),
        unused=tuple(key for _, module_notes in notes for key in module_notes.unused),
    )
