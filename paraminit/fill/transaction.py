"""The transaction by which every engine fills a model: wholly and on all ranks, or not at all.

`fill` applies any checkpoint to the lazy model, and has the ranks compare their recordings
(agreement.py). It then calls the engine's `stage` function, which asks a `Filler` to compute this
rank's shards into new memory. The model does not see that memory yet, and every change so far has a
rollback on an `undo` stack. Only when all ranks have succeeded is the new memory swapped in, with
signals blocked. The scales of 4-bit layers are filled last (scales.py).
"""

import contextlib
import dataclasses
import functools
import logging
import time
import warnings
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import nn

from paraminit import engines, rng, tape
from paraminit._compat import bnb
from paraminit._compat.frames import depth_of_caller
from paraminit._compat.torch_module import parameters_of
from paraminit.base import interrupts
from paraminit.base.boxes import Region
from paraminit.base.collector import no_full_collections
from paraminit.engines.tools import Tools
from paraminit.errors import WeightsError
from paraminit.fill import (
    broadcast,
    scales,
)
from paraminit.fill.agreement import Recordings
from paraminit.fill.report import (
    Report,
    TensorReport,
    entry_for_computed,
    entry_for_real,
    with_loads,
)
from paraminit.fill.whole_results import WholeResults
from paraminit.loading import Load, Mismatch, Rename, check_options
from paraminit.managed import waiting  # noqa: F401 (it adds a step to each first use)
from paraminit.managed.binding import move_scales
from paraminit.managed.laziness import some_of, unguard
from paraminit.managed.notes import drop_notes
from paraminit.managed.parameter import manage
from paraminit.managed.record import record_of
from paraminit.managed.targets import Target, common_device, find_targets, meshes_of
from paraminit.modules.holdings import TensorKind, walk
from paraminit.ranks import launcher
from paraminit.ranks.dtensor import is_dtensor
from paraminit.ranks.peers import Peers, groups_of
from paraminit.ranks.progress import Progress
from paraminit.weights import Weights

logger = logging.getLogger("paraminit")
# The report describes only this many steps of a tensor's history. If each tensor is made from the
# one before, describing whole histories would take quadratic time.
_STEPS_DESCRIBED = 32
_COULD_NOT = "Could not compute"


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `materialize` that apply under every engine, `shard_fsdp1` included."""

    threads: int | None = None
    strict: bool | None = None
    weights: Weights | None = None
    rename: Rename | None = None
    on_mismatch: Mismatch = "error"

    def __post_init__(self) -> None:
        if self.threads is not None and (type(self.threads) is not int or self.threads < 1):
            raise ValueError(f"threads={self.threads!r} is not a positive integer.")
        check_options(self.weights, self.rename, self.on_mismatch)

    def load_for(self, roots: list[nn.Module]) -> Load | None:
        """Return the `Load` of `weights` into the single root, or None if there are no weights."""
        if self.weights is None:
            return None
        (model,) = roots
        return Load(model, self.weights, self.rename, self.on_mismatch, self.strict)

    def tools(self) -> Tools:
        """Return the `Tools` for an engine that fills later.

        They leave `weights` out, since the load has been recorded by then.
        """
        later = Options(self.threads, self.strict)

        def fill_alone(roots: Sequence[nn.Module], stage: Callable[..., None]) -> Report:
            return fill(list(roots), later, stage, alone=True)

        return Tools(fill_alone, broadcast.compare, scales.exchange_and_fill)


@interrupts.deferred()
@no_full_collections()
def fill(
    roots: list[nn.Module],
    options: Options,
    stage: Callable[["Filler"], None],
    groups: Sequence[dist.ProcessGroup] = (),
    shared: Callable[[Target], bool] | None = None,
    *,
    alone: bool = False,
) -> Report:
    """Fill the models in `roots` as one transaction, and return the report.

    `stage` asks the filler for this rank's shards. The ranks of `groups` share the tensors that
    `shared` picks, by default all tensors. Those ranks, and the ranks that the tensors are sharded
    over, must all call this. With `alone`, this rank trusts its own recording, and does not
    communicate with the ranks that its tensors are sharded over.
    """
    began = time.perf_counter()
    threads = options.threads or launcher.default_threads()
    modules = [named for root in roots for named in walk(root)]
    if options.weights is not None:
        # Reshard first, or the loaded values would be freed with the gathered copies.
        engines.reshard(module for _, module in modules)
    with _on_error() as undo:
        problems = [lost for engine in engines.ENGINES for lost in engine.retie(modules, undo)]
        targets = find_targets(roots)
        all_groups = [*groups, *(() if alone else _groups_that_split(targets))]
        peers = Peers(all_groups)
        undo.callback(tape.snapshot(target.local for target in targets))

        with peers.together() as ballot:
            if load := options.load_for(roots):
                load.apply(undo, threads)
                problems += load.warnings
                targets = find_targets(roots)  # load hooks may have replaced buffers
            elif not (groups or alone) and not any(target.is_new for target in targets):
                targets = []
            compared = targets if shared is None else list(filter(shared, targets))
            recordings, results = Recordings(compared, peers, groups), WholeResults(peers)
            ballot.number = recordings.number()
            with peers.uninterrupted():
                peers.vote(ballot)
                is_in_doubt = not ballot.is_unanimous
                if is_in_doubt:
                    recordings.reconcile(undo)
                if not alone:
                    recordings.check_replicas()
            if is_in_doubt:
                recordings.check_checkpoints(ballot)

            total = sum(_size(target) for target in targets if target.is_pending)
            progress = Progress("Loading" if load else "Initializing", total)
            with tape.replaying(threads) as session, progress:
                session.on_call = results.note
                filler = Filler(targets, session, undo, progress, recordings.differing, options)
                stage(filler)
            problems += [*recordings.warnings, *_drawn_after_sharding(targets)]
            for problem in (*problems, *_unwritten(filler.entries, options.strict)):
                warnings.warn(problem, stacklevel=depth_of_caller())
            ballot.number, ballot.on_dissent = results.number(compared), results.compare

    with interrupts.blocked():
        filler.commit()
        if load:
            load.commit()
        tapes = {record.tape for _, module in modules if (record := record_of(module))}
        seconds, notes = time.perf_counter() - began, (*recordings.notes, *problems)
        recorded = sum((used.seconds for used in tapes if used), 0.0)
        kernel = rng.kernel_status().name
        report = Report(filler.entries, kernel, threads, seconds, notes, recording_seconds=recorded)
        report = with_loads(report, roots, targets)
        if not (filler.is_postponed and any(target.is_pending for target in targets)):
            for _, module in modules:
                _close_record(module)
    if alone or filler.is_postponed:
        scales.fill_known((module for _, module in modules), filler.whole_4_bit_weights)
    else:
        scales.exchange_and_fill((module for _, module in modules), all_groups)
    if report.tensors and launcher.rank() == 0:
        logger.info(report.summary())
    return report


class Filler:
    """Computes each target into new memory, which the model sees only at `commit`.

    This implements the `Filler` protocol, whose methods engines/interface.py documents.
    """

    def __init__(
        self,
        targets: list[Target],
        session: tape.Session,
        undo: contextlib.ExitStack,
        progress: Progress,
        differing: list[str],
        options: Options,
    ) -> None:
        self.tools, self.is_postponed = options.tools(), False
        self.targets, self.undo, self.differing = targets, undo, differing
        self.on_commit: list[Callable[[], object]] = []
        self.whole_4_bit_weights: list[torch.Tensor] = []
        self._session, self._progress = session, progress
        self._staging = tape.Staging(session)
        self._entries: dict[int, TensorReport] = {}
        self._parameters: list[torch.Tensor] = []
        self._cut: set[object] = set()

    @property
    def entries(self) -> tuple[TensorReport, ...]:
        """The report's entries for the targets that have been handled, in the targets' order."""
        return tuple(self._entries[id(t)] for t in self.targets if id(t) in self._entries)

    def postpone(self) -> None:
        self.is_postponed = True

    def fill_the_rest(self, device: torch.device | None) -> None:
        device = common_device(self.targets, device)
        for target in self.targets:
            if id(target) not in self._entries and not self._is_alias_of_cut(target):
                stays = is_dtensor(target.tensor) or target.kind is TensorKind.ATTRIBUTE
                self._fill(target, None if stays else device)

    def cut(self, target: Target, start: int, out: torch.Tensor, *, later: bool = False) -> None:
        region = (slice(start, start + len(out)),)
        flat = target.tensor.detach().reshape(-1)
        if target.is_pending:
            self._cut.add(tape.storage_of(target.tensor))
            self._compute(target, lambda: self._read(flat, region, out))
            if not later:
                self._session.finish_reads()
        else:
            out.copy_(flat[region])
            self._entries[id(target)] = entry_for_real(target)
        self._entries[id(target)] = dataclasses.replace(self._entries[id(target)], bytes=out.nbytes)

    def commit(self) -> None:
        """Swap the new memory into the model, and run the `on_commit` steps."""
        self._staging.commit()
        for parameter in self._parameters:
            manage(parameter)
        for step in self.on_commit:
            step()

    def _fill(self, target: Target, device: torch.device | None) -> None:
        """Stage a lazy target's values on `device`, or stage the move of a real target there."""
        tensor = target.tensor
        is_moving = device not in (None, tensor.device)
        if target.is_pending:
            self._compute(target, lambda: self._staging.add(target.local, device))
            if bnb.is_4_bit(tensor):
                self.whole_4_bit_weights.append(tensor)
        else:
            self._entries[id(target)] = entry_for_real(target)
            if is_moving and not tensor.is_meta:
                moved = tensor.detach().to(device)
                self.on_commit.append(lambda: setattr(tensor, "data", moved))
        if is_moving:
            self.on_commit.append(lambda: move_scales(tensor))

    def _compute(self, target: Target, compute: Callable[[], tape.Findings]) -> None:
        """Run `compute` for a lazy target, name the target in any error, and report it."""
        origin = tape.History(target.local, _STEPS_DESCRIBED).origin()
        self._session.naming_errors = functools.partial(
            _naming_errors, f"{target.name} ({origin.steps})"
        )
        with self._session.naming_errors():
            findings = compute()
        self._entries[id(target)] = entry_for_computed(target, origin, findings)
        self._progress.advance(_size(target))
        if isinstance(target.local, nn.Parameter):
            self._parameters.append(target.local)

    def _read(self, flat: torch.Tensor, region: Region, out: torch.Tensor) -> tape.Findings:
        tape.source_of(flat).read(region, out, defer=True)
        return self._session.take_findings()

    def _is_alias_of_cut(self, target: Target) -> bool:
        """Return whether `target` is a lazy attribute that aliases a tensor that was `cut`.

        Filling it would take the memory of the whole tensor, so it stays lazy until it is used.
        """
        is_loose = target.kind is TensorKind.ATTRIBUTE and target.is_pending
        return is_loose and tape.storage_of(target.local) in self._cut


@contextlib.contextmanager
def _naming_errors(tensor: str) -> Iterator[None]:
    """Add the name of `tensor` to an error from the `with` block, unless the error names a tensor.

    An error in deferred work surfaces while a later tensor is computed, and must keep its name.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, WeightsError) or str(error).startswith(_COULD_NOT):
            raise
        raise RuntimeError(f"{_COULD_NOT} {tensor}: {error}") from error


@contextlib.contextmanager
def _on_error() -> Iterator[contextlib.ExitStack]:
    """Yield a stack of rollbacks, which run only if the `with` block raises."""
    with contextlib.ExitStack() as undo:
        yield undo
        undo.pop_all()


def _groups_that_split(targets: list[Target]) -> list[dist.ProcessGroup]:
    """Return the process groups over which any target is partitioned or sharded."""
    tensors = (target.tensor for target in targets)
    partitioned = {g: None for t in tensors for g in engines.owner_of(t).partition_groups(t)}
    return [*partitioned, *(group for mesh in meshes_of(targets) for group in groups_of(mesh))]


def _size(target: Target) -> int:
    """Return the bytes of the whole tensor, so that progress reads the same under every engine."""
    return target.tensor.numel() * target.tensor.element_size()


def _unwritten(entries: Sequence[TensorReport], strict: bool | None) -> list[str]:
    """Return a warning if some parameters were not fully initialized, or raise if `strict`."""
    names = [entry.name for entry in entries if entry.unwritten and entry.kind == "parameter"]
    if not names:
        return []
    problem = f"Nothing wrote all the values of {len(names)} parameter(s): {some_of(names, 10)}."
    if strict:
        raise RuntimeError(f"{problem} Initialise them, or pass strict=False to get zeros.")
    return [f"{problem} The gaps are filled with zeros."]


def _drawn_after_sharding(targets: list[Target]) -> list[str]:
    """Return a warning if random values were drawn directly into some local shards."""
    names = [t.name for t in targets if t.is_pending and tape.is_drawn_after_sharding(t.local)]
    problem = (
        f"{len(names)} tensor(s) got random values after sharding ({some_of(names)}). Each rank "
        "drew its shard alone, so ranks with one seed hold the same numbers, and replicas with two "
        "differ. Fill the parameter itself, and not its local shard."
    )
    return [problem] if names else []


def _close_record(module: nn.Module) -> None:
    """Drop what a module kept while it was lazy: the hook that stops forward, load notes and tape.

    Attributes of its original parameters are copied to the DTensors that replaced them.
    """
    unguard(module)
    drop_notes(module)
    if (record := record_of(module)) is None:
        return
    for key, original in record.originals.items():
        current = parameters_of(module).get(key)
        if current is not None and current is not original and is_dtensor(current):
            if not bnb.is_4_bit(original):  # a 4-bit weight's attributes describe it unsharded
                vars(current).update(tape.attributes(original) | vars(current))
            tape.mark_replaced(original)
    record.originals, record.tape = {}, None
