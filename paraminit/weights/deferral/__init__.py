"""Inside a block, the checkpoint files that a thread opens give placeholders.

Only the readers of files are replaced. What a library does with the tensors afterwards (casts,
merged experts, ties, new heads) is its own code, which the tape records like any other.
"""

import contextlib
from collections.abc import Iterator

from paraminit import tape
from paraminit.weights.deferral import handles
from paraminit.weights.deferral.block import reading_into

_readers = tape.SharedPatches(handles.patches)


@contextlib.contextmanager
def files_deferred(block: tape.Tape) -> Iterator[None]:
    with _readers, reading_into(block):
        yield
