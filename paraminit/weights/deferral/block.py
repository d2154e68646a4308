"""The block that a thread's files belong to, and the placeholders that they give."""

import contextlib
from collections.abc import Iterator

import torch

from paraminit import tape
from paraminit.tape.current import current_block
from paraminit.weights.checkpoint import MemoryTensor

# `Generator.set_state` reads a tensor's memory without asking it. The CPU's state has 5,056 bytes.
GENERATOR_STATE_BYTES = 8 << 10


def files_tape() -> tape.Tape | None:
    return current_block.files_tape


@contextlib.contextmanager
def reading_into(block: tape.Tape | None) -> Iterator[None]:
    outer, current_block.files_tape = files_tape(), block
    try:
        yield
    finally:
        current_block.files_tape = outer


def deferred(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """What a reader gives for the placeholder of a whole stored tensor."""
    if tensor.dtype == torch.uint8 and tensor.dim() == 1 and len(tensor) <= GENERATOR_STATE_BYTES:
        tape.settle(tensor, "bytes that may be a generator's state")
    return tensor.to(device)


class ReadWhole(MemoryTensor):
    """A tensor that its reader had to put in memory. As a source it carries that to the report."""

    def __init__(self, tensor: torch.Tensor, label: str, slow_path: str) -> None:
        super().__init__(tensor, label)
        self.slow_path = slow_path
