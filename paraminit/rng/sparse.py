"""Compute a few elements of a random fill: those out of bounds, or those at given indices."""

import functools
import math

import numpy as np
import torch

from paraminit._compat import torch_rng
from paraminit.rng import native
from paraminit.rng.draw import GROUP, Bounds, Draw
from paraminit.rng.native import Rows
from paraminit.rng.position import Position
from paraminit.rng.rules import rule_for
from paraminit.rng.slices import fill

_UNIFORMS = 1 << 24  # how many values a uniform sample can take
_PIECE = 1 << 20  # elements that torch's kernel draws at a time


def is_native(draw: Draw) -> bool:
    """Return whether the native kernel can search this draw without making all its values."""
    has_sampler = draw.kind == "normal" and rule_for(draw).variant is not None
    return has_sampler and _agrees_with_whole_fills(native.kernel().library, draw.dtype)


@functools.cache
def _agrees_with_whole_fills(library: object, dtype: torch.dtype) -> bool:
    """Check the native search against an ordinary fill. `library` is only a cache key."""
    draw, bounds = Draw("normal", dtype, 1 << 13, (0.0137, 1.7093)), Bounds(-3, 3.5)
    rows = Rows(0, 1, draw.numel, draw.numel)
    with torch_rng.without_modes():
        position = Position.of(torch.Generator("cpu").manual_seed(4))
    whole, threshold = _values(draw, position, rows), _least_radius(draw, bounds)
    indices = native.outside(draw, position.anchor, 0, rows, draw.numel, threshold, bounds)
    return np.array_equal(
        np.sort(indices), np.flatnonzero(bounds.reject(whole))
    ) and np.array_equal(native.gather(draw, position.anchor, 0, indices), whole[indices])


def outside(draw: Draw, position: Position, rows: Rows, bounds: Bounds) -> np.ndarray:
    """Return the indices in `rows` whose values are out of bounds, in the order `gather` needs."""
    if not is_native(draw):
        indices = np.flatnonzero(bounds.reject(_values(draw, position, rows)))
        return rows.start + indices + indices // rows.columns * (rows.stride - rows.columns)
    end, threshold = _last_group(draw), _least_radius(draw, bounds)
    indices = native.outside(draw, position.anchor, position.offset, rows, end, threshold, bounds)
    if rows.stop <= end:
        return indices
    last = end + np.flatnonzero(bounds.reject(_values(draw, position, Rows(end, 1, GROUP, GROUP))))
    is_in_a_row = (last - rows.start) % rows.stride < rows.columns
    return np.concatenate([indices, last[is_in_a_row & (rows.start <= last) & (last < rows.stop)]])


def gather(draw: Draw, position: Position, indices: np.ndarray) -> np.ndarray:
    """Return the values at `indices`, a non-empty subsequence of what `outside` returned."""
    if not is_native(draw):
        runs = np.split(indices, np.flatnonzero(np.diff(indices // _PIECE)) + 1)
        return np.concatenate([_gather_run(draw, position, run) for run in runs])
    if indices[-1] < (end := _last_group(draw)):
        return native.gather(draw, position.anchor, position.offset, indices)
    body = native.gather(draw, position.anchor, position.offset, indices[indices < end])
    return np.concatenate([body, _gather_run(draw, position, indices[indices >= end])])


def _gather_run(draw: Draw, position: Position, indices: np.ndarray) -> np.ndarray:
    start, count = int(indices[0]), int(indices[-1] - indices[0]) + 1
    return _values(draw, position, Rows(start, 1, count, count))[indices - start]


def _values(draw: Draw, position: Position, rows: Rows) -> np.ndarray:
    """Return the values of `rows` as a flat array, with 16-bit floats widened to float32."""
    with torch_rng.without_modes():
        out = draw.empty(rows.rows * rows.columns)
        fill(draw, position, rows.start, out.view(rows.rows, rows.columns), rows.stride)
        return out.to(torch.promote_types(draw.dtype, torch.float32)).numpy()


def _last_group(draw: Draw) -> int:
    """Return the index of the first element that `normal_` draws again, or else `draw.numel`."""
    return draw.numel - GROUP if draw.numel % GROUP else draw.numel


def _least_radius(draw: Draw, bounds: Bounds) -> int:
    """Return the least uniform sample, as an integer, whose two normals could be out of bounds.

    In Box-Muller, both normals are within sqrt(-2 log(1 - u)) standard deviations of the mean.
    """
    mean, std = np.array(draw.params, np.float32).tolist()
    room = min(mean - bounds.low, bounds.high - mean)
    if room <= 0 or not std:
        return 0
    radius = min(0.999 * room / std, 10)  # the sampler's errors are a thousand times smaller
    return math.floor(-math.expm1(-(radius**2) / 2) * _UNIFORMS) - 1
