"""Placeholders, the recording of what is done to them, and its replay by region.

The tape never communicates, and never decides what a rank holds. It does recognise calls from
torch.distributed, to record which tensor a shard was cut from.
"""

# ruff: noqa: F401
from paraminit.tape.capture.recorder import is_recording, record
from paraminit.tape.capture.recutting import is_shard_of, recut
from paraminit.tape.history import (
    History,
    Origin,
    Recording,
    copies_of,
    is_drawn_after_sharding,
    recording,
)
from paraminit.tape.lifecycle import (
    Staging,
    destined_for,
    follow_move,
    from_source,
    is_bound,
    keep_lazy,
    misalign,
    real_class,
    retire,
    set_real_class,
    snapshot,
    storage_of,
    supply,
    was_sharded,
)
from paraminit.tape.replay.run import read_source
from paraminit.tape.replay.session import Findings, Session, replaying
from paraminit.tape.tensor.cell import Tape
from paraminit.tape.tensor.early_fills import why_early
from paraminit.tape.tensor.parameters import PLAIN_PARAMETERS, parameter_subclasses
from paraminit.tape.tensor.placeholder import (
    Placeholder,
    attributes,
    is_pending,
    parameter_class_being_made,
    settle,
)
from paraminit.tape.tensor.sharding import Lease
