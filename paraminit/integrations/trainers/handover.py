"""Fill a lazy model when an engine takes it, and log what the fill cost.

Each rank fills its own part alone, with the values that it would have cut from its own copy of the
model. Where the engine would first have broadcast rank 0's copy, fill/broadcast.py replaces that
broadcast.

A model may be filled in many steps, such as one for each FSDP2 unit. Each step adds to the model's
`StartupCost`, and `announce` then logs one line for all steps and all ranks.
"""

import contextlib
import dataclasses
import logging
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import nn

from paraminit import engines
from paraminit._compat.frames import Site, script_site
from paraminit.base.sizes import format_size
from paraminit.context.fingerprint import fingerprint
from paraminit.engines.interface import Filler, Groups
from paraminit.errors import NotMaterializedError
from paraminit.fill import scales
from paraminit.fill.report import Report
from paraminit.fill.transaction import Options, fill
from paraminit.integrations.trainers.wrappers import EnableState
from paraminit.managed.laziness import is_lazy
from paraminit.managed.record import record_of
from paraminit.managed.targets import find_targets
from paraminit.modules.classes import own_class
from paraminit.modules.holdings import walk
from paraminit.ranks import devices, launcher
from paraminit.ranks.dtensor import is_dtensor
from paraminit.ranks.peers import Peers
from paraminit.tape import Tape
from paraminit.tape.tensor.early_fills import warn_if_large

logger = logging.getLogger("paraminit.trainers")
# These log lines are shown by default, since the script was not written to configure the logger.
logger.setLevel(logging.getLogger("paraminit").level or logging.INFO)
# The log mentions slow or early fills only from this many bytes on, because small buffers, such as
# rotary frequencies, are always computed whole.
_WORTH_TELLING = 1 << 20
# The log has a fingerprint only up to this many bytes per thread. A fingerprint of more would delay
# the first step noticeably.
_QUICK_TO_SUM = 256 << 20
_NOTHING_IS_LAZY = (
    "No model has been lazy, so every rank builds its model whole. paraminit defers the "
    "from_pretrained and from_config calls of transformers and diffusers that come after enable(). "
    "Build any other model under `with paraminit.InitContext(lazy=True):`."
)


@dataclasses.dataclass
class StartupCost:
    """The time and bytes that this rank has spent on a module since the last log line."""

    seconds: float = 0.0
    bytes: int = 0
    slow_bytes: int = 0
    early_bytes: int = 0
    """Bytes computed whole, because the script needed them before an engine took the model."""
    notes: list[str] = dataclasses.field(default_factory=list)


_costs: weakref.WeakKeyDictionary[nn.Module, StartupCost] = weakref.WeakKeyDictionary()
# For each module of a whole model, the warning to give if an engine shards that model later.
_pending_warnings: weakref.WeakKeyDictionary[nn.Module, list[tuple[int, str, Site]]]
_pending_warnings = weakref.WeakKeyDictionary()
# Several threads may use a model for the first time at once.
one_thread_fills = threading.RLock()
# A list for each open `announcing_afterwards` block. All announcements wait in the outermost list.
_postponed: list[list[tuple[nn.Module, Groups]]] = []


def cost_of(module: nn.Module) -> StartupCost:
    """Return the running cost of `module`, for the caller to add to."""
    return _costs.setdefault(module, StartupCost())


@contextlib.contextmanager
def timed(module: nn.Module) -> Iterator[None]:
    """Add the duration of the `with` block to the cost of `module`."""
    began = time.perf_counter()
    yield
    cost_of(module).seconds += time.perf_counter() - began


def fill_here(
    roots: Sequence[nn.Module],
    stage: Callable[[Filler], None] = lambda filler: filler.fill_the_rest(None),
    *,
    alone: bool = True,
    charge: nn.Module | None = None,
) -> None:
    """Fill this rank's part of `roots`, and add the cost to `charge`, or else to the first root.

    `stage` is a callback that tells the `Filler` which parts to fill. By default all lazy tensors
    are filled. With `alone=False`, the ranks of the tensors' meshes first agree on the values, so
    all of those ranks must call it.
    """
    lazy = {target.name for target in find_targets(list(roots)) if target.is_pending}
    early_bytes = max((tape.early_bytes for tape in _tapes_of(roots)), default=0)
    report = _fill_quietly(roots, stage, alone)
    cost = cost_of(roots[0] if charge is None else charge)
    cost.early_bytes = max(cost.early_bytes, early_bytes)
    cost.seconds += report.seconds
    cost.bytes += sum(entry.bytes for entry in report.tensors if entry.name in lazy)
    cost.slow_bytes += sum(entry.bytes for entry in report.slow if entry.name in lazy)
    cost.notes += report.notes


def is_recorded(roots: Sequence[nn.Module]) -> bool:
    """Return whether a module in `roots` still has the record of its `InitContext` block.

    That is so even if all its tensors were filled early. Until a fill closes the record, it keeps
    alive the parameters that sharding replaces.
    """
    return bool(_tapes_of(roots))


def _tapes_of(roots: Sequence[nn.Module]) -> set[Tape]:
    records = (record_of(module) for root in roots for _, module in walk(root))
    return {record.tape for record in records if record is not None and record.tape is not None}


def fill_the_rest(model: nn.Module) -> None:
    """Fill the tensors of `model` that are still lazy.

    Tensor parallelism scatters one rank's values. So if a lazy tensor is a DTensor, the ranks of
    its mesh agree on the values first, and all of them must call this.
    """
    lazy = [target for target in find_targets([model]) if target.is_pending]
    if lazy or is_recorded([model]):
        fill_here([model], alone=not any(is_dtensor(target.tensor) for target in lazy))


def fill_whole(model: nn.Module, why: str) -> None:
    """Fill a model that no engine has sharded, and log `why`."""
    with one_thread_fills:
        was_lazy = is_lazy(model)
        fill_the_rest(model)
        if was_lazy:
            tell_whole(model, f"was filled in {_take_cost(model).seconds:.2f} s, because {why}")


def tell_whole(model: nn.Module, what: str) -> None:
    """Log that `model` is whole. A warning follows only if an engine shards the model later."""
    targets = [target for target in find_targets([model]) if not target.tensor.is_meta]
    size, name = sum(target.local.nbytes for target in targets), type(model).__name__
    site = script_site()
    log(f"{name} ({format_size(size)}) {what}, at {site}.", launcher.rank())
    pending = [(size, f"{name} {what}", site)]
    _pending_warnings.update((module, pending) for module in model.modules())
    EnableState.has_acted = True


def note_engine(roots: Sequence[nn.Module], *, is_sharding: bool) -> None:
    """Record that an engine takes `roots`.

    Warn if the engine shards a large model that was filled whole, and log if no model has been
    lazy.
    """
    modules = [module for root in roots for module in root.modules()]
    if is_sharding:
        for module in modules:
            # All modules of a model share one list, so each model is warned of once.
            if pending := _pending_warnings.pop(module, None):
                warn_if_large(*pending.pop())
    EnableState.has_acted |= any(map(record_of, modules))
    tell_if_idle()


def tell_if_idle() -> None:
    """Log a hint, once, if no model has been lazy since `enable()`."""
    if not EnableState.has_acted:
        EnableState.has_acted = True
        log(_NOTHING_IS_LAZY, launcher.rank())


def announce(model: nn.Module, groups: Groups) -> None:
    """End the handover of `model`, and log the cost if any rank filled a part of it.

    The ranks first exchange the scales of any 4-bit layers (fill/scales.py). All ranks of `groups`
    must call it.
    """
    with timed(model):
        scales.exchange_and_fill(model.modules(), groups)
    if _postponed:
        _postponed[0].append((model, groups))
        return
    with _on_its_device(model):
        cost = _take_cost(model)
        is_quick = cost.bytes <= _QUICK_TO_SUM * launcher.default_threads()
        everyone = Peers(groups).gather((cost, is_quick, logger.isEnabledFor(logging.DEBUG)))
        costs, are_quick, are_debugging = zip(*everyone.values(), strict=True)
        _announce(model, costs, all(are_quick) or any(are_debugging))


def _announce(model: nn.Module, costs: Sequence[StartupCost], with_fingerprint: bool) -> None:
    """Log one line from all ranks' costs. All ranks must call it, for the fingerprint."""
    sizes = [cost.bytes for cost in costs]
    if not any(sizes):
        return
    digest = ""
    # The fingerprint fails for a tensor that is on the meta device, or quantized.
    with contextlib.suppress(NotMaterializedError, ValueError):
        digest = f", fingerprint {fingerprint(model)}" if with_fingerprint else ""
    shown = " to ".join(dict.fromkeys(map(format_size, (min(sizes), max(sizes)))))
    slow = max(cost.slow_bytes for cost in costs)
    notes = [f"{format_size(slow)} of that took a slow path."] if slow >= _WORTH_TELLING else []
    if (early := max(cost.early_bytes for cost in costs)) >= _WORTH_TELLING:
        notes.append(f"Before that, the script had a rank compute {format_size(early)} whole.")
    notes += dict.fromkeys(note for cost in costs for note in cost.notes)
    name = own_class(engines.without_wrappers(model)).__name__
    seconds = max(cost.seconds for cost in costs)
    line = f"Filled {name} in {seconds:.2f} s: {shown} on each of {len(sizes)} rank(s){digest}."
    if launcher.rank() == 0:
        log(" ".join([line, *notes]), 0)


@contextlib.contextmanager
def announcing_afterwards() -> Iterator[None]:
    """Postpone the log lines of `announce` until the end of the `with` block.

    A trainer may cast the model or load weights after the engine has started, and the line should
    describe the result.
    """
    _postponed.append([])
    try:
        yield
    finally:
        waiting = _postponed.pop()
    for model, groups in waiting:
        announce(model, groups)


def world() -> Groups:
    """Return a list of the default process group, or an empty list if there is none."""
    return [dist.group.WORLD] if dist.group.WORLD is not None else []


def _on_its_device(model: nn.Module) -> contextlib.AbstractContextManager[object]:
    """Make the model's device the current one, as collectives need.

    A script may move its model to a GPU without ever selecting that GPU.
    """
    return devices.current(devices.device_of(model))


def _fill_quietly(
    roots: Sequence[nn.Module], stage: Callable[[Filler], None], alone: bool
) -> Report:
    """Fill without logging. A model is filled unit by unit, and gets one line for all units."""

    def silence(record: logging.LogRecord) -> bool:
        return False

    logging.getLogger("paraminit").addFilter(silence)
    try:
        with torch.inference_mode(False):  # the first use may be an evaluation
            return fill(list(roots), Options(), stage, alone=alone)
    finally:
        logging.getLogger("paraminit").removeFilter(silence)


def _take_cost(model: nn.Module) -> StartupCost:
    """Return the total cost of `model` and its submodules, and reset their costs."""
    parts = [_costs.pop(module) for module in model.modules() if module in _costs]
    return StartupCost(
        sum(part.seconds for part in parts),
        sum(part.bytes for part in parts),
        sum(part.slow_bytes for part in parts),
        max((part.early_bytes for part in parts), default=0),
        [note for part in parts for note in part.notes],
    )


def log(line: str, rank: int) -> None:
    """Log at INFO on rank 0 and at DEBUG elsewhere. Without a handler, print to stderr."""
    level = logging.INFO if rank == 0 else logging.DEBUG
    if logger.hasHandlers():
        logger.log(level, line)
    elif logger.isEnabledFor(level):
        print(f"paraminit: {line}", file=sys.stderr)
