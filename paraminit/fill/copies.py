"""Whether ranks that read a tensor from a checkpoint would read the same values.

Ranks whose stored tensors lie in the same place need no further proof. If there are several places,
such as a copy on each node, the ranks of each place share the work of summing it up, and the totals
must be equal. So each copy is read once.
"""

import secrets
from collections.abc import Sequence

import torch

from paraminit._compat import torch_ops
from paraminit.ranks.checksum import MODULUS, Placed, checksum
from paraminit.tape import Source
from paraminit.tape.geometry import View
from paraminit.weights.boxes import boxes_of_range, shape_of

_CHUNK_BYTES = 8 << 20


def place_of(sources: Sequence[Source]) -> object:
    """A source that cannot say where it lies, such as one in memory, is in a place of its own."""
    return [getattr(source, "place", None) or secrets.token_hex(16) for source in sources]


def partial_sum(source: Source, part: int, parts: int) -> int:
    """A checksum of one of `parts` stretches. Those of all stretches add up, modulo 2**64."""
    numel, step = source.shape.numel(), _CHUNK_BYTES // source.dtype.itemsize
    first, end, total = numel * part // parts, numel * (part + 1) // parts, 0
    with torch_ops.plain_torch():
        for start in range(first, end, step):
            for box in boxes_of_range(source.shape, start, min(start + step, end)):
                values = torch.empty(shape_of(box), dtype=source.dtype, device="cpu")
                source.read(box, values)
                total += checksum(Placed(values, View.contiguous(source.shape).box(box)))
    return total % MODULUS
