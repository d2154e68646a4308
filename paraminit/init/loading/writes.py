"""Put this rank's part of a source into a tensor, lazy or real."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from paraminit import tape
from paraminit.engines import zero
from paraminit.engines.dtensor import local, owned_boxes
from paraminit.errors import WeightsError
from paraminit.init.progress import Progress
from paraminit.weights.boxes import boxes_of_range, overlap, relative, shape_of, whole


class Write(NamedTuple):
    """`source` goes into the leading corner of `tensor`: all of it, if their shapes agree."""

    tensor: torch.Tensor
    source: tape.Source

    @property
    def is_lazy(self) -> bool:
        return tape.is_pending(local(self.tensor))

    def record(self) -> None:
        """Replay will read straight into the final memory, and skip what this overwrites."""
        tape.hold(local(self.tensor))
        values = tape.from_source(self.source)
        with torch.no_grad():
            for box, destination in self._parts():
                destination.copy_(values[box])

    def read(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """For a real tensor: views of it, and the values that they are to get."""
        copies = []
        for box, destination in self._parts():
            values = destination.new_empty(destination.shape)
            self.source.read(box, values)
            copies.append((destination.detach(), values))
        return copies

    def _parts(self) -> Iterator[tuple[tape.Region, torch.Tensor]]:
        for box, memory in _owned(self.tensor):
            if (shared := overlap(box, whole(self.source.shape))) is not None:
                yield shared, memory[relative(shared, box)]


@torch.no_grad()
def overwrite(writes: list[Write], undo: contextlib.ExitStack) -> None:
    """Read everything for real tensors before changing any. Their old values wait in `undo`."""
    copies = []
    sizes = [write.source.shape.numel() * write.tensor.element_size() for write in writes]
    with Progress("Loading", sum(sizes)) as progress:
        for write, size in zip(writes, sizes, strict=True):
            copies += write.read()
            progress.advance(size)
    copies.reverse()
    while copies:
        destination, values = copies.pop()
        undo.callback(destination.copy_, destination.clone())
        destination.copy_(values)


def _owned(tensor: torch.Tensor) -> Iterator[tuple[tape.Region, torch.Tensor]]:
    if zero.is_partitioned(tensor):
        yield from _partition(tensor)
        if not tensor.numel():  # else ZeRO-3 also has it gathered just now
            return
    for box, place in owned_boxes(tensor):
        yield box, local(tensor)[place]


def _partition(parameter: Any) -> Iterator[tuple[tape.Region, torch.Tensor]]:
    """Of a parameter that ZeRO-3 has already cut into runs of its flat elements."""
    if zero.is_on_disk(parameter):
        raise WeightsError(
            "Cannot load into ZeRO-3 partitions that are already on NVMe. Pass weights= to the "
            "materialize call that makes them."
        )
    with zero.own_values("A parameter", parameter) as (rest, start, _):
        for box in boxes_of_range(zero.whole_shape(parameter), start, start + len(rest)):
            shape = torch.Size(shape_of(box))
            yield box, rest[: shape.numel()].view(shape)
            rest = rest[shape.numel() :]
