"""Run one round of a save: carry each chunk's parts from the ranks that hold them to its writer.

If the process group can send CPU tensors, each part goes straight to the writer. NCCL would open a
connection, with buffers on the GPU, for each such pair of ranks. So under NCCL each rank puts its
parts into a chunk of zeros, and a reduce adds the chunks up over connections that are already open.
A chunk that is known to have one sender, as in `serving.py`, is broadcast, which is cheaper.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from paraminit.base.raw import as_bytes
from paraminit.base.views import View
from paraminit.ranks import devices
from paraminit.ranks.peers import STOPS, Peers, world

_ALIGNMENT = 16
_TAG = 0x5A7E  # keeps these messages apart from a pipeline's pending messages


class Place(NamedTuple):
    """The location of some elements within a chunk."""

    view: View
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.view.numel * self.dtype.itemsize

    def within(self, chunk: torch.Tensor) -> torch.Tensor:
        """Return the view of these elements in the byte buffer `chunk`."""
        return self.view.on(chunk.view(self.dtype))

    def packed_in(self, memory: torch.Tensor) -> torch.Tensor:
        """View exactly `nbytes` of `memory` as a contiguous tensor of this place's shape."""
        return memory.view(self.dtype).view(self.view.shape)


class LocalValues(NamedTuple):
    """Some values that this rank holds. `read` copies them into a tensor of the place's shape."""

    place: Place
    read: Callable[[torch.Tensor], None]


class Delivery(NamedTuple):
    """One chunk of `size` bytes, as this rank sees it.

    `parts` are this rank's. `has_senders` says whether ranks other than the writer have parts. Only
    the writer uses `chunk` and `expected`.
    """

    writer: int
    size: int
    parts: list[LocalValues]
    has_senders: bool
    chunk: torch.Tensor | None = None
    expected: Mapping[int, list[Place]] = {}
    """Where the parts of each other rank go."""
    only_sender: int | None = None
    """The rank that holds all of the chunk, if there is one and all ranks know it."""


class Transport:
    """Fills chunks on a rank that is alone. Subclasses also fetch the other ranks' parts."""

    def __init__(self) -> None:
        self._errors: list[BaseException] = []

    def deliver(self, deliveries: list[Delivery]) -> list[BaseException]:
        """Fill each delivery's chunk on its writer. All ranks must call it.

        Errors are returned instead of raised, so that this rank completes the round.
        """
        self._errors = []
        self._deliver(deliveries)
        return self._errors

    def _deliver(self, deliveries: list[Delivery]) -> None:
        for delivery in deliveries:
            self._read_local_parts(delivery)

    def _read_local_parts(self, delivery: Delivery) -> None:
        if delivery.chunk is not None:
            with self._collecting_errors():
                for part in delivery.parts:
                    part.read(part.place.within(delivery.chunk))

    @contextlib.contextmanager
    def _collecting_errors(self) -> Iterator[None]:
        """Record an error of the `with` block instead of raising it."""
        try:
            yield
        except STOPS as error:
            self._errors.append(error)


class _Direct(Transport):
    """Sends each part straight to the writer, with point-to-point messages on the CPU."""

    def __init__(self, chunk_bytes: int) -> None:
        super().__init__()
        self._inbox, self._outbox = allocate(chunk_bytes), allocate(chunk_bytes)

    def _deliver(self, deliveries: list[Delivery]) -> None:
        # A writer asks for its parts before it sends any, so two writers cannot block each other.
        to_write = [delivery for delivery in deliveries if delivery.chunk is not None]
        arrivals = [arrival for delivery in to_write for arrival in self._ask_for_parts(delivery)]
        for delivery in deliveries:
            if delivery.chunk is None:
                self._send_parts(delivery)
        super()._deliver(to_write)
        for work, packed, target in arrivals:
            with self._collecting_errors():
                work.wait()
                if packed is not None:
                    target.copy_(packed)

    def _ask_for_parts(self, delivery: Delivery) -> Iterator[tuple[Any, Any, torch.Tensor]]:
        """Start receiving the other ranks' parts.

        Yield each request, its temporary buffer (None if it needs none), and its target in the
        chunk.
        """
        assert delivery.chunk is not None
        inbox = _BufferAllocator(self._inbox)
        for sender, places in delivery.expected.items():
            for place in places:
                target = place.within(delivery.chunk)
                packed = None if place.view.is_contiguous else inbox.take(place)
                with self._collecting_errors():
                    message = as_bytes(target if packed is None else packed)
                    yield dist.irecv(message, sender, tag=_TAG), packed, target

    def _send_parts(self, delivery: Delivery) -> None:
        outbox, sent = _BufferAllocator(self._outbox), list[Any]()
        for part in delivery.parts:
            packed = outbox.take(part.place)
            with self._collecting_errors():
                part.read(packed)
            with self._collecting_errors():
                sent.append(dist.isend(as_bytes(packed), delivery.writer, tag=_TAG))
        for work in sent:
            with self._collecting_errors():
                work.wait()


class _Summed(Transport):
    """Assembles each chunk on the device, with a reduce or a broadcast."""

    def __init__(self, chunk_bytes: int, device: torch.device) -> None:
        super().__init__()
        self._outbox = allocate(chunk_bytes)
        self._sum = torch.empty(chunk_bytes, dtype=torch.uint8, device=device)

    def _deliver(self, deliveries: list[Delivery]) -> None:
        for delivery in deliveries:
            if delivery.only_sender is not None:
                self._broadcast(delivery, delivery.only_sender)
            elif delivery.has_senders:
                self._add_up(delivery)
            self._read_local_parts(delivery)

    def _broadcast(self, delivery: Delivery, sender: int) -> None:
        with self._collecting_errors():
            for part in delivery.parts:
                part.read(part.place.within(self._sum))
        dist.broadcast(values := self._sum[: delivery.size], sender)
        if delivery.chunk is not None:
            delivery.chunk[: delivery.size].copy_(values)

    def _add_up(self, delivery: Delivery) -> None:
        total = self._sum[: delivery.size].zero_()
        if delivery.chunk is None:
            with self._collecting_errors():
                for part in delivery.parts:
                    part.read(packed := _BufferAllocator(self._outbox).take(part.place))
                    part.place.within(self._sum).copy_(packed)
        dist.reduce(total, delivery.writer)
        if delivery.chunk is not None:
            delivery.chunk[: delivery.size].copy_(total)


class _BufferAllocator:
    """Hands out consecutive stretches of a buffer, each aligned for its dtype."""

    def __init__(self, buffer: torch.Tensor) -> None:
        self._buffer, self._used = buffer, 0

    def take(self, place: Place) -> torch.Tensor:
        start = self._used + -self._used % place.dtype.itemsize
        if start + place.nbytes > len(self._buffer):  # the padding has used up the last bytes
            self._buffer, start = allocate(place.nbytes), 0
        self._used = start + place.nbytes
        return place.packed_in(self._buffer[start : self._used])


def for_peers(peers: Peers, chunk_bytes: int) -> Transport:
    """Return the transport that suits the backend of the process group."""
    if not peers:
        return Transport()
    device = devices.collective_device(world())
    return _Direct(chunk_bytes) if device.type == "cpu" else _Summed(chunk_bytes, device)


def allocate(size: int) -> torch.Tensor:
    """Allocate at least `size` bytes on the CPU, padded so that they can be viewed in any dtype."""
    return torch.empty(size + -size % _ALIGNMENT, dtype=torch.uint8, device="cpu")
