"""The state of one resume, shared by the steps that load weights, optimizer and scheduler.

A checkpoint must be refused before anything changes. So the first step restores every part that is
*certain* to be asked for, on all ranks or on none, and the later steps find their parts done. A
part is not certain if a subclass or a hook could skip its step, or act before that step.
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
from paraminit.resuming import producers
from paraminit.resuming.producers import SavedBy
from paraminit.resuming.request import Request, StatePart
from paraminit.resuming.restore import restore

_FSDP_FORMATS = {"FULL_STATE_DICT": SavedBy.FSDP_FULL, "SHARDED_STATE_DICT": SavedBy.FSDP_SHARDED}
_ADVICE = "To start a new optimizer from these weights, load them as a model, and do not resume."


class ResumeJob(NamedTuple):
    """The objects that a checkpoint is restored into. `model` includes its engine's wrapper."""

    model: Any
    optimizer: Any = None
    scheduler: Any = None
    scaler: Any = None


@dataclasses.dataclass
class Resume:
    """The progress of one resume.

    Attributes:
        job: Returns the objects to restore into. `Trainer` makes its optimizer between the steps.
        owner: The `Trainer` or `Accelerator`, if there is one.
        certain: The parts that the stock code will ask for, with no other code in between.
        strict: Whether the keys of the weights must match exactly. It is passed on to `restore`.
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
        self.origins_of = functools.cache(producers.origins_of)

    def take_foreign(self, folder: Path, parts: StatePart) -> None:
        """Restore `parts`, and all certain parts, from a foreign checkpoint."""
        self.is_foreign, saved_by = True, self.origins_of(folder)
        # With several origins, `restore` refuses the folder and names them.
        origin = next(iter(saved_by)) if len(saved_by) == 1 else None
        self.take(folder, (parts | self.certain) & ~self.unwanted, origin)

    def take(
        self, folder: Path, parts: StatePart, origin: SavedBy | None, as_stock: bool = False
    ) -> None:
        """Restore the `parts` that are not done yet, and log the result. All ranks must call it.

        With `as_stock`, raise unless the result is sure to equal that of Accelerate's FSDP loaders.
        """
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
        # `restore` gets the optimizer with the weights, unless only weights are asked for.
        # DeepSpeed's optimizer then gets the exact master weights, even if its state is not
        # restored.
        has_masters = StatePart.WEIGHTS in parts and parts != StatePart.WEIGHTS
        # A scheduler needs the optimizer too, whose groups order its lists.
        has_scheduler = StatePart.SCHEDULER in parts and job.scheduler is not None
        is_needed = has_masters or has_scheduler or StatePart.OPTIMIZER in parts
        optimizer = job.optimizer if is_needed else None
        line = restore(job.model, folder, optimizer, self.strict, request).notes[0]
        # Weights and optimizer count as done only if they were certain. Otherwise a subclass may
        # load them a second time, and from another folder.
        self.done |= parts & (self.certain | StatePart.SCHEDULER | StatePart.LOSS_SCALE)
        if not line.startswith("Restored nothing"):
            handover.log(line, launcher.rank())


_current = contextvars.ContextVar[Resume | None]("resume", default=None)


def current() -> Resume | None:
    """Return the resume of the enclosing `running` block, or None."""
    return _current.get()


@contextlib.contextmanager
def running(resume: Resume | None) -> Iterator[None]:
    """Make `resume` the current resume inside the `with` block."""
    token = _current.set(resume)
    try:
        yield
    finally:
        _current.reset(token)


def end() -> None:
    """Clear the current resume for the rest of the enclosing `running` block."""
    _current.set(None)


def on_any_rank(is_so: bool) -> bool:
    """Return whether `is_so` is true on any rank. All ranks must call it.

    With a disk for each node, the ranks see different files, but must all take the same branch.
    """
    peers = Peers(handover.world())
    return any(peers.gather(is_so).values()) if peers else is_so


def fsdp_format(accelerator: Any) -> SavedBy | None:
    """Return the checkpoint format that the FSDP plugin is set to.

    Return None for a format with a file for each rank, which only the stock code reads.
    """
    return _FSDP_FORMATS.get(accelerator.state.fsdp_plugin.state_dict_type.name)


def is_foreign_to_fsdp(found: set[SavedBy], accelerator: Any) -> bool:
    """Return whether the formats `found` in a folder lack the one that FSDP is set to.

    The number of ranks does not matter, since FSDP reads its own format on any number.
    """
    own_format = fsdp_format(accelerator)
    return own_format is not None and bool(found) and own_format not in found


def is_plain(accelerator: Any) -> bool:
    """Return whether the model is whole on each rank, and saved as one process would save it."""
    return accelerator.distributed_type not in ("DEEPSPEED", "FSDP", "MEGATRON_LM", "XLA")
