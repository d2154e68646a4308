"""Placeholders, the recording of what is done to them, and its replay by region.

This folder knows nothing of modules or ranks.
"""

from paraminit.tape.cell import Tape, why_early
from paraminit.tape.geometry import Region
from paraminit.tape.history import (
    History,
    Origin,
    Recording,
    from_source,
    is_drawn_after_sharding,
    recording,
)
from paraminit.tape.lifecycle import (
    Staging,
    destined_for,
    hold,
    real_class,
    retire,
    set_real_class,
    snapshot,
    storage_of,
    was_sharded,
)
from paraminit.tape.nodes import Source
from paraminit.tape.patches import Patch, SharedPatches
from paraminit.tape.placeholder import (
    PLAIN_PARAMETERS,
    Placeholder,
    attributes,
    is_pending,
    parameter_class_being_made,
    parameter_subclasses,
    settle,
)
from paraminit.tape.recorder import is_recording, record
from paraminit.tape.replay import Findings, Session, replaying

__all__ = [
    "PLAIN_PARAMETERS",
    "Findings",
    "History",
    "Origin",
    "Patch",
    "Placeholder",
    "Recording",
    "Region",
    "Session",
    "SharedPatches",
    "Source",
    "Staging",
    "Tape",
    "attributes",
    "destined_for",
    "from_source",
    "hold",
    "is_drawn_after_sharding",
    "is_pending",
    "is_recording",
    "parameter_class_being_made",
    "parameter_subclasses",
    "real_class",
    "record",
    "recording",
    "replaying",
    "retire",
    "set_real_class",
    "settle",
    "snapshot",
    "storage_of",
    "was_sharded",
    "why_early",
]
