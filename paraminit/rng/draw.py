"""The description of one random fill."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
GROUP = 16
"""`normal_` turns this many uniform samples at a time into as many normal ones."""

_LARGEST = {dtype: torch.finfo(dtype).max for dtype in FLOATS}


class Bounds(NamedTuple):
    """A closed interval. Its ends are representable in the dtype that is compared with it."""

    low: float
    high: float

    def reject(self, values: np.ndarray) -> np.ndarray:
        """Return the mask of the values that are out of bounds."""
        return (values < self.low) | (values > self.high)


class Draw(NamedTuple):
    """One in-place fill of a whole dense tensor. Element i is the i-th in memory.

    `kind` names the tensor method without its underscore, and `params` are its arguments.
    """

    kind: str
    dtype: torch.dtype
    numel: int
    params: tuple[Any, ...]

    def bounds(self) -> tuple[float, float] | None:
        """Return a closed interval that contains every value this draw can produce."""
        if self.kind == "bernoulli":
            return 0.0, 1.0
        if self.kind == "random":
            low, high = self.params[0], self.params[1] - 1
            if max(-low, high) <= 2**53:
                return float(low), float(high)
            return math.nextafter(low, -math.inf), math.nextafter(high, math.inf)
        # No uniform sample is nearer to 1 than 2**-24, or 2**-53 in float64.
        if self.kind == "normal":
            mean, std = self.params
            reach = std * (8.6 if self.dtype == torch.float64 else 5.8)
            return _widened(mean - reach, mean + reach, self.dtype)
        if self.kind == "exponential":
            return 0.0, _widened(0.0, 37 / self.params[0], self.dtype)[1]
        return _widened(self.params[0], self.params[1], self.dtype)

    def run(self, out: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        """Fill `out` with torch's own kernel."""
        return getattr(out, self.kind + "_")(*self.params, generator=generator)

    def empty(self, numel: int) -> torch.Tensor:
        return torch.empty(numel, dtype=self.dtype, device="cpu")


def _widened(low: float, high: float, dtype: torch.dtype) -> tuple[float, float]:
    """Widen an interval to allow for rounding the parameters, the arithmetic and the result."""
    info = torch.finfo(dtype)
    slack = 2 * info.eps * max(abs(low), abs(high)) + info.tiny
    low, high = low - slack, high + slack
    return (low if low >= -info.max else -math.inf), (high if high <= info.max else math.inf)


def exact_integers(dtype: torch.dtype) -> tuple[int, int]:
    """Return the ends of the widest run of integers that `dtype` represents exactly."""
    if dtype == torch.bool:
        return 0, 1
    if dtype in INTEGERS:
        return torch.iinfo(dtype).min, torch.iinfo(dtype).max
    limit = int(2 / torch.finfo(dtype).eps)
    return -limit, limit


def is_ordinary(kind: str, dtype: torch.dtype, params: tuple[Any, ...]) -> bool:
    """Return whether torch takes these arguments without an error, a warning or a special case."""
    if not all(isinstance(param, int | float) for param in params):
        return False
    if largest := _LARGEST.get(dtype):
        if kind == "normal":
            return abs(params[0]) <= largest and 0 <= params[1] <= largest
        if kind == "uniform":
            low, high = params
            return -largest <= low <= high <= largest and high - low <= largest * 0.999
        if kind == "exponential":
            return 0 < params[0] < math.inf
    elif dtype != torch.bool and dtype not in INTEGERS:
        return False
    if kind == "bernoulli":
        return 0 <= params[0] <= 1
    if kind == "random" and all(isinstance(param, int) for param in params):
        lowest, highest = exact_integers(dtype)
        return lowest <= params[0] < params[1] <= min(highest + 1, 2**63 - 1)
    return False
