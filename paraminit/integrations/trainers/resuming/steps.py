"""One resume, across the steps in which the stock code loads weights, optimizer and scheduler.

A checkpoint must be refused before anything changes. So the first step restores every part that is
certain to be asked for, on all ranks or on none, and the later steps find their parts done. A part
is not certain if a subclass or a hook could skip its step, or act before it.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from paraminit.integrations.trainers import handover
from paraminit.ranks import launcher
from paraminit.ranks.peers import Peers
from paraminit.resuming import origins
from paraminit.resuming.origins import SavedBy
from paraminit.resuming.request import Request, StatePart
from paraminit.resuming.restore import restore

_FSDP_FORMATS = {"FULL_STATE_DICT": SavedBy.FSDP_FULL, "SHARDED_STATE_DICT": SavedBy.FSDP_SHARDED}
_ADVICE = "To start a new optimizer from these weights, load them as a model, and do not resume."


class ResumeJob(NamedTuple):
    """What is restored into. `model` has its engine's wrapper."""

    model: Any
    optimizer: Any = None
    scheduler: Any = None
    scaler: Any = None


@dataclasses.dataclass
class Resume:
    """`job` is a function, since `Trainer` makes its optimizer between the steps.

    Attributes:
        owner: The `Trainer` or `Accelerator`, if there is one.
        certain: The parts that the stock code will ask for, with no other code in between.
        unwanted: The parts that the caller's keywords leave out of a foreign checkpoint.
        done: The parts that a later step need not restore.
        is_foreign: Whether a step has found the checkpoint foreign.
        is_regrouped: Whether FSDP's own checkpoint has the parameters in other groups.
        has_weights: Whether the weights' step has run. A hook or a subclass may replace that step.
        folder: The trainer's checkpoint, if a step reads only a subfolder of it.
    """

    job: Callable[[], ResumeJob]
    owner: Any = None
    certain: StatePart = StatePart.NONE
    strict: bool | None = None
    unwanted: StatePart = StatePart.NONE
    done: StatePart = StatePart.NONE
    is_foreign: bool = False
    is_regrouped: bool = False
    has_weights: bool = False
    folder: Path | None = None

    def __post_init__(self) -> None:
        self.origins_of = functools.cache(origins.origins_of)

    def take_foreign(self, folder: Path, parts: StatePart) -> None:
        self.is_foreign, found = True, self.origins_of(folder)
        # With several origins, `restore` refuses the folder and names them.
        origin = next(iter(found)) if len(found) == 1 else None
        self.take(folder, (parts | self.certain) & ~self.unwanted, origin)

    def take(
        self, folder: Path, parts: StatePart, origin: SavedBy | None, as_stock: bool = False
    ) -> None:
        """Restore those of the `parts` that are not done."""
        if not (parts := parts & ~self.done):
            return
        job = self.job()
        self.has_weights |= StatePart.WEIGHTS in parts
        request = Request(
            parts,
            origin,
            job.scheduler,
            job.scaler if job.scaler is not None and job.scaler.is_enabled() else None,
            trainer_folder=self.folder or folder,
            advice=_ADVICE,
            keeps_weights=not self.has_weights,
            as_stock=as_stock,
        )
        # Without its state, an optimizer of DeepSpeed still gets the exact master weights.
        has_masters = StatePart.WEIGHTS in parts and parts != StatePart.WEIGHTS
        # A scheduler needs the optimizer too, whose groups order its lists.
        has_scheduler = StatePart.SCHEDULER in parts and job.scheduler is not None
        is_needed = has_masters or has_scheduler or StatePart.OPTIMIZER in parts
        optimizer = job.optimizer if is_needed else None
        line = restore(job.model, folder, optimizer, self.strict, request).notes[0]
        # A subclass may load weights or state a second time, and from another folder.
        self.done |= parts & (self.certain | StatePart.SCHEDULER | StatePart.LOSS_SCALE)
        if not line.startswith("Restored nothing"):
            handover.log(line, launcher.rank())


_current = contextvars.ContextVar[Resume | None]("resume", default=None)


def current() -> Resume | None:
    return _current.get()


@contextlib.contextmanager
def running(resume: Resume | None) -> Iterator[None]:
    token = _current.set(resume)
    try:
        yield
    finally:
        _current.reset(token)


def end() -> None:
    """For the rest of the enclosing `running` block, there is no resume."""
    _current.set(None)


def on_any_rank(is_so: bool) -> bool:
    """A collective. With a disk for each node, the ranks see different files."""
    return is_so if not (peers := Peers(handover.world())) else any(peers.gather(is_so).values())


def fsdp_format(accelerator: Any) -> SavedBy | None:
    """None for a format with a file for each rank, which only the stock code reads."""
    return _FSDP_FORMATS.get(accelerator.state.fsdp_plugin.state_dict_type.name)


def is_foreign_to_fsdp(found: set[SavedBy], accelerator: Any) -> bool:
    """FSDP reads its own format on any number of ranks."""
    own = fsdp_format(accelerator)
    return own is not None and bool(found) and own not in found


def is_plain(accelerator: Any) -> bool:
    """Whether the model is whole on each rank, and saved as one process would save it."""
    return accelerator.distributed_type not in ("DEEPSPEED", "FSDP", "MEGATRON_LM", "XLA")
