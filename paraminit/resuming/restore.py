"""`load(optimizer=)`: restore the weights and the optimizer's state, on all ranks or on none.

The first phase matches the checkpoint to the live optimizer, compares the ranks, and reads all
values into staging memory. Its few changes register a rollback, and an error on any rank is raised
on all. The second phase commits the staged values, with interrupts blocked.
"""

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
from paraminit.base import interrupts
from paraminit.base.digests import short_hash
from paraminit.base.source import Source
from paraminit.engines.fsdp1.unflattened import unflattened
from paraminit.errors import NotMaterializedError, RankMismatchError
from paraminit.fill.copies import unequal_keys
from paraminit.fill.report import Report
from paraminit.loading import Load
from paraminit.loading.adapters import Adapters
from paraminit.loading.fitting import fitted
from paraminit.managed import laziness
from paraminit.managed.notes import drop_notes
from paraminit.modules.holdings import join, walk
from paraminit.modules.matcher import plain_name
from paraminit.ranks import launcher
from paraminit.ranks.peers import Ballot, Peers, world
from paraminit.resuming import as_stock, finding, rank_buffers, settings, slots, weight_files
from paraminit.resuming.engine_state import EngineState
from paraminit.resuming.matching import OptimizerMatch
from paraminit.resuming.request import Request, StatePart
from paraminit.resuming.saved import SavedOptimizer, is_source
from paraminit.resuming.staging import StagedState
from paraminit.tape.provenance import sources_in
from paraminit.weights import Weights
from paraminit.weights.checkpoint import load_error
from paraminit.weights.identity import checkpoint_tensors
from paraminit.weights.opening import open_as_saved

logger = logging.getLogger("paraminit")
_EVERYTHING = Request()


@interrupts.deferred()
@torch.inference_mode(False)
@torch.no_grad()
def restore(
    model: nn.Module,
    weights: Weights,
    optimizer: Any,
    strict: bool | None,
    request: Request = _EVERYTHING,
) -> Report:
    """Check everything, read everything, and only then change the optimizer.

    All ranks must call it. `optimizer` may be None if the request does not include its state.
    """
    began, threads = time.perf_counter(), launcher.default_threads()
    peers = Peers([world()] if dist.is_initialized() else [])
    has_weights = StatePart.WEIGHTS in request.parts
    has_state = StatePart.OPTIMIZER in request.parts
    with contextlib.ExitStack() as shown, contextlib.ExitStack() as undo:
        with peers.together() as ballot, request.advising():
            _check_has_values(model)
            live = slots.describe(model, optimizer)
            earlier, path = finding.split_last(weights)
            saved = SavedOptimizer(str(path), path.name, [], {})
            if request.parts != StatePart.WEIGHTS:
                saved = finding.open_optimizer(path, request.origin)
            match = OptimizerMatch(saved, live, has_state)
            extras = EngineState(saved, live.engine, match, request)
            problems, notes = [*match.warnings, *extras.warnings], list[str]()
            if request.as_stock and has_state:
                as_stock.check_optimizer(saved, live, match)
            _check_all_is_claimed(peers, ballot, match)

            inner = shown.enter_context(unflattened(engines.inner_model(model)))
            unmodified = shown.enter_context(contextlib.ExitStack())
            unmodified.enter_context(live.unmodified.shown())
            files = [*earlier, *_weight_files(inner, path, request)] if has_weights else []
            if has_weights:
                own_buffers, lost = rank_buffers.to_restore(saved.buffers, live)
                files, problems = files + own_buffers, problems + lost
            masters = {} if request.keeps_weights else _masters(match, live)
            loading = _load_of(inner, files, masters, strict)
            values = _trained_values(inner, loading, live) if loading else {}
            if has_weights and has_state:
                _check_all_have_values(saved, live, values)
            _check_ranks_agree(peers, ballot, saved, match, values)

            # The weights wait on the host, since the device may have no room for a second copy.
            if loading:
                loading.apply(undo, threads, on_host=True)
            with tape.replaying(threads):
                staging = _stage(match, live, values)
            extras.restore_scheduler(undo)
            if loading and has_weights:
                # An adapter's checkpoint is meant to lack the frozen base.
                has_adapters = Adapters(inner).has_layers or weight_files.adapter_names(inner)
                (notes if has_adapters else problems).extend(loading.warnings)
            for problem in problems:
                warnings.warn(problem, stacklevel=depth_of_caller())

        with interrupts.blocked():
            undo.pop_all()
            unmodified.close()
            if loading:
                # Committing the weights sets DeepSpeed's masters to rounded values. The staged
                # masters must overwrite those, so they come second.
                loading.commit()
            staging.commit()
            for group, carried, dropped in match.settings:
                settings.put_settings(group, carried)
                for key in dropped:
                    del group[key]
            extras.commit(_step(match))
            for _, module in walk(inner):
                drop_notes(module)

    summary = _summary(saved, live, match, request.parts, extras.restored)
    if launcher.rank() == 0 and request.advice is None:  # a trainer logs the summary itself
        logger.info(summary)
    fields: dict[str, Any] = {}
    if loading and has_weights:
        names = {"loaded": loading.loaded, "initialized": loading.missing, "unused": loading.unused}
        fields, notes = (
            {key: tuple(group_names) for key, group_names in names.items()},
            loading.notes + notes,
        )
    seconds = time.perf_counter() - began
    return Report((), "none", threads, seconds, (summary, *problems, *notes), **fields)


def _weight_files(model: nn.Module, path: Path, request: Request) -> list[Any]:
    if request.as_stock:
        as_stock.check_model(model)
    # Accelerate's FSDP loader restores only the active adapter, so `as_stock` does the same.
    return weight_files.weights_in(path, model, request.origin, other_adapters=not request.as_stock)


def _load_of(
    model: nn.Module, files: list[Any], masters: dict[str, torch.Tensor], strict: bool | None
) -> Load | None:
    """Return the `Load` of the weights, or None if there are none.

    The master weights come last, and so override the rounded weights.
    """
    if not files:
        return Load(model, masters, None, "error", False) if masters else None
    files = [fitted(checkpoint, model) for checkpoint in open_as_saved(files)]
    weights = [*files, masters] if masters else files
    return Load(model, weights, weight_files.renaming(model), "error", strict)


def _check_has_values(model: nn.Module) -> None:
    laziness.check_model("load", model)
    if laziness.is_lazy(model):
        raise NotMaterializedError(
            "load(optimizer=) needs a model that has its memory, and this one is still lazy. Call "
            "paraminit.materialize(model) first."
        )


def _check_all_is_claimed(peers: Peers, ballot: Ballot, match: OptimizerMatch) -> None:
    """Raise if a saved parameter is in no rank's optimizer. All ranks must call it.

    In a pipeline, each rank's optimizer has only some of the parameters.
    """
    with peers.collectives(ballot):
        by_rank = list(peers.gather(set(match.unclaimed)).values()) if peers else []
    if names := [
        name for name in match.unclaimed if all(name in unclaimed for unclaimed in by_rank)
    ]:
        raise match.other_parameters(names, "the saved optimizer trained, and this one does not")


def _masters(match: OptimizerMatch, live: slots.LiveOptimizer) -> dict[str, torch.Tensor]:
    return {
        name: tape.from_source(parameter.master)
        for name, parameter in match.parameters.items()
        if parameter.master is not None and name in live.parameters
    }


def _trained_values(
    model: nn.Module, loading: Load, live: slots.LiveOptimizer
) -> dict[str, Source]:
    """Return the saved value of each parameter in the optimizer, before any rounding."""
    sources, members = loading.sources(), live.members()
    return {
        name: sources[id(parameter)]
        for prefix, module in walk(model, every_name=True)
        for key, parameter in parameter_items(module)
        if (name := plain_name(join(prefix, key))) in members and id(parameter) in sources
    }


def _check_all_have_values(
    saved: SavedOptimizer, live: slots.LiveOptimizer, values: dict[str, Source]
) -> None:
    trained = (name for name, member in live.members().items() if member.whole.like.requires_grad)
    if lacking := [name for name in trained if name not in values]:
        cause = f"it has no weights for {laziness.some_of(lacking, 10)}, which the optimizer trains"
        raise load_error(saved.label, f"{cause}. To start a new optimizer, leave out optimizer=.")


def _check_ranks_agree(
    peers: Peers,
    ballot: Ballot,
    saved: SavedOptimizer,
    match: OptimizerMatch,
    values: dict[str, Source],
) -> None:
    """Raise if the ranks were given different checkpoints. All ranks must call it."""
    if not peers:
        return
    ballot.number = short_hash((saved.groups, saved.engine, _step(match)))
    with peers.collectives(ballot):
        is_one_step = ballot.is_unanimous
    readings = {(name, "weight"): source for name, source in values.items()}
    for name in (
        member.name for assignment in match.assignments for member in assignment.slot.members
    ):
        state = match.parameters[name].state if name in match.parameters else {}
        readings |= {(name, key): value for key, value in state.items() if is_source(value)}
    checkpoint_origin = {
        key: list(checkpoint_tensors(sources_in(source))) for key, source in readings.items()
    }
    if not is_one_step or unequal_keys(checkpoint_origin, peers, ballot):
        raise RankMismatchError(
            f"The ranks were given different checkpoints. This one has {saved.label}."
        )


def _stage(
    match: OptimizerMatch, live: slots.LiveOptimizer, values: dict[str, Source]
) -> StagedState:
    """Read the new state and master weights into a `StagedState`, which is not yet committed."""
    staging = StagedState()
    for assignment in match.assignments:
        staging.add_state(assignment, values)
    for slot in live.slots:
        if not slot.is_master:
            continue
        for member in slot.members:
            if member.name in values and member.whole.like.dtype != slot.tensor.dtype:
                staging.add_master(slot, member, values[member.name])
    return staging


def _step(match: OptimizerMatch) -> int | None:
    """Return the highest saved step of any parameter, or None if none has a step."""
    steps = (parameter.state.get("step") for parameter in match.parameters.values())
    return max((int(step) for step in steps if step is not None), default=None)


def _summary(
    saved: SavedOptimizer,
    live: slots.LiveOptimizer,
    match: OptimizerMatch,
    wanted: StatePart,
    extras: list[str],
) -> str:
    weights = ["the weights"] if StatePart.WEIGHTS in wanted else []
    places = f"{saved.layout} onto {live.layout}"
    if StatePart.OPTIMIZER not in wanted:
        return f"Restored {' and '.join(weights + extras) or 'nothing'} from {places}."
    restored = [match.parameters[name] for name in live.members() if name in match.parameters]
    parts = dict.fromkeys(key for parameter in restored for key in parameter.state)
    if any(parameter.is_by_rank for parameter in restored):
        parts["each rank's own state"] = None
    if any(parameter.master is not None for parameter in restored):
        parts["master weights"] = None
    at_step = "" if (step := _step(match)) is None else f" at step {step}"
    return (
        f"Restored {' and '.join([*weights, settings.kind_of(live.optimizer)])}{at_step} for "
        f"{len(restored)} parameters ({', '.join([*parts, 'group settings', *extras])}), "
        f"from {places}."
    )
