"""Jump MT19937 ahead with numpy alone, for machines without the native kernel.

The twister's step is linear over GF(2). The window that lies n words ahead is therefore an XOR of
windows among the next 19937, chosen by the terms of t**n modulo the step's characteristic
polynomial. A polynomial is a Python integer here, with one bit for each term. Short distances are
simply stepped through.
"""

import ctypes
import functools
import threading
from typing import Any

import numpy as np

from paraminit._compat.torch_rng import WORDS

DEGREE = 19937
_MIDDLE, _TWIST = 397, 0x9908B0DF
_WORTH_A_JUMP = 1 << 20
_GRAIN = 1 << 14  # nearby distances share a polynomial

_per_thread = threading.local()


@functools.cache
def term_gaps() -> tuple[int, ...]:
    """Return the distance of each lower term of the characteristic polynomial from the highest."""
    # The recurrence gives each bit of a word as a polynomial in the bit below. After 32 bits
    # the chain closes on bit 0.
    p = 1
    for bit in range(32):
        p = (p << WORDS - 1 ^ p << _MIDDLE - 1) << (bit == 31) ^ _TWIST >> bit & 1
    return tuple(gap for gap, digit in enumerate(f"{p:b}") if gap and digit == "1")


def _reduce(p: int) -> int:
    """Return `p` modulo the characteristic polynomial."""
    # Over GF(2), 1 / (1 + g) = (1 + g)(1 + g**2)(1 + g**4)..., and squaring doubles each gap.
    quotient, gaps = p >> DEGREE, list(term_gaps())
    while gaps := [gap for gap in gaps if gap < quotient.bit_length()]:
        factor = quotient
        for gap in gaps:
            quotient ^= factor >> gap
        gaps = [2 * gap for gap in gaps]
    for gap in term_gaps():
        p ^= quotient << DEGREE - gap
    return p & (1 << DEGREE) - 1


@functools.lru_cache(maxsize=1024)
def _power_of_t(exponent: int) -> bytes:
    """Return t**exponent modulo the characteristic polynomial, lowest term first."""
    rest = max(exponent.bit_length() - 14, 0)
    p = 1 << (exponent >> rest)
    for shift in reversed(range(rest)):
        squared = int(f"{p:b}", 4)
        p = _reduce(squared << (exponent >> shift & 1))
    return p.to_bytes(DEGREE // 8 + 1, "little")


def _scratch_twister() -> "np.random.MT19937":
    # Reuse one twister per thread, since seeding a new twister costs more than most moves.
    if not hasattr(_per_thread, "twister"):
        _per_thread.twister = np.random.MT19937(0)
    return _per_thread.twister


def _next_window(twister: "np.random.MT19937", blocks: int = 1) -> np.ndarray:
    """Step the twister by `blocks` whole windows, and return its state."""
    twister.random_raw(blocks * WORDS, output=False)
    return twister.state["state"]["key"]


def _load(twister: "np.random.MT19937", window: np.ndarray) -> None:
    key: Any = window.tolist()  # numpy reads it item by item
    twister.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": WORDS}}


def _jumped(twister: "np.random.MT19937", distance: int) -> np.ndarray:
    """Return the window that lies `distance` words after the twister's next window."""
    sequence = np.concatenate([_next_window(twister) for _ in range(DEGREE // WORDS + 2)])
    windows = np.lib.stride_tricks.sliding_window_view(sequence, WORDS)
    terms = np.unpackbits(np.frombuffer(_power_of_t(distance), np.uint8), bitorder="little")
    taps = np.flatnonzero(terms)
    window = np.zeros(WORDS, np.uint32)
    for first in range(0, len(taps), 128):
        window ^= np.bitwise_xor.reduce(windows[taps[first : first + 128]])
    return window


def move_window(address: int, count: int) -> None:
    """Advance the window at `address` by `count` words, a positive multiple of 624."""
    state = np.asarray((ctypes.c_uint64 * WORDS).from_address(address))
    twister = _scratch_twister()
    _load(twister, state)
    blocks = count // WORDS
    if count >= _WORTH_A_JUMP:
        jumped = blocks - 2 - (blocks - 2) % (_GRAIN // WORDS)
        _load(twister, _jumped(twister, jumped * WORDS))
        blocks -= jumped + 1
    state[:] = _next_window(twister, blocks)
