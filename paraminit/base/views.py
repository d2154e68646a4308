"""Integer arithmetic on strided views of a flat storage, above all their intersection.

A replay must know which elements of a wanted view a write has touched, without listing the
elements. `intersect` reads each storage index as a mixed-radix number: the written view's strides
are the place values, so the digits are indices into that view. It cuts the wanted view wherever a
digit would carry or leave its range. Each remaining piece lies wholly inside or wholly outside the
written view, and is itself a strided view.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

import torch

from paraminit.base.boxes import Region

MAX_CUTS = 2048  # `intersect` raises `IrregularOverlap` after looking at this many pieces
# A model has many tensors of few shapes, so caching these computations pays.
cached = lru_cache(maxsize=1024)


class IrregularOverlap(Exception):
    """Two views meet in too many separate boxes to be worth following."""


class View(NamedTuple):
    """The shape, strides and offset that select a tensor's elements from its storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def of(tensor: torch.Tensor) -> "View":
        return View(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @staticmethod
    def contiguous(shape: Sequence[int]) -> "View":
        return _contiguous((*shape,))

    @staticmethod
    @cached
    def flat(numel: int) -> "View":
        return View((numel,), (1,))

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    @cached
    def end(self) -> int:
        """The storage index just past the view's last element."""
        end = self.offset + 1
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size == 0:
                return self.offset
            end += (size - 1) * stride
        return end

    @property
    @cached
    def is_contiguous(self) -> bool:
        step = 1
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if size != 1 and stride != step:
                return False
            step *= size
        return True

    @property
    @cached
    def is_nested(self) -> bool:
        """Whether each stride steps over all smaller dimensions, so no element appears twice."""
        reach = 0
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride <= reach:
                return False
            reach += (size - 1) * stride
        return True

    @cached
    def packed(self) -> "View":
        """Return the view without gaps, at offset 0, whose dimensions have this memory order."""
        strides, step = [0] * len(self.shape), 1
        for dim in sorted(range(len(self.shape)), key=lambda dim: (self.strides[dim], -dim)):
            strides[dim] = step
            step *= self.shape[dim] or 1
        return View(self.shape, tuple(strides))

    @cached
    def expand(self, shape: tuple[int, ...]) -> "View":
        if shape == self.shape:
            return self
        strides = (0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True))
        return View(shape, (0,) * (len(shape) - len(self.shape)) + tuple(strides), self.offset)

    def unexpanded(self) -> "View":
        """Return this view with its broadcast dimensions cut to size 1."""
        if 0 not in self.strides:
            return self
        shape = (n if s else min(n, 1) for n, s in zip(self.shape, self.strides, strict=True))
        return View(tuple(shape), self.strides, self.offset)

    def box(self, region: Region) -> "View":
        """Return the view of `region`, as indexing a tensor with those slices would."""
        shape, strides, offset = list(self.shape), list(self.strides), self.offset
        for dim, part in enumerate(region):
            indices = range(self.shape[dim])[part]
            shape[dim] = len(indices)
            offset += indices.start * strides[dim]
            strides[dim] *= indices.step
        return View(tuple(shape), tuple(strides), offset)

    def on(self, flat: torch.Tensor) -> torch.Tensor:
        """Apply this view to real memory. The offset counts from the first element of `flat`."""
        return flat.as_strided(self.shape, self.strides, flat.storage_offset() + self.offset)


@cached
def _contiguous(shape: tuple[int, ...]) -> View:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return View(shape, tuple(reversed(strides)))


@cached
def coalesce(*views: View) -> Sequence[View]:
    """Rewrite views of one shape in as few dimensions as possible, keeping their elements paired.

    The dimensions are sorted into the memory order of the first view.
    """
    if all(view.is_contiguous for view in views):
        return [View((view.numel,), (1,), view.offset) for view in views]
    dims = zip(views[0].shape, zip(*(view.strides for view in views), strict=True), strict=True)
    shape: list[int] = []
    columns: list[tuple[int, ...]] = []
    for size, strides in sorted(dims, key=lambda dim: dim[1], reverse=True):
        if size == 1:
            continue
        if columns and columns[-1] == tuple(stride * size for stride in strides):
            shape[-1] *= size
            columns[-1] = strides
        else:
            shape.append(size)
            columns.append(strides)
    rows = zip(*columns, strict=True)
    return [View(tuple(shape), row, view.offset) for row, view in zip(rows, views, strict=True)]


class Piece(NamedTuple):
    """Two views of one shape: the elements wanted from a storage, and where to put them."""

    source: View
    target: View

    def narrow(self, dim: int, start: int, stop: int) -> "Piece":
        region = (slice(None),) * dim + (slice(start, stop),)
        return Piece(self.source.box(region), self.target.box(region))

    def halves(self, dim: int, at: int) -> list["Piece"]:
        return [self.narrow(dim, 0, at), self.narrow(dim, at, self.source.shape[dim])]

    def fold(self, dim: int, inner: int) -> "Piece":
        """Unflatten a dimension into rows of `inner` elements."""

        def fold(view: View) -> View:
            shape, strides = list(view.shape), list(view.strides)
            shape[dim : dim + 1] = shape[dim] // inner, inner
            strides[dim : dim + 1] = strides[dim] * inner, strides[dim]
            return View(tuple(shape), tuple(strides), view.offset)

        return Piece(fold(self.source), fold(self.target))

    def chunks(self, limit: int, dim: int = 0) -> Iterator["Piece"]:
        """Cut into nearly equal pieces of at most `limit` elements, outer dimensions first."""
        numel = self.source.numel
        if numel <= limit:
            yield self
            return
        size = self.source.shape[dim]
        count = -(-size // max(limit // (numel // size), 1))
        step = -(-size // count)
        for start in range(0, size, step):
            yield from self.narrow(dim, start, start + step).chunks(limit, dim + 1)


class Hit(NamedTuple):
    """A piece that lies inside a view, with its position in that view's own indices.

    `corner` is the index of the piece's first element. `steps[i][j]` is how far the view's index
    `i` moves for one step along the piece's dimension `j`.
    """

    piece: Piece
    corner: list[int]
    steps: list[list[int]]  # indexed by the view's dimension, then by the piece's

    def through(self, other: View) -> View:
        """Return the elements at this hit's indices in `other`, which has the view's shape."""
        shape = self.piece.source.shape
        offset, strides = other.offset, [0] * len(shape)
        for stride, index, steps in zip(other.strides, self.corner, self.steps, strict=False):
            offset += index * stride
            for dim, step in enumerate(steps):
                strides[dim] += step * stride
        return View(shape, tuple(strides), offset)


@cached
def intersect(piece: Piece, view: View) -> tuple[Sequence[Hit], Sequence[Piece]]:
    """Cut `piece` into the parts inside `view` and those outside.

    `view.is_nested` must be true, and the view's strides must be in falling order.
    """
    levels = list(zip(view.shape, view.strides, strict=True))
    if not levels or levels[-1][1] > 1:
        levels.append((1, 1))  # the gaps between elements
    inside: list[Hit] = []
    outside: list[Piece] = []
    stack = [piece]
    for _ in range(MAX_CUTS):
        piece = stack.pop()
        located = _locate(piece, view.offset, levels)
        if located is None:
            outside.append(piece)
        elif isinstance(located, Hit):
            inside.append(located)
        else:
            stack += located
        if not stack:
            return inside, outside
    raise IrregularOverlap


def overlaps(first: View, second: View) -> bool:
    """Return whether two views of one storage may share an element. `second` must be nested."""
    if first.end <= second.offset or second.end <= first.offset:
        return False
    try:
        return bool(intersect(Piece(first, first), coalesce(second)[0])[0])
    except IrregularOverlap:
        return True


def _locate(piece: Piece, origin: int, levels: list[tuple[int, int]]) -> Hit | list[Piece] | None:
    """Return a `Hit` if the piece is inside a view, None if outside, or else smaller pieces.

    The view starts at `origin`, and `levels` are its sizes and strides. The piece's addresses are
    read as mixed-radix digits, and the piece is cut where a digit would carry.
    """
    shape = piece.source.shape
    rest = piece.source.offset - origin
    rests = [s if n > 1 else 0 for n, s in zip(shape, piece.source.strides, strict=True)]
    hit = Hit(piece, [], [])
    for size, stride in levels:
        if rest >= size * stride or rest + _reach(shape, rests) < 0:
            return None
        index, rest = divmod(rest, stride)
        steps = [step // stride for step in rests]
        rests = [step % stride for step in rests]
        if rest + _reach(shape, rests) >= stride:
            return _cut_at_carry(piece, rest, rests, stride)
        if index < 0 or index + _reach(shape, steps) >= size:
            return piece.halves(*_crossing(shape, index, steps, 0 if index < 0 else size))
        hit.corner.append(index)
        hit.steps.append(steps)
    return hit


def _reach(shape: tuple[int, ...], steps: list[int]) -> int:
    """Return the distance from the first element of a strided box to its last."""
    return sum((size - 1) * step for size, step in zip(shape, steps, strict=True))


def _crossing(shape: tuple[int, ...], start: int, steps: list[int], bound: int) -> tuple[int, int]:
    """Return where to cut: the coarsest dimension, and its first index that reaches `bound`.

    The index is at least 1. It reaches `bound` if any element at that index does.
    """
    step = max(steps)
    dim = steps.index(step)
    slab = _reach(shape, steps) - (shape[dim] - 1) * step
    return dim, max(-((start + slab - bound) // step), 1)


def _cut_at_carry(piece: Piece, rest: int, rests: list[int], stride: int) -> list[Piece]:
    """Cut a piece whose addresses run over a multiple of `stride`.

    `rest` and `rests` are the piece's offset and strides, modulo `stride`.
    """
    shape = piece.source.shape
    dim, at = _crossing(shape, rest, rests, stride)
    if at == 1 or at * rests[dim] != stride:
        return piece.halves(dim, at)
    # The carry comes every `at` indices, so whole periods make one box with one more dimension.
    tail = shape[dim] % at
    return piece.halves(dim, shape[dim] - tail) if tail else [piece.fold(dim, at)]
