"""Arithmetic on boxes. A box is a `Region` whose slices have a start and a stop, and no step."""

from collections.abc import Iterator, Sequence
from math import prod

Region = tuple[slice, ...]

# The default `limit` of `steps`. Temporaries of this many elements should fit the CPU's cache.
STEP = 1 << 18


def box_at(corner: Sequence[int], shape: Sequence[int]) -> Region:
    return tuple(slice(start, start + size) for start, size in zip(corner, shape, strict=True))


def whole(shape: Sequence[int]) -> Region:
    return tuple(slice(0, size) for size in shape)


def shape_of(box: Region) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


def overlap(first: Region, second: Region) -> Region | None:
    """Return the intersection of two boxes, or None if it is empty."""
    pairs = zip(first, second, strict=True)
    shared = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
    return shared if all(part.start < part.stop for part in shared) else None


def relative(inner: Region, outer: Region) -> Region:
    """Return `inner` in coordinates that start at the corner of `outer`."""
    pairs = zip(inner, outer, strict=True)
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)


def absolute(inner: Region, outer: Region) -> Region:
    """Undo `relative`: add the corner of `outer` to the coordinates of `inner`."""
    pairs = zip(inner, outer, strict=True)
    return tuple(slice(a.start + b.start, a.stop + b.start) for a, b in pairs)


def boxes_of_range(shape: Sequence[int], start: int, stop: int) -> Iterator[Region]:
    """Yield the few boxes that cover, in order, a range of a tensor's row-major elements."""
    if not shape and start < stop:
        yield ()
    row = prod(shape[1:])
    while shape and start < stop:
        index, within = divmod(start, row)
        if rows := (0 if within else (stop - start) // row):
            yield (slice(index, index + rows), *whole(shape[1:]))
            start += rows * row
        else:
            end = min(stop - index * row, row)
            for inner in boxes_of_range(shape[1:], within, end):
                yield (slice(index, index + 1), *inner)
            start += end - within


def steps(box: Region, limit: int | None = None, dim: int = 0) -> Iterator[Region]:
    """Cut a box into boxes of at most `limit` elements, by default `STEP`."""
    shape, limit = shape_of(box), limit or STEP
    if prod(shape) <= limit:
        if prod(shape):
            yield box
        return
    rows = max(limit // prod(shape[dim + 1 :]), 1)
    for start in range(box[dim].start, box[dim].stop, rows):
        part = slice(start, min(start + rows, box[dim].stop))
        yield from steps((*box[:dim], part, *box[dim + 1 :]), limit, dim + 1)


def parts_of(region: Region, limit: int) -> Iterator[tuple[Region, Region]]:
    """Cut `region` into boxes of at most `limit` elements, in row-major order.

    Yields each box twice: in the tensor's coordinates, and relative to `region`.
    """
    shape = shape_of(region)
    for start in range(0, prod(shape), limit):
        for box in boxes_of_range(shape, start, min(start + limit, prod(shape))):
            yield absolute(box, region), box
