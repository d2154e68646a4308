"""Read lazy tensors that every rank needs whole, with each rank reading only a share of them.

The tensors' bytes are laid end to end, and cut into one equal stretch for each rank. A rank reads
its stretch, and the ranks all-gather the stretches. The caller must have proved that the tensors
are equal on all ranks.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from paraminit.base.boxes import boxes_of_range
from paraminit.base.raw import as_bytes
from paraminit.base.source import Source
from paraminit.fill.copies import joined
from paraminit.ranks import launcher
from paraminit.ranks.peers import Ballot, Peers
from paraminit.weights.codes import read_box


def ranks_among(peers: Peers, ballot: Ballot) -> list[int]:
    """Return the global ranks of all peers, in order.

    All ranks must call it, inside the `peers.together()` that gave `ballot`.
    """
    with peers.collectives(ballot):
        return sorted(peers.gather(True))


def read_together(
    sources: Sequence[Source], ranks: list[int], peers: Peers, ballot: Ballot
) -> list[torch.Tensor]:
    """Return the flattened values of each source, on the CPU.

    All ranks must call it, inside the `peers.together()` that gave `ballot`.
    """
    sizes = [source.shape.numel() * source.dtype.itemsize for source in sources]
    turn = ranks.index(launcher.rank())
    low, high = (sum(sizes) * edge // len(ranks) for edge in (turn, turn + 1))
    chunks, start = [np.empty(0, np.uint8)], 0
    for source, size in zip(sources, sizes, strict=True):
        chunks += _read_bytes(
            source, min(max(low - start, 0), size), min(max(high - start, 0), size)
        )
        start += size
    with peers.collectives(ballot):
        stretches = peers.gather(np.concatenate(chunks))
    parts = torch.from_numpy(joined(stretches)).split(sizes)
    # Clone each part, since its offset in the gathered bytes may not be aligned for its dtype.
    return [part.clone().view(source.dtype) for part, source in zip(parts, sources, strict=True)]


def _read_bytes(source: Source, low: int, high: int) -> Iterator[np.ndarray]:
    """Yield the bytes of `source` from `low` to `high`.

    An element that an edge cuts in two belongs to the later stretch.
    """
    size = source.dtype.itemsize
    for box in boxes_of_range(source.shape, low // size, high // size):
        yield as_bytes(read_box(source, box, source.dtype)).numpy()
