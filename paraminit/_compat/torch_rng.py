"""The byte layout of the CPU generator's state, and a guard against torch's modes.

The generator is a Mersenne Twister. Its state has a header with the seed and a cursor, a *window*
of 624 words, and cached normal samples. torch keeps each 32-bit word in 64 bits, so a *packed*
state needs only half the space.
"""

import contextlib
import ctypes
import struct
from collections.abc import Callable, Iterator

import numpy as np
import torch

WORDS = 624
STATE_BYTES = 5056
# The state has the seed, `left`, `seeded` and `next`, then the words in 64 bits each, and then the
# cached normal samples.
_LEFT, _CURSOR, _WINDOW, _CACHED = 8, struct.Struct("=iiQ"), 24, 24 + 8 * WORDS
_Header = ctypes.c_char * _WINDOW
_PACKED_WINDOW = 4 * WORDS
_PACKED_BYTES = STATE_BYTES - _PACKED_WINDOW

MoveWindow = Callable[[int, int], None]
"""A function that takes the address of a state's 624 words and a count, and advances the words that
far along the sequence."""


def state_bytes(state: torch.Tensor) -> bytes:
    return ctypes.string_at(state.data_ptr(), state.nbytes)


def pack(raw: bytes) -> bytes:
    """Return a state in half the space: its words in 32 bits each, and then the other fields.

    A state of any other size than the CPU generator's is returned unchanged.
    """
    if len(raw) != STATE_BYTES:
        return raw
    window = np.frombuffer(raw, np.uint64, WORDS, _WINDOW).astype(np.uint32)
    return window.tobytes() + raw[:_WINDOW] + raw[_CACHED:]


def unpack(packed: bytes) -> torch.Tensor:
    """Return the tensor that `get_state` had returned for a packed state."""
    raw = packed
    if len(packed) == _PACKED_BYTES:
        window = np.frombuffer(packed, np.uint32, WORDS).astype(np.uint64)
        rest = packed[_PACKED_WINDOW:]
        raw = rest[:_WINDOW] + window.tobytes() + rest[_WINDOW:]
    # Unlike torch's factories, `get_state` is seen by no mode and no default device.
    state = torch.Generator("cpu").get_state()
    if state.numel() != len(raw):
        raise RuntimeError("This generator state was saved by an incompatible version of torch.")
    ctypes.memmove(state.data_ptr(), raw, len(raw))
    return state


def words_used(packed: bytes) -> int:
    """Return how many words of a packed state's window have been drawn already."""
    return WORDS + 1 - _CURSOR.unpack_from(packed, _PACKED_WINDOW + _LEFT)[0]


def seed_of(packed: bytes) -> int:
    """Return what `initial_seed()` gives for a packed state."""
    return int(struct.unpack_from("=Q", packed, _PACKED_WINDOW)[0])


def advance(state: torch.Tensor, count: int, move_window: MoveWindow) -> None:
    """Change `state` as drawing `count` words would. torch moves its window 624 words at a time."""
    if not count:
        return
    address = state.data_ptr()
    header = _Header.from_address(address)
    left, seeded, _ = _CURSOR.unpack_from(header, _LEFT)
    blocks, last = divmod(WORDS - left + count, WORDS)
    if blocks:
        move_window(address + _WINDOW, blocks * WORDS)
    _CURSOR.pack_into(header, _LEFT, WORDS - last, seeded, last + 1)


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Hide the `with` block from the caller's modes, which may fake, record or count its calls."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield
