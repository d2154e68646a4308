"""`load(optimizer=)`: the weights and the optimizer's state, on all ranks or on none."""

import contextlib
import logging
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from paraminit import engines, tape
from paraminit._compat.frames import depth_of_caller
from paraminit._compat.torch_module import parameter_items
from paraminit.engines.fsdp1.unflattened import unflattened
from paraminit.errors import NotMaterializedError, RankMismatchError
from paraminit.fill.copies import short_hash, unequal_keys
from paraminit.fill.loading import Load
from paraminit.fill.loading.adapters import Adapters
from paraminit.fill.report import Report
from paraminit.managed import laziness
from paraminit.managed.notes import drop_notes
from paraminit.modules.holdings import join, walk
from paraminit.modules.matcher import plain_name
from paraminit.ranks import launcher
from paraminit.ranks.peers import Ballot, Peers, world
from paraminit.resuming import settings, slots
from paraminit.resuming.engine_state import EngineState, OfTrainer
from paraminit.resuming.finding import open_checkpoint
from paraminit.resuming.matching import Match
from paraminit.resuming.saved import SavedOptimizer, is_source
from paraminit.resuming.staging import Staging
from paraminit.tape import Source
from paraminit.tape.provenance import sources_in
from paraminit.weights import Weights
from paraminit.weights.checkpoint import refuse
from paraminit.weights.folders import ADAPTER_CONFIG
from paraminit.weights.identity import stored

logger = logging.getLogger("paraminit")


@tape.interrupts.deferred()
@torch.inference_mode(False)
@torch.no_grad()
def restore(
    model: nn.Module,
    weights: Weights,
    optimizer: Any,
    strict: bool | None,
    trainer: OfTrainer | None = None,
) -> Report:
    """Check everything, then read everything, and only then let the optimizer see it."""
    began, threads = time.perf_counter(), launcher.default_threads()
    peers = Peers([world()] if dist.is_initialized() else [])
    with contextlib.ExitStack() as shown, contextlib.ExitStack() as undo:
        with peers.together() as ballot:
            _check_has_values(model)
            live = slots.describe(model, optimizer)
            weights, saved = open_checkpoint(weights)
            match = Match(saved, live)
            extras = EngineState(saved, live.engine, trainer or OfTrainer())
            problems = [*match.warnings, *extras.warnings]
            _check_all_is_claimed(peers, ballot, match)

            inner = shown.enter_context(unflattened(engines.inner_model(model)))
            loading = Load(inner, [*weights, *_masters(match, live)], None, "error", strict)
            if strict is not False:
                _check_no_adapter_is_skipped(inner, loading, weights[-1])
            values = _trained_values(inner, loading, saved, live)
            _check_ranks_agree(peers, ballot, saved, match, values)

            # The weights come first, since their old values need memory while the new ones arrive.
            loading.apply(undo, threads)
            with tape.replaying(threads):
                staging = _stage(match, values)
            extras.restore_scheduler(undo)
            # An adapter's checkpoint is meant to lack the frozen base.
            (loading.notes if Adapters(inner).has_layers else problems).extend(loading.warnings)
            for problem in problems:
                warnings.warn(problem, stacklevel=depth_of_caller())

        with tape.interrupts.held():
            undo.pop_all()
            loading.commit()  # which rounds DeepSpeed's master weights, so it precedes `staging`
            staging.commit()
            for group, carried in match.settings:
                settings.put_settings(group, carried)
            extras.commit(_step(match))
            for _, module in walk(inner):
                drop_notes(module)

    summary = _summary(saved, live, match, extras.restored)
    if launcher.rank() == 0 and trainer is None:  # a trainer has a logger that is shown
        logger.info(summary)
    notes = (summary, *problems, *loading.notes)
    names = {"loaded": loading.loaded, "initialized": loading.missing, "unused": loading.unused}
    fields: dict[str, Any] = {key: tuple(each) for key, each in names.items()}
    return Report((), "none", threads, time.perf_counter() - began, notes, **fields)


def _check_has_values(model: nn.Module) -> None:
    laziness.check_model("load", model)
    if laziness.is_lazy(model):
        raise NotMaterializedError(
            "load(optimizer=) needs a model that has its memory, and this one is still lazy. Call "
            "paraminit.materialize(model) first."
        )


def _check_all_is_claimed(peers: Peers, ballot: Ballot, match: Match) -> None:
    """In a pipeline, each saved parameter need only be in some rank's optimizer."""
    with peers.collectives(ballot):
        by_rank = list(peers.gather(set(match.unclaimed)).values()) if peers else []
    if names := [name for name in match.unclaimed if all(name in each for each in by_rank)]:
        raise match.other_parameters(names, "the saved optimizer trained, and this one does not")


def _check_no_adapter_is_skipped(model: nn.Module, loading: Load, checkpoint: Path) -> None:
    """PEFT saves further adapters, such as a frozen reference, in subfolders that are not read."""
    for name in sorted(set(filter(None, map(Adapters(model).owner, loading.missing)))):
        if (checkpoint / name / ADAPTER_CONFIG).is_file():
            raise refuse(
                checkpoint,
                f"the frozen adapter {name!r} would keep its present values. Load it with "
                f"model.load_adapter({str(checkpoint / name)!r}, {name!r}) before sharding, and "
                "pass strict=False here.",
            )


def _masters(match: Match, live: slots.LiveOptimizer) -> list[dict[str, torch.Tensor]]:
    """As a last checkpoint, which wins over the rounded weights."""
    masters: dict[str, torch.Tensor] = {
        name: tape.from_source(each.master)
        for name, each in match.parameters.items()
        if each.master is not None and name in live.parameters
    }
    return [masters] if masters else []


def _trained_values(
    model: nn.Module, loading: Load, saved: SavedOptimizer, live: slots.LiveOptimizer
) -> dict[str, Source]:
    """The saved value of each parameter in the optimizer, before any rounding."""
    sources, members = loading.sources(), live.members()
    values = {
        name: sources[id(parameter)]
        for prefix, module in walk(model, every_name=True)
        for key, parameter in parameter_items(module)
        if (name := plain_name(join(prefix, key))) in members and id(parameter) in sources
    }
    trained = (name for name, member in members.items() if member.whole.like.requires_grad)
    if lacking := [name for name in trained if name not in values]:
        cause = f"it has no weights for {laziness.some_of(lacking, 10)}, which the optimizer trains"
        raise refuse(saved.label, f"{cause}. To start a new optimizer, leave out optimizer=.")
    return values


def _check_ranks_agree(
    peers: Peers, ballot: Ballot, saved: SavedOptimizer, match: Match, values: dict[str, Source]
) -> None:
    if not peers:
        return
    ballot.number = short_hash((saved.groups, saved.engine, _step(match)))
    with peers.collectives(ballot):
        is_one_step = ballot.is_unanimous
    readings = {(name, "weight"): source for name, source in values.items()}
    for name in values:
        state = match.parameters[name].state if name in match.parameters else {}
        readings |= {(name, key): value for key, value in state.items() if is_source(value)}
    stored_in = {key: list(stored(sources_in(source))) for key, source in readings.items()}
    if not is_one_step or unequal_keys(stored_in, peers, ballot):
        raise RankMismatchError(
            f"The ranks were given different checkpoints. This one has {saved.label}."
        )


def _stage(match: Match, values: dict[str, Source]) -> Staging:
    staging = Staging()
    for assignment in match.assignments:
        staging.add_state(assignment, values)
        slot = assignment.slot
        for member in slot.members if slot.is_master else ():
            if member.name in values and member.whole.like.dtype != slot.tensor.dtype:
                staging.add_master(slot, member, values[member.name])
    return staging


def _step(match: Match) -> int | None:
    steps = (each.state.get("step") for each in match.parameters.values())
    return max((int(step) for step in steps if step is not None), default=None)


def _summary(
    saved: SavedOptimizer, live: slots.LiveOptimizer, match: Match, extras: list[str]
) -> str:
    own = [match.parameters[name] for name in live.members() if name in match.parameters]
    parts = dict.fromkeys(key for each in own for key in each.state)
    if any(each.is_by_rank for each in own):
        parts["each rank's own state"] = None
    if any(each.master is not None for each in own):
        parts["master weights"] = None
    at_step = "" if (step := _step(match)) is None else f" at step {step}"
    return (
        f"Restored the weights and {settings.kind_of(live.optimizer)}{at_step} for {len(own)} "
        f"parameters ({', '.join([*parts, 'group settings', *extras])}), from {saved.layout} onto "
        f"{live.layout}."
    )
