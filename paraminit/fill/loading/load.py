"""One call's loading: what goes where is decided and checked before any value is read."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Literal, TypeAlias, get_args

import torch
from torch import nn

from paraminit import tape
from paraminit._compat.torch_module import EXTRA_STATE_KEY
from paraminit.errors import WeightsError
from paraminit.fill.loading.entries import Entry, find_entries
from paraminit.fill.loading.matching import Found, Match
from paraminit.fill.loading.quantization import match_quantized
from paraminit.fill.loading.rename import Rename
from paraminit.fill.loading.transfers import Transfer, overwrite
from paraminit.fill.report import Report
from paraminit.managed.laziness import some_of
from paraminit.managed.targets import Target
from paraminit.modules.holdings import Kind, join, walk
from paraminit.ranks.dtensor import local
from paraminit.weights import Checkpoint, Weights
from paraminit.weights.checkpoint import MemoryTensor, refuse
from paraminit.weights.opening import open_as_stored

Mismatch: TypeAlias = Literal["error", "init", "overlap"]
_NAMES_SHOWN = 20


def check_options(weights: Weights | None, rename: Rename | None, on_mismatch: Mismatch) -> None:
    if on_mismatch not in get_args(Mismatch):
        raise ValueError(f"on_mismatch={on_mismatch!r} is not one of {get_args(Mismatch)}.")
    if not (rename is None or callable(rename) or isinstance(rename, Mapping)):
        raise TypeError(f"rename= takes a mapping or a function, not {rename!r}.")
    if weights is None and (rename is not None or on_mismatch != "error"):
        raise ValueError("rename= and on_mismatch= have no effect without weights=.")


class Load:
    """Making one reads only headers, and changes nothing.

    Attributes:
        loaded: The state_dict keys that get values; a tied tensor comes under all its names.
        unused: The checkpoints' keys that have no place in the model.
    """

    def __init__(
        self,
        model: nn.Module,
        weights: Weights,
        rename: Rename | None,
        on_mismatch: Mismatch,
        strict: bool,
    ) -> None:
        self.unused: list[str] = []
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self._on_mismatch = on_mismatch
        self._transfers: list[Transfer] = []
        self._stray: list[str] = []
        # By the id of a tensor: where its values are from, and whether all or none of them are.
        self._labels: dict[int, str] = {}
        self._settled: set[int] = set()
        self._skipped: set[int] = set()
        entries = find_entries(model)
        # Later checkpoints win, so go backwards and skip tensors that already have a source.
        for stored in reversed(open_as_stored(weights)):
            self._add(entries, *match_quantized(model, entries, stored, rename))
        self._transfers.reverse()
        self.loaded = [name for name, entry in entries.items() if _id(entry) in self._labels]
        missing = [entry for entry in entries.values() if _id(entry) not in self._labels]
        self._check_complete(model, missing, strict)

    def apply(self, undo: contextlib.ExitStack, threads: int) -> None:
        """Lazy tensors only take note, which a `tape.snapshot` undoes; real ones are read now."""
        real = [transfer for transfer in self._transfers if not transfer.is_lazy]
        for transfer in self._transfers:
            if transfer.is_lazy:
                transfer.record()
        overwrite(real, undo, threads)

    def amend(self, report: Report, targets: list[Target]) -> Report:
        """Add what was loaded, and from where."""
        tensors = {target.name: id(target.tensor) for target in targets}
        rows, initialized = [], []
        for row in report.tensors:
            label = self._labels.get(tensors[row.name])
            if label is None:
                initialized.append(row.name)
            elif tensors[row.name] not in self._settled:
                label = f"{label}, in part"
            rows.append(dataclasses.replace(row, source=label or row.source))
        return dataclasses.replace(
            report,
            tensors=tuple(rows),
            notes=(*report.notes, *self.notes),
            loaded=tuple(self.loaded),
            initialized=tuple(initialized),
            unused=tuple(self.unused),
        )

    def _add(self, entries: dict[str, Entry], checkpoint: Checkpoint, matched: Match) -> None:
        misfits: dict[Entry, Found] = {}
        for entry in reversed(entries.values()):
            found = matched.found.get(entry)
            if found is None or _id(entry) in self._settled:
                continue
            found = found._replace(source=_as_scalar(found.source, entry))
            if found.source.shape != entry.shape:
                misfits[entry] = found
            if found.source.shape == entry.shape or self._on_mismatch == "overlap":
                _check_loadable(checkpoint, entry, found)
                self._add_transfers(entry, found)
        self.unused[:0] = matched.unused
        self._stray[:0] = [key for key in matched.unused if key not in matched.harmless]
        self.notes += checkpoint.notes
        if misfits:
            self._note_misfits(checkpoint, dict(reversed(misfits.items())))

    def _add_transfers(self, entry: Entry, found: Found) -> None:
        is_whole = found.source.shape == entry.shape
        home = getattr(found.source, "label", "converted")
        label = f"{home}: {some_of(found.keys, 1)}"
        for tensor, source in entry.destinations(found.source):
            self._transfers.append(Transfer(tensor, source))
            self._labels.setdefault(id(tensor), label)
            if is_whole:
                self._settled.add(id(tensor))

    def _note_misfits(self, checkpoint: Checkpoint, misfits: dict[Entry, Found]) -> None:
        shapes = [
            f"{entry.name} is {tuple(found.source.shape)} there and {tuple(entry.shape)} "
            "in the model"
            for entry, found in misfits.items()
        ]
        if self._on_mismatch == "error":
            raise refuse(
                checkpoint.label,
                f"{len(shapes)} shape mismatch(es): {some_of(shapes, 10)}. Pass on_mismatch='init' "
                "to initialise these tensors, or on_mismatch='overlap' to load the part that fits.",
            )
        if self._on_mismatch == "init":
            self._skipped.update(map(_id, misfits))
            self.unused += dict.fromkeys(key for found in misfits.values() for key in found.keys)
        outcome = "Not loaded" if self._on_mismatch == "init" else "Loaded in part"
        self.notes.append(f"{outcome}: {some_of(shapes, 10)}.")

    def _check_complete(self, model: nn.Module, missing: list[Entry], strict: bool) -> None:
        extra = [
            join(name, EXTRA_STATE_KEY)
            for name, module in walk(model)
            if type(module).set_extra_state is not nn.Module.set_extra_state
        ]
        lacking = [entry.name for entry in missing if _id(entry) not in self._skipped] + extra
        if strict and (lacking or self._stray):
            problems = [
                f"{len(names)} {what}: {some_of(names, _NAMES_SHOWN)}."
                for what, names in (("missing", lacking), ("unused", self._stray))
                if names
            ]
            raise WeightsError(
                f"The weights and the model differ. {' '.join(problems)} Match them with rename=, "
                "or pass strict=False."
            )
        names = [each.name for each in missing if each.holdings[0].kind is Kind.PARAMETER] + extra
        if names:
            unused = f" Unused in the weights: {some_of(self._stray)}." if self._stray else ""
            self.warnings.append(
                f"{len(names)} parameter(s) were not loaded, and keep their initial values: "
                f"{some_of(names, _NAMES_SHOWN)}.{unused}"
            )


def _id(entry: Entry) -> int:
    """Tied entries have the same one."""
    return id(entry.holdings[0].tensor)


def _as_scalar(source: tape.Source, entry: Entry) -> tape.Source:
    """`load_state_dict` lets a tensor of shape (1,) fill a 0-d one."""
    if source.shape != (1,) or entry.shape != ():
        return source
    value = torch.empty(1, dtype=source.dtype, device="cpu")
    source.read((slice(0, 1),), value)
    return MemoryTensor(value[0], getattr(source, "label", "converted"))


def _check_loadable(checkpoint: Checkpoint, entry: Entry, found: Found) -> None:
    source, tensor = found.source, entry.holdings[0].tensor
    if local(tensor).is_meta:
        cause = "is on the meta device. Build the model under InitContext(lazy=True) instead."
    elif len(source.shape) != len(entry.shape):
        cause = f"has shape {tuple(entry.shape)}, which has no overlap with {tuple(source.shape)}."
    elif entry.stored and source.shape != entry.shape:
        cause = "is in low-precision storage, which cannot be loaded in part. Load, then cast."
    else:
        return
    raise refuse(checkpoint.label, f"{entry.name} {cause}")
