"""Copy this rank's shard of a source into a tensor, lazy or real."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from paraminit import engines, tape
from paraminit.base.boxes import Region, overlap, relative, whole
from paraminit.base.source import Source
from paraminit.ranks.dtensor import local
from paraminit.ranks.progress import Progress


class Transfer(NamedTuple):
    """A copy of `source` into `tensor`. If the shapes differ, only their overlap is copied.

    The overlap starts at index 0 in each dimension.
    """

    tensor: torch.Tensor
    source: Source

    @property
    def is_lazy(self) -> bool:
        return tape.is_pending(local(self.tensor))

    def record(self) -> None:
        """Record the copy on the tape of a lazy tensor.

        The replay will read straight into the final memory, and skip the steps that this
        overwrites.
        """
        tape.keep_lazy(local(self.tensor))
        values = tape.from_source(self.source)
        with torch.no_grad():
            for box, destination in self._parts():
                destination.copy_(values[box])

    def read(self, on_host: bool) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Start reading for a real tensor, and return pairs of a view of it and its new values.

        The values are complete only when the caller's `tape.replaying` ends.
        """
        copies = []
        for box, destination in self._parts():
            device = "cpu" if on_host else destination.device
            values = destination.new_empty(destination.shape, device=device)
            tape.read_source(self.source, box, values)
            copies.append((destination.detach(), values))
        return copies

    def _parts(self) -> Iterator[tuple[Region, torch.Tensor]]:
        """Yield each box of the source that this rank holds, with the memory that it goes to."""
        for box, memory in engines.owner_of(self.tensor).destinations(self.tensor):
            if (shared := overlap(box, whole(self.source.shape))) is not None:
                yield shared, memory[relative(shared, box)]


@torch.no_grad()
def overwrite(
    transfers: list[Transfer], undo: contextlib.ExitStack, threads: int, on_host: bool
) -> None:
    """Read the new values of all real tensors, and only then copy them in.

    The old values are kept in `undo`, for a rollback. With `on_host`, the new and the old values
    wait in host memory, and not on the tensors' device.
    """
    copies = []
    sizes = [
        transfer.source.shape.numel() * transfer.tensor.element_size() for transfer in transfers
    ]
    with Progress("Loading", sum(sizes)) as progress, tape.replaying(threads):
        for transfer, size in zip(transfers, sizes, strict=True):
            copies += transfer.read(on_host)
            progress.advance(size)
    copies.reverse()
    while copies:
        destination, values = copies.pop()
        undo.callback(destination.copy_, destination.to(values.device, copy=True))
        destination.copy_(values)
