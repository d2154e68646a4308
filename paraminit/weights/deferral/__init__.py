"""Make `torch.load` and safetensors return placeholders inside an `InitContext` block.

Only the readers of files are patched. What a library does with the tensors afterwards (casts,
merged experts, ties, new heads) is its own code, which the tape records like any other. To defer a
tensor is to return its placeholder now, and to read its values when it is filled. In this folder, a
variable `block` is the tape of an `InitContext` block.

Read `block.py` first, and then `safetensors.py` or `torch_load.py`.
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
    """Defer the tensors of the files that this thread opens, and record them on `block`."""
    with _readers, reading_into(block):
        yield
