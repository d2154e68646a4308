"""One call's loading: what goes where is decided and checked before any value is read."""

import contextlib
import dataclasses
import re
from collections.abc import Mapping
from typing import Literal, TypeAlias, get_args

import torch
from torch import nn

from paraminit import tape
from paraminit._compat.torch_module import EXTRA_STATE_KEY
from paraminit.errors import WeightsError
from paraminit.fill.loading.matching import Found, Match, match
from paraminit.fill.loading.rename import Rename
from paraminit.fill.loading.slots import Slot, find_slots
from paraminit.fill.loading.writes import Write, overwrite
from paraminit.fill.report import Report
from paraminit.managed.laziness import some_of
from paraminit.managed.targets import Target
from paraminit.modules.holdings import Kind, join, walk
from paraminit.ranks.dtensor import local
from paraminit.weights import Checkpoint, Weights, open_weights
from paraminit.weights.checkpoint import MemoryTensor, refuse

Mismatch: TypeAlias = Literal["error", "init", "overlap"]
_NAMES_SHOWN = 20
_SCALE = re.compile(r"(weight_)?(scale|scale_inv|scales|SCB)|weight\.(absmax|quant_state.*)")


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
        self._writes: list[Write] = []
        self._stray: list[str] = []
        # By the id of a tensor: where its values are from, and whether all or none of them are.
        self._labels: dict[int, str] = {}
        self._settled: set[int] = set()
        self._skipped: set[int] = set()
        slots = find_slots(model)
        # What comes later wins, so walk backwards and pass over whatever is settled.
        for checkpoint in reversed(open_weights(weights)):
            self._add(checkpoint, slots, match(model, slots, checkpoint, rename))
        self._writes.reverse()
        self.loaded = [name for name, slot in slots.items() if _id(slot) in self._labels]
        missing = [slot for slot in slots.values() if _id(slot) not in self._labels]
        self._check_complete(model, missing, strict)

    def apply(self, undo: contextlib.ExitStack) -> None:
        """Lazy tensors only take note, which a `tape.snapshot` undoes; real ones are read now."""
        real = [write for write in self._writes if not write.is_lazy]
        for write in self._writes:
            if write.is_lazy:
                write.record()
        overwrite(real, undo)

    def amend(self, report: Report, targets: list[Target]) -> Report:
        """Add what was loaded, and from where."""
        tensors = {target.name: id(target.tensor) for target in targets}
        entries, initialized = [], []
        for entry in report.tensors:
            label = self._labels.get(tensors[entry.name])
            if label is None:
                initialized.append(entry.name)
            elif tensors[entry.name] not in self._settled:
                label = f"{label}, in part"
            entries.append(dataclasses.replace(entry, source=label or entry.source))
        return dataclasses.replace(
            report,
            tensors=tuple(entries),
            notes=(*report.notes, *self.notes),
            loaded=tuple(self.loaded),
            initialized=tuple(initialized),
            unused=tuple(self.unused),
        )

    def _add(self, checkpoint: Checkpoint, slots: dict[str, Slot], matched: Match) -> None:
        misfits: dict[Slot, Found] = {}
        for slot in reversed(slots.values()):
            found = matched.found.get(slot)
            if found is None or _id(slot) in self._settled:
                continue
            found = found._replace(source=_as_scalar(found.source, slot))
            if found.source.shape != slot.shape:
                misfits[slot] = found
            if found.source.shape == slot.shape or self._on_mismatch == "overlap":
                _check_loadable(checkpoint, slot, found, matched.unused)
                self._write(slot, found)
        self.unused[:0] = matched.unused
        self._stray[:0] = [key for key in matched.unused if key not in matched.harmless]
        self.notes += checkpoint.notes
        if misfits:
            self._note_misfits(checkpoint, dict(reversed(misfits.items())))

    def _write(self, slot: Slot, found: Found) -> None:
        is_whole = found.source.shape == slot.shape
        home = getattr(found.source, "label", "converted")
        label = f"{home}: {some_of(found.keys, 1)}"
        for tensor, source in slot.destinations(found.source):
            self._writes.append(Write(tensor, source))
            self._labels.setdefault(id(tensor), label)
            if is_whole:
                self._settled.add(id(tensor))

    def _note_misfits(self, checkpoint: Checkpoint, misfits: dict[Slot, Found]) -> None:
        shapes = [
            f"{slot.name} is {tuple(found.source.shape)} there and {tuple(slot.shape)} in the model"
            for slot, found in misfits.items()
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

    def _check_complete(self, model: nn.Module, missing: list[Slot], strict: bool) -> None:
        extra = [
            join(name, EXTRA_STATE_KEY)
            for name, module in walk(model)
            if type(module).set_extra_state is not nn.Module.set_extra_state
        ]
        lacking = [slot.name for slot in missing if _id(slot) not in self._skipped] + extra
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
        names = [slot.name for slot in missing if slot.holdings[0].kind is Kind.PARAMETER] + extra
        if names:
            unused = f" Unused in the weights: {some_of(self._stray)}." if self._stray else ""
            self.warnings.append(
                f"{len(names)} parameter(s) were not loaded, and keep their initial values: "
                f"{some_of(names, _NAMES_SHOWN)}.{unused}"
            )


def _id(slot: Slot) -> int:
    """Tied slots have the same one."""
    return id(slot.holdings[0].tensor)


def _as_scalar(source: tape.Source, slot: Slot) -> tape.Source:
    """`load_state_dict` lets a tensor of shape (1,) fill a 0-d one."""
    if source.shape != (1,) or slot.shape != ():
        return source
    value = torch.empty(1, dtype=source.dtype, device="cpu")
    source.read((slice(0, 1),), value)
    return MemoryTensor(value[0], getattr(source, "label", "converted"))


def _check_loadable(checkpoint: Checkpoint, slot: Slot, found: Found, unused: list[str]) -> None:
    source, tensor = found.source, slot.holdings[0].tensor
    if local(tensor).is_meta:
        cause = "is on the meta device. Build the model under InitContext(lazy=True) instead."
    elif len(source.shape) != len(slot.shape):
        cause = f"has shape {tuple(slot.shape)}, which has no overlap with {tuple(source.shape)}."
    elif slot.stored and source.shape != slot.shape:
        cause = "is in low-precision storage, which cannot be loaded in part. Load, then cast."
    elif (slot.stored or tensor.is_floating_point()) and (scale := _scale(found, unused)):
        cause = f"is quantized there, with {scale}, which the model has no place for."
    else:
        return
    raise refuse(checkpoint.label, f"{slot.name} {cause}")


def _scale(found: Found, unused: list[str]) -> str | None:
    """Codes without their scale would load, and be wrong."""
    if found.source.dtype.itemsize > 1:
        return None
    stem = found.keys[0].removesuffix("weight")
    return next((k for k in unused if k.startswith(stem) and _SCALE.fullmatch(k, len(stem))), None)
