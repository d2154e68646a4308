"""Move a real generator past a random fill, without running the fill."""

import threading

import torch

from paraminit._compat import torch_rng
from paraminit.rng.draw import Draw
from paraminit.rng.native import kernel
from paraminit.rng.position import Position, require_cpu
from paraminit.rng.rules import rule_for

# Draws share an anchor while they end within this many words of it, since stepping that far is
# about as quick as a jump. A longer draw gets its own anchor, so that equal slices of equal tensors
# jump equal distances, whose polynomials are cached.
_ANCHOR_REACH = 1 << 18

_lock = threading.Lock()
# The generator state that the latest skip left, with its anchor and offset. No other anchor is
# cached.
_latest: tuple[bytes, bytes, int] = (b"", b"", 0)


def skip(generator: torch.Generator, draw: Draw) -> Position:
    """Leave `generator` as running `draw` would, and return its position from before."""
    global _latest
    require_cpu(generator)
    words = rule_for(draw).words(draw)
    move_window = kernel().move_window
    with _lock:
        state = generator.get_state()
        before = torch_rng.state_bytes(state)
        expected, anchor, offset = _latest
        if offset + words > _ANCHOR_REACH or before != expected:
            anchor, offset = torch_rng.pack(before), 0
        torch_rng.advance(state, words, move_window)
        generator.set_state(state)
        has_room = offset + words <= _ANCHOR_REACH
        _latest = (torch_rng.state_bytes(state) if has_room else b"", anchor, offset + words)
    return Position(anchor, offset, generator is not torch.default_generator)
