"""Let rank 0 read whole tensors that no rank holds, while the other ranks serve their parts.

A library saves by gathering a state dict on rank 0, which then renames, filters and writes it
alone. Here rank 0 gets placeholders instead of the gathered tensors. The other ranks block in the
call that would have sent their shards, and wait for requests. When rank 0 reads a box of a
placeholder, it broadcasts the tensor's number and the box, and the ranks that hold parts of the box
send them. A tensor that rank 0 never reads, such as an adapter's base weight, is never moved. A
last request ends the service.

Each request ends with an all-reduce that carries errors, so all ranks raise if one fails. Rank 0
must call no collective of its own while the others serve.
"""

import contextlib
import functools
import gc
import math
import threading
import weakref
from collections.abc import Callable

import torch
import torch.distributed as dist

from paraminit import tape
from paraminit.base.boxes import Region, box_at, overlap, parts_of, relative, shape_of, whole
from paraminit.base.raw import as_bytes
from paraminit.base.source import Source
from paraminit.base.views import View
from paraminit.ranks.peers import Peers, world
from paraminit.saving import streaming, transport
from paraminit.saving.local_tensors import LocalTensor
from paraminit.saving.transport import Delivery, LocalValues, Place

_END = -1
# For each box of a tensor, as its corner and shape, the rank that supplies it.
_Holders = dict[tuple[tuple[int, ...], tuple[int, ...]], int]


class Service:
    """One run of the protocol. All ranks call `start`, and rank 0 then calls `finish` or `fail`."""

    def __init__(self) -> None:
        self._peers, self._rank = Peers([world()]), dist.get_rank()
        self._tensors: list[LocalTensor] = []
        self._holders: list[list[tuple[Region, int]]] = []
        self._sources: weakref.WeakSet[_Remote] = weakref.WeakSet()
        self._lock = threading.RLock()
        self.is_running = False

    def start(self, describe: Callable[[], list[LocalTensor]]) -> list[torch.Tensor] | None:
        """Start serving the tensors that `describe` returns. All ranks must call it.

        Rank 0 gets a placeholder for each tensor. The other ranks block until the service ends, and
        get an empty list. All ranks get None if a rank's `describe` raises ValueError, or if the
        parts do not add up.
        """
        with self._peers.together():
            try:
                self._tensors = describe()
                description = [
                    (t.name, t.shape, t.dtype, list(map(_corners, t.boxes))) for t in self._tensors
                ]
            except ValueError:
                description = None
        described = self._peers.gather(description)
        if len(described) < dist.get_world_size() or not self._find_holders(described):
            return None
        self._request_length = 1 + 2 * max((len(t.shape) for t in self._tensors), default=0)
        with self._peers.together():
            self._transport = transport.for_peers(self._peers, streaming.CHUNK_BYTES)
        self.is_running = True
        if self._rank != 0:
            while self.is_running:
                self._exchange(_END, (), None)
            return []
        sources = [_Remote(self, number, tensor) for number, tensor in enumerate(self._tensors)]
        self._sources.update(sources)
        return [tape.from_source(source) for source in sources]

    def finish(self) -> None:
        """End the service, after fetching the values of each placeholder that is still in use."""
        if not self.is_running:
            return
        if self._sources:
            gc.collect()
        for source in list(self._sources):
            source.fetch_whole()
        self._exchange(_END, (), None)

    def fail(self, error: BaseException) -> None:
        """Take part in one more request, and end it with `error` on every rank."""
        if self.is_running:
            with contextlib.suppress(type(error)):  # the caller raises it
                self._exchange(_END, (), None, error)

    def read(self, number: int, region: Region, out: torch.Tensor) -> None:
        """On rank 0, read `region` of the tensor with this `number` into `out`."""
        tensor = self._tensors[number]
        if not self.is_running:
            raise RuntimeError(f"{tensor.name} has no values, because its save has failed.")
        for box, within in parts_of(region, streaming.CHUNK_BYTES // tensor.dtype.itemsize):
            if all(rank == 0 for _, rank in self._parts_in(number, box)):
                tensor.read(box, out[within])
                continue
            target = out[within]
            is_direct = target.is_contiguous() and target.is_cpu and target.dtype == tensor.dtype
            chunk = (
                target if is_direct else torch.empty(target.shape, dtype=tensor.dtype, device="cpu")
            )
            self._exchange(number, box, as_bytes(chunk))
            if not is_direct:
                target.copy_(chunk)

    def _find_holders(self, described: dict[int, list]) -> bool:
        """Choose the rank that supplies each box. Return whether the boxes add up to the tensors.

        Of the ranks that hold the same box, the first supplies it, as in a gather.
        """
        forms = [description[:3] for description in described[0]]
        holders: list[_Holders] = [{} for _ in forms]
        for rank, tensors in sorted(described.items()):
            if [description[:3] for description in tensors] != forms:
                return False
            for ranks_by_box, (*_, boxes) in zip(holders, tensors, strict=True):
                for box in boxes:
                    ranks_by_box.setdefault(box, rank)
        self._holders = [
            [(box_at(*box), rank) for box, rank in by_box.items()] for by_box in holders
        ]
        sizes = [sum(math.prod(shape) for _, shape in by_box) for by_box in holders]
        return sizes == [math.prod(shape) for _, shape, _ in forms]

    def _parts_in(self, number: int, box: Region) -> list[tuple[Region, int]]:
        """Return each part of `box` with the rank that supplies it."""
        parts = ((overlap(shard, box), rank) for shard, rank in self._holders[number])
        return [(part, rank) for part, rank in parts if part is not None]

    def _request(self, number: int, box: Region) -> list[int]:
        """Broadcast rank 0's tensor number, then the start and stop of each side of its box."""
        numbers = [number, *(end for side in box for end in (side.start, side.stop))]
        numbers += [0] * (self._request_length - len(numbers))
        return self._peers.broadcast_tensor(torch.tensor(numbers, device="cpu")).tolist()

    def _exchange(
        self,
        number: int,
        box: Region,
        chunk: torch.Tensor | None,
        error: BaseException | None = None,
    ) -> None:
        """Run one request. All ranks must call it. Only rank 0's `number` and `box` are used."""
        errors = [] if error is None else [error]
        with self._lock, self._peers.uninterrupted():
            self.is_running = False  # an error below is raised on every rank, and ends the service
            with self._peers.together():
                number, *ends = self._request(number, box)
                if number != _END:
                    box = tuple(map(slice, ends[::2], ends[1::2]))[
                        : len(self._tensors[number].shape)
                    ]
                    errors += self._transport.deliver([self._delivery(number, box, chunk)])
                if errors:
                    raise errors[0]
            self.is_running = number != _END

    def _delivery(self, number: int, box: Region, chunk: torch.Tensor | None) -> Delivery:
        tensor, layout = self._tensors[number], View.contiguous(shape_of(box))
        local_parts, expected = [], dict[int, list[Place]]()
        for part, rank in (parts := self._parts_in(number, box)):
            place = Place(layout.box(relative(part, box)), tensor.dtype)
            if rank == self._rank:
                local_parts.append(LocalValues(place, functools.partial(tensor.read, part)))
            else:
                expected.setdefault(rank, []).append(place)
        senders, size = {rank for _, rank in parts}, layout.numel * tensor.dtype.itemsize
        only_sender = senders.pop() if len(senders) == 1 else None
        return Delivery(0, size, local_parts, True, chunk, expected, only_sender)


class _Remote(Source):
    """One whole tensor, as a source on rank 0."""

    def __init__(self, service: Service, number: int, tensor: LocalTensor) -> None:
        self.shape, self.dtype = tensor.shape, tensor.dtype
        self._read = functools.partial(service.read, number)
        self._values: torch.Tensor | None = None

    def read(self, region: Region, out: torch.Tensor) -> None:
        if self._values is None:
            self._read(region, out)
        else:
            out.copy_(self._values[region])

    def fetch_whole(self) -> None:
        values = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self._read(whole(self.shape), values)
        self._values = values
        del self._read  # the service would keep the model's shards alive


def _corners(box: Region) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(side.start for side in box), shape_of(box)
