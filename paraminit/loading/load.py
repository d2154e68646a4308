"""Plan and carry out one call's loading. All is decided and checked before the model changes."""

import contextlib
from collections.abc import Mapping
from typing import Literal, TypeAlias, get_args

import torch
from torch import nn

from paraminit import engines
from paraminit._compat import torch_ops
from paraminit.base.source import Source
from paraminit.errors import WeightsError
from paraminit.loading.accounting import NAMES_SHOWN, Accounts, check
from paraminit.loading.adapters import Adapters
from paraminit.loading.entries import Entry, Found, find_entries
from paraminit.loading.fitting import fitted
from paraminit.loading.four_bit import check_codes_stay
from paraminit.loading.hooks import Hooks
from paraminit.loading.matching import Match
from paraminit.loading.order import Overwritten, too_late
from paraminit.loading.outcome import is_from_checkpoint
from paraminit.loading.quantization import match_quantized
from paraminit.loading.rename import Rename, nothing_matches
from paraminit.loading.split_models import LivePlaces, without_other_stages
from paraminit.loading.ties import tied
from paraminit.loading.token_rows import transfers_to_kept_rows
from paraminit.loading.transfers import Transfer, overwrite
from paraminit.managed.laziness import some_of
from paraminit.managed.notes import Loaded, change_notes
from paraminit.managed.targets import Target
from paraminit.modules.holdings import TensorKind
from paraminit.ranks.dtensor import local
from paraminit.tape.provenance import sources_in
from paraminit.weights import Checkpoint, Weights
from paraminit.weights.checkpoint import MemoryTensor, load_error
from paraminit.weights.codes import read_box
from paraminit.weights.compared import check_sample
from paraminit.weights.identity import checkpoint_tensors, identify, sample_ahead
from paraminit.weights.opening import open_as_saved

Mismatch: TypeAlias = Literal["error", "init", "overlap"]


def check_options(weights: Weights | None, rename: Rename | None, on_mismatch: Mismatch) -> None:
    """Raise if `rename` or `on_mismatch` is invalid, or is passed without `weights`."""
    if on_mismatch not in get_args(Mismatch):
        raise ValueError(f"on_mismatch={on_mismatch!r} is not one of {get_args(Mismatch)}.")
    if not (rename is None or callable(rename) or isinstance(rename, Mapping)):
        raise TypeError(f"rename= takes a mapping or a function, not {rename!r}.")
    if weights is None and (rename is not None or on_mismatch != "error"):
        raise ValueError("rename= and on_mismatch= have no effect without weights=.")


class Load:
    """The plan for loading some checkpoints into one model.

    The constructor makes the plan. It reads only headers and a few values, and changes nothing.
    `apply` then changes the model in a way that can be rolled back, and `commit` follows once no
    rank can fail any more.

    Attributes:
        loaded: The state dict's names that get values. A tied tensor is listed under all its names.
        missing: The state dict's names that get no values.
        unused: The checkpoints' keys that have no place in the model.
        notes: Remarks for the report.
        warnings: Messages for the caller to warn with.
    """

    def __init__(
        self,
        model: nn.Module,
        weights: Weights,
        rename: Rename | None,
        on_mismatch: Mismatch,
        strict: bool | None,
    ) -> None:
        self.unused: list[str] = []
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self._on_mismatch = on_mismatch
        self._transfers: list[Transfer] = []
        self._loaded_in_place: list[torch.Tensor] = []
        self._overwritten: list[Overwritten] = []
        # These are keyed by `_id`. `_found` has a tensor's values from each checkpoint that is
        # used, the last checkpoint first. `_settled` has the tensors that get all their values, and
        # `_skipped` those that `on_mismatch="init"` leaves.
        self._found: dict[int, list[Found]] = {}
        self._settled: set[int] = set()
        self._skipped: set[int] = set()
        self._model, self._unmodified = model, engines.Unmodified(model)
        with self._unmodified.shown():
            self._plan(weights, rename, strict)

    def _plan(self, weights: Weights, rename: Rename | None, strict: bool | None) -> None:
        """Match the checkpoints, choose each entry's source, and run all checks."""
        model = self._model
        self._entries = entries = find_entries(model)
        self._hooks = Hooks(model, entries)
        with self._hooks.trying():
            matches = [self._match(checkpoint, rename) for checkpoint in open_as_saved(weights)]
        # Later checkpoints win, so go backwards and skip tensors that already have a source.
        for checkpoint, matched in reversed(matches):
            self._add(checkpoint, matched)
        self._transfers.reverse()
        sources = [
            (item.entry, self._found[_id(item.entry)][0].source) for item in self._overwritten
        ]
        kept_rows = list(transfers_to_kept_rows(model, sources))
        self._transfers += kept_rows
        is_loaded = {
            n: _id(e) in self._found or n in self._hooks.replaced for n, e in entries.items()
        }
        self.loaded = [name for name in entries if is_loaded[name]]
        self.missing = [name for name in entries if not is_loaded[name]]
        if problem := too_late(model, self._overwritten, [item.tensor for item in kept_rows]):
            if strict is not False:
                raise WeightsError(f"{problem} To load them all the same, pass strict=False.")
            self.warnings.append(problem)
        self._account(matches, strict)

    def apply(self, undo: contextlib.ExitStack, threads: int, *, on_host: bool = False) -> None:
        """Change the model: record the load for lazy tensors, and overwrite real tensors now.

        The caller's `tape.snapshot` rolls back the lazy tensors, and `undo` rolls back the rest.
        """
        undo.callback(self._undo_hooks, of_hooks := contextlib.ExitStack())
        with self._unmodified.shown():
            self._hooks.apply(of_hooks)
        self._take_notes(undo)
        real = [transfer for transfer in self._transfers if not transfer.is_lazy]
        for transfer in self._transfers:
            if transfer.is_lazy:
                transfer.record()
        overwrite(real, undo, threads, on_host)
        self._loaded_in_place = [transfer.tensor for transfer in real]

    def _undo_hooks(self, undo: contextlib.ExitStack) -> None:
        """Roll back the hooks inside `Unmodified.shown()`, where their snapshot was taken."""
        with self._unmodified.shown():
            undo.close()

    def watch_state_dicts(self) -> None:
        """Hash the caller's tensors that lazy tensors will read later, to detect any change."""
        for transfer in self._transfers:
            if not transfer.is_lazy:
                continue
            for source in checkpoint_tensors(sources_in(transfer.source)):
                if isinstance(source, MemoryTensor):
                    source.watch_all_values()

    def sources(self) -> dict[int, Source]:
        """Return the source of each tensor that gets values, by the tensor's id.

        The sources have the checkpoint's dtype, except for weights in low-precision storage.
        """
        return {id(transfer.tensor): transfer.source for transfer in self._transfers}

    def commit(self) -> None:
        """Tell running engines what `apply` wrote. Call this once no rank can fail any more."""
        for engine in engines.ENGINES:
            engine.after_load(self._loaded_in_place)
        for name in self.loaded:
            self._entries[name].note_loaded()

    def _take_notes(self, undo: contextlib.ExitStack) -> None:
        """Record on the modules what was loaded, for `materialize` to report and compare."""
        entries = [entry for entry in self._entries.values() if _id(entry) in self._found]
        values = (item.source for found in self._found.values() for item in found)
        sample_ahead(source for value in values for source in sources_in(value))
        live = LivePlaces(self._model)
        for entry in entries:
            found = self._found[_id(entry)]
            label = f"{getattr(found[0].source, 'label', 'converted')}: {some_of(found[0].keys, 1)}"
            if _id(entry) not in self._settled:
                label += ", in part"
            sources = tuple(
                checkpoint_tensors(source for item in found for source in sources_in(item.source))
            )
            identity = identify(sources)
            for holding, key in live.of(entry):
                note = Loaded(key, label, identity, sources)
                change_notes(holding.module, undo).loaded[holding.key] = note
        notes = change_notes(self._model, undo)
        notes.unused += tuple(self.unused)
        notes.remarks += tuple(self.notes)

    def _match(self, opened: Checkpoint, rename: Rename | None) -> tuple[Checkpoint, Match]:
        """Match one checkpoint to the entries. Return it as adapted to the model, and its match."""
        opened = fitted(opened, self._model)
        if opened.adapter and Adapters(self._model).has_layers:
            raise load_error(
                opened.label,
                f"it holds both a model and the adapter {opened.adapter.name}. Name the file that "
                "you mean, or both files in a list with the adapter last.",
            )
        checkpoint, matched = match_quantized(self._model, self._entries, opened, rename)
        matched = self._hooks.run(checkpoint, matched)
        matched = without_other_stages(self._model, matched)
        if len(matched.unused) >= len(checkpoint.tensors) and not matched.found:
            raise nothing_matches(checkpoint, rename, list(self._entries))
        if opened.adapter:
            self.notes.append(f"The adapter {opened.adapter.name} beside the model was not loaded.")
        return checkpoint, matched

    def _add(self, checkpoint: Checkpoint, matched: Match) -> None:
        """Plan the transfers from one checkpoint, except to tensors that a later one fills."""
        misfits: dict[Entry, Found] = {}
        chosen: dict[int, tuple[Entry, Found]] = {}
        for entry in self._entries.values():
            found = matched.found.get(entry)
            if found is None or _id(entry) in self._settled:
                continue
            check_sample(found.source)
            check_codes_stay(checkpoint, entry, found)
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
            Overwritten(entry, found.source.shape, checkpoint, matched)
            for entry, found in chosen.values()
        ]
        self.unused[:0] = matched.unused
        self.notes += checkpoint.notes
        if misfits:
            self._note_misfits(checkpoint, misfits)

    def _add_transfers(self, entry: Entry, found: Found) -> None:
        self._transfers += [Transfer(*pair) for pair in entry.destinations(found.source)]
        self._found.setdefault(_id(entry), []).append(found)
        if found.source.shape == entry.shape:
            self._settled.add(_id(entry))

    def _note_misfits(self, checkpoint: Checkpoint, misfits: dict[Entry, Found]) -> None:
        """Raise for tensors of the wrong shape, or make a note of them, as `on_mismatch` says."""
        shapes = [
            f"{entry.name} is {tuple(found.source.shape)} there and {tuple(entry.shape)} "
            "in the model"
            for entry, found in misfits.items()
        ]
        if checkpoint.has_inferred_shapes:
            raise load_error(
                checkpoint.label,
                f"{some_of(shapes, 10)}. Its files do not record whole shapes, so a rank's file "
                "may be missing. If none is, join them with `paraminit convert`, and load that.",
            )
        if self._on_mismatch == "error":
            raise load_error(
                checkpoint.label,
                f"{len(shapes)} shape mismatch(es): {some_of(shapes, 10)}. Pass on_mismatch='init' "
                "to initialise these tensors, or on_mismatch='overlap' to load the part that fits.",
            )
        if self._on_mismatch == "init":
            self._skipped.update(map(_id, misfits))
            self.unused += dict.fromkeys(key for found in misfits.values() for key in found.keys)
        outcome = "Not loaded" if self._on_mismatch == "init" else "Loaded in part"
        self.notes.append(f"{outcome}: {some_of(shapes, 10)}.")

    def _account(self, matches: list[tuple[Checkpoint, Match]], strict: bool | None) -> None:
        """Check the missing and unused tensors against `strict`, and warn of new parameters."""
        entries = (self._entries[name] for name in self.missing)
        new = {
            entry.name: entry for entry in entries if not is_from_checkpoint(Target(entry.holdings))
        }
        missing = [
            name
            for name in self.missing
            if _id(self._entries[name]) not in self._skipped and name not in self._hooks.excused
        ]
        given = {entry.name for _, matched in matches for entry in matched.found}
        earlier = set(self.missing) - new.keys()
        missing = [name for name in missing if strict or name not in earlier]
        extra_state = self._hooks.missing_extra_state()
        given |= self._hooks.replaced
        missing += extra_state
        books = Accounts(
            self._model, self._entries, matches, given, {*self.loaded}, earlier, missing
        )
        check(books, strict)
        names = [
            name for name, entry in new.items() if entry.holdings[0].kind is TensorKind.PARAMETER
        ]
        names += extra_state
        if names:
            unused = f" Unused in the weights: {some_of(books.stray)}." if books.stray else ""
            self.warnings.append(
                f"{len(names)} parameter(s) were not loaded, and keep their initial values: "
                f"{some_of(names, NAMES_SHOWN)}.{unused}"
            )


def _id(entry: Entry) -> int:
    """Return the id of the entry's tensor, which tied entries share."""
    return id(entry.holdings[0].tensor)


def _as_scalar(source: Source, entry: Entry) -> Source:
    """Reshape a source of shape (1,) for a 0-d entry, as `load_state_dict` does."""
    if source.shape != (1,) or entry.shape != ():
        return source
    with torch_ops.plain_torch():
        value = read_box(source, (slice(0, 1),), source.dtype)[0]
    return MemoryTensor(value, source.label or "converted")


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
    raise load_error(checkpoint.label, f"{entry.name} {cause}")
