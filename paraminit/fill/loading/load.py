"""One call's loading: what goes where is decided and checked before any value is read."""

import contextlib
from collections.abc import Mapping
from typing import Literal, TypeAlias, get_args

from torch import nn

from paraminit import tape
from paraminit._compat import torch_ops
from paraminit._compat.torch_module import EXTRA_STATE_KEY
from paraminit.errors import WeightsError
from paraminit.fill.loading.entries import Entry, find_entries
from paraminit.fill.loading.matching import Found, Match
from paraminit.fill.loading.order import Overwritten, too_late
from paraminit.fill.loading.outcome import is_from_checkpoint
from paraminit.fill.loading.quantization import match_quantized
from paraminit.fill.loading.rename import Rename
from paraminit.fill.loading.ties import tied
from paraminit.fill.loading.transfers import Transfer, overwrite
from paraminit.managed.laziness import some_of
from paraminit.managed.notes import Loaded, change_notes
from paraminit.managed.targets import Target, find_targets
from paraminit.modules.holdings import Kind, join, walk
from paraminit.ranks.dtensor import local
from paraminit.tape.provenance import sources_in
from paraminit.weights import Checkpoint, Weights
from paraminit.weights.checkpoint import MemoryTensor, refuse
from paraminit.weights.codes import read_box
from paraminit.weights.identity import identify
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
    """Making one reads only headers and a few values, and changes nothing.

    Attributes:
        loaded: The state_dict keys that get values; a tied tensor comes under all its names.
        missing: Those that do not.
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
        self._model, self._overwritten = model, list[Overwritten]()
        # By the id of a tensor: where its values are from, and whether all or none of them are.
        self._found: dict[int, list[Found]] = {}
        self._settled: set[int] = set()
        self._skipped: set[int] = set()
        self._entries = entries = find_entries(model)
        # Later checkpoints win, so go backwards and skip tensors that already have a source.
        for stored in reversed(open_as_stored(weights)):
            self._add(entries, *match_quantized(model, entries, stored, rename))
        self._transfers.reverse()
        self.loaded = [name for name, entry in entries.items() if _id(entry) in self._found]
        self.missing = [name for name, entry in entries.items() if _id(entry) not in self._found]
        self._check_complete(model, [entries[name] for name in self.missing], strict)
        if problem := too_late(self._overwritten, find_targets([model])):
            if strict:
                raise WeightsError(problem)
            self.warnings.append(problem)

    def apply(self, undo: contextlib.ExitStack, threads: int) -> None:
        """Lazy tensors only take note, which a `tape.snapshot` undoes; real ones are read now."""
        self._take_notes(undo)
        real = [transfer for transfer in self._transfers if not transfer.is_lazy]
        for transfer in self._transfers:
            if transfer.is_lazy:
                transfer.record()
        overwrite(real, undo, threads)

    def _take_notes(self, undo: contextlib.ExitStack) -> None:
        """For `materialize`, which reports what was loaded and compares it between ranks."""
        for entry in map(self._entries.__getitem__, self.loaded):
            found = self._found[_id(entry)]
            label = f"{getattr(found[0].source, 'label', 'converted')}: {some_of(found[0].keys, 1)}"
            label += "" if _id(entry) in self._settled else ", in part"
            identity = identify(source for each in found for source in sources_in(each.source))
            for held in entry.holdings:
                change_notes(held.module, undo).loaded[held.key] = Loaded(
                    entry.key, label, identity
                )
        notes = change_notes(self._model, undo)
        notes.unused += tuple(self.unused)
        notes.remarks += tuple(self.notes)

    def _add(self, entries: dict[str, Entry], checkpoint: Checkpoint, matched: Match) -> None:
        misfits: dict[Entry, Found] = {}
        chosen: dict[int, tuple[Entry, Found]] = {}
        for entry in entries.values():
            found = matched.found.get(entry)
            if found is None or _id(entry) in self._settled:
                continue
            found = found._replace(source=_as_scalar(found.source, entry))
            if found.source.shape != entry.shape:
                misfits[entry] = found
            if found.source.shape == entry.shape or self._on_mismatch == "overlap":
                _check_loadable(checkpoint, entry, found)
                if _id(entry) in chosen:
                    dtype = found.source.dtype if entry.stored else entry.holdings[0].tensor.dtype
                    entry, earlier = chosen[_id(entry)]
                    found = tied(checkpoint.label, found, earlier, dtype)
                chosen[_id(entry)] = entry, found
        for entry, found in reversed(chosen.values()):
            self._add_transfers(entry, found)
        self._overwritten += [
            Overwritten(entry, found.source.shape, matched.network)
            for entry, found in chosen.values()
        ]
        self.unused[:0] = matched.unused
        self._stray[:0] = [key for key in matched.unused if key not in matched.harmless]
        self.notes += checkpoint.notes
        if misfits:
            self._note_misfits(checkpoint, misfits)

    def _add_transfers(self, entry: Entry, found: Found) -> None:
        self._transfers += [Transfer(*pair) for pair in entry.destinations(found.source)]
        self._found.setdefault(_id(entry), []).append(found)
        if found.source.shape == entry.shape:
            self._settled.add(_id(entry))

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
        parameters = (each for each in missing if each.holdings[0].kind is Kind.PARAMETER)
        names = [each.name for each in parameters if not is_from_checkpoint(Target(each.holdings))]
        if names := names + extra:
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
    with torch_ops.plain_torch():
        value = read_box(source, (slice(0, 1),), source.dtype)[0]
    return MemoryTensor(value, getattr(source, "label", "converted"))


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
