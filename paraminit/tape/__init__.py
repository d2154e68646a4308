"""Placeholders, the recording of what is done to them, and its replay by region.

This folder knows nothing of modules or ranks.
"""

from paraminit.tape.cell import Tape, why_early
from paraminit.tape.geometry import Region
from paraminit.tape.lifecycle import (
    Staging,
    destined_for,
    hold,
    real_class,
    retire,
    set_real_class,
    undo_on_error,
    was_sharded,
)
from paraminit.tape.nodes import Source
from paraminit.tape.placeholder import Placeholder, attributes, is_pending, settle
from paraminit.tape.recorder import record
from paraminit.tape.history import History, Recording, from_source, recording
from paraminit.tape.replay import Findings, replaying

__all__ = [
    "Findings",
    "History",
    "Placeholder",
    "Recording",
    "Region",
    "Source",
    "Staging",
    "Tape",
    "attributes",
    "destined_for",
    "from_source",
    "hold",
    "is_pending",
    "real_class",
    "record",
    "recording",
    "replaying",
    "retire",
    "set_real_class",
    "settle",
    "undo_on_error",
    "was_sharded",
    "why_early",
]
