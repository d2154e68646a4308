"""Track which tape records the files that a thread opens, and finish the readers' placeholders."""

import contextlib
from collections.abc import Iterator

import torch

from paraminit import tape
from paraminit.tape.current import current_block
from paraminit.weights.checkpoint import MemoryTensor

# `Generator.set_state` reads a tensor's memory directly, so a placeholder would not be filled. The
# CPU generator's state has 5,056 bytes.
GENERATOR_STATE_BYTES = 8 << 10


def files_tape() -> tape.Tape | None:
    """Return the tape that records this thread's files, or None if they are read as usual."""
    return current_block.files_tape


@contextlib.contextmanager
def reading_into(block: tape.Tape | None) -> Iterator[None]:
    """Set this thread's `files_tape` for the `with` block. None turns deferral off."""
    outer, current_block.files_tape = files_tape(), block
    try:
        yield
    finally:
        current_block.files_tape = outer


def deferred(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return the placeholder of a whole checkpoint tensor on `device`, as a reader should.

    A short vector of bytes may be a generator's state, so it is filled at once.
    """
    if tensor.dtype == torch.uint8 and tensor.dim() == 1 and len(tensor) <= GENERATOR_STATE_BYTES:
        tape.settle(tensor, "bytes that may be a generator's state")
    return tensor.to(device)


class ReadWhole(MemoryTensor):
    """A tensor that its reader had to load into memory. `slow_path` tells the report why."""

    def __init__(self, tensor: torch.Tensor, label: str, slow_path: str) -> None:
        super().__init__(tensor, label)
        self.slow_path = slow_path
