"""Rejection sampling as `trunc_normal_` does it.

Each round draws the whole tensor again, and an element keeps its first value that is within the
bounds. Only the first round is needed for every element. Later rounds are computed only at the few
elements that are still rejected.
"""

import dataclasses
import functools
import hashlib
import statistics
from collections.abc import Callable, Iterator

import numpy as np
import torch

from paraminit._compat import torch_rng
from paraminit.rng import slices, sparse
from paraminit.rng.draw import Bounds, Draw
from paraminit.rng.native import Rows
from paraminit.rng.position import Position
from paraminit.rng.rules import rule_for
from paraminit.rng.status import kernel_status

LOOK_AHEAD = 64
"""How many further rounds a search counts. `trunc_normal_` rejects at most 70% in a round, so of a
billion elements, fewer than one is left after 64.
"""

# A mask that rejects a larger share is unlikely to start a loop, so its search does not look ahead.
_HOPELESS = 0.75
_MOST_REJECTED = 1 << 17  # per chunk, which bounds a thread's memory
_LONGEST_CHUNK = 1 << 22
_LONGEST_DRAWN_CHUNK = 1 << 20  # without the native kernel, all of a chunk is in memory


@dataclasses.dataclass(frozen=True)
class Rounds:
    """The rounds of a rejection loop: `draw`, made from each of `positions` in turn.

    The values of the last round are kept even if they are out of bounds.
    """

    draw: Draw
    bounds: Bounds
    positions: tuple[Position, ...]

    def fill(self, start: int, out: torch.Tensor, row_stride: int | None = None) -> None:
        """Write the values after all rounds, as `rng.fill` does. It needs two rounds or more."""
        slices.fill(self.draw, self.positions[0], start, out, row_stride)
        rows = slices.checked_rows(self.draw, start, out, row_stride)
        with torch_rng.without_modes(), torch.inference_mode():
            span = (rows.rows - 1) * out.stride(0) + rows.columns
            carrier = torch.uint8 if out.itemsize == 1 else out.dtype  # float8 has no scatter_
            memory = out.as_strided((span if out.numel() else 0,), (1,)).view(carrier)
            for chunk in self._chunks(rows):
                indices, replacements = self._replacements(chunk)
                indices -= start
                if rows.rows > 1:
                    indices += indices // rows.stride * (out.stride(0) - rows.stride)
                values = torch.from_numpy(replacements).to(self.draw.dtype).to(out.dtype)
                memory.scatter_(0, torch.from_numpy(indices), values.view(carrier))

    def count_rejected(
        self, start: int, stop: int, map_chunks: Callable[..., Iterator[np.ndarray]] = map
    ) -> np.ndarray:
        """Count the out-of-bounds elements in [start, stop): now, and after each further round.

        The look-ahead assumes that further rounds follow directly in the stream, so that one pass
        answers a whole loop. `is_followed_by` checks that assumption.
        """
        may_be_a_loop = len(self.positions) > 1 or self._share_rejected() < _HOPELESS
        ahead = LOOK_AHEAD if may_be_a_loop else 0
        position_of = functools.cache(self._position_of)
        chunks = self._chunks(Rows(start, 1, stop - start, stop - start))
        counts = map_chunks(functools.partial(self._count, position_of, ahead), chunks)
        return sum(counts, np.zeros(ahead + 1, np.int64))

    def rejects_any_before(self, stop: int) -> bool:
        return bool(self._count(self._position_of, 0, Rows(0, 1, stop, stop))[0])

    def is_followed_by(self, position: Position) -> bool:
        """Return whether `position` lies directly after the last round in the stream."""
        return self._position_of(len(self.positions)).digest() == position.digest()

    def digest(self) -> bytes:
        """Return a hash that is equal in processes whose counts would be the same."""
        places = [position.digest() for position in self.positions]
        described = repr((self.draw, self.bounds, places, kernel_status().fingerprint))
        return hashlib.sha256(described.encode()).digest()

    def _position_of(self, number: int) -> Position:
        """Return the start of round `number`. Future rounds are assumed to follow directly."""
        if (ahead := number + 1 - len(self.positions)) <= 0:
            return self.positions[number]
        return self.positions[-1].after(ahead * rule_for(self.draw).words(self.draw)).anchored()

    def _count(self, position_of: Callable[[int], Position], ahead: int, rows: Rows) -> np.ndarray:
        """Count the rejected elements of `rows` now, and after `ahead` further rounds."""
        counts = np.zeros(len(self.positions) + ahead, np.int64)
        indices = sparse.outside(self.draw, position_of(0), rows, self.bounds)
        counts[0] = len(indices)
        for number in range(1, len(counts)):
            if not len(indices):
                break
            values = sparse.gather(self.draw, position_of(number), indices)
            indices = indices[self.bounds.reject(values)]
            counts[number] = len(indices)
        return counts[len(self.positions) - 1 :]

    def _replacements(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices that the first round rejects, and their final values."""
        indices = sparse.outside(self.draw, self.positions[0], rows, self.bounds)
        if not len(indices):
            return indices, np.empty(0)
        final = sparse.gather(self.draw, self.positions[1], indices)
        unsettled = np.flatnonzero(self.bounds.reject(final))
        for position in self.positions[2:]:
            if not len(unsettled):
                break
            final[unsettled] = values = sparse.gather(self.draw, position, indices[unsettled])
            unsettled = unsettled[self.bounds.reject(values)]
        return indices, final

    def _chunks(self, rows: Rows) -> Iterator[Rows]:
        """Cut `rows` into chunks that each have a bounded number of rejected elements."""
        longest = _LONGEST_CHUNK if sparse.is_native(self.draw) else _LONGEST_DRAWN_CHUNK
        size, share = _MOST_REJECTED, self._share_rejected()
        while size < longest and 2 * size * share <= _MOST_REJECTED:
            size *= 2  # powers of two let tensors share their jump distances
        height = max(size // max(rows.columns, 1), 1)
        for row in range(0, rows.rows, height):
            for column in range(0, rows.columns, size):
                count, width = min(height, rows.rows - row), min(size, rows.columns - column)
                yield Rows(rows.start + row * rows.stride + column, count, width, rows.stride)

    def _share_rejected(self) -> float:
        """Return the expected share of elements that one round rejects, or 1 if it is unknown."""
        if self.draw.kind != "normal" or not self.draw.params[1]:
            return 1
        normal = statistics.NormalDist(*self.draw.params)
        return 1 - normal.cdf(self.bounds.high) + normal.cdf(self.bounds.low)
