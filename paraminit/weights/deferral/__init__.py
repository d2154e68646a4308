"""Inside a block, the checkpoint files that a thread opens give placeholders.

Only the readers of files are replaced. What a library does with the tensors afterwards (casts,
merged experts, ties, new heads) is its own code, which the tape records like any other.
"""

import contextlib
import itertools
from collections.abc import Iterator

from paraminit import tape
from paraminit.base.patches import SharedPatches
from paraminit.weights.deferral import recovery, safetensors, torch_load
from paraminit.weights.deferral.block import reading_into

_readers = SharedPatches(
    lambda: itertools.chain(safetensors.patches(), torch_load.patches(), recovery.patches())
)


@contextlib.contextmanager
def files_deferred(block: tape.Tape) -> Iterator[None]:
    with _readers, reading_into(block):
        yield
