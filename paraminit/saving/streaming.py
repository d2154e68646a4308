"""Bring each file's bytes to its one writer, a chunk at a time and in order.

Files are written in *waves*, and each file of a wave has a different writer. A wave proceeds in
*rounds*, and a round completes the next chunk of each file: the ranks that hold parts of the chunk
send them, and the writer hands the chunk to a thread that appends it to the file. So a rank needs a
few chunks of memory, and the file system sees only sequential writes from one process.

Each round begins with an all-reduce that carries errors. A rank that fails during a round still
completes its sends and receives, and raises afterwards, so no other rank is left waiting.
"""

import contextlib
import functools
import pickle
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
import torch.distributed as dist

from paraminit.base.views import Piece, View, coalesce, intersect
from paraminit.disk.writing import NewFile
from paraminit.ranks.peers import Ballot, Peers
from paraminit.ranks.progress import Progress
from paraminit.saving import transport
from paraminit.saving.files import TensorFile
from paraminit.saving.shares import Share
from paraminit.saving.transport import Delivery, LocalValues, Place

CHUNK_BYTES = 8 << 20
# Enough to saturate a shared file system. A rank may have to serve every writer in each round.
MAX_WRITERS = 16
_CHUNKS_IN_FLIGHT = 3
_SharesByTensor = dict[tuple[str, str], list[Share]]


def choose_writers(count: int, candidates: list[int]) -> list[int]:
    """Return at most `count` ranks, evenly spaced so that they cover as many nodes as possible."""
    count = min(count, len(candidates), MAX_WRITERS)
    return [candidates[number * len(candidates) // count] for number in range(count)]


class Streams:
    """Writes the weights files from the shares of all ranks.

    `supplied_to(writer)` returns this rank's shares for a writer. `create(name)` opens a new file.
    """

    def __init__(
        self,
        peers: Peers,
        supplied_to: Callable[[int], list[Share]],
        create: Callable[[str], NewFile],
    ) -> None:
        self._peers, self._create = peers, create
        self._shares_for = functools.cache(lambda writer: _by_tensor(supplied_to(writer)))
        self._rank = dist.get_rank() if peers else 0

    def write(self, waves: list[dict[int, TensorFile]]) -> None:
        """Write all files. Each wave maps a writer to its file. All ranks must call it."""
        total = sum(file.nbytes for wave in waves for file in wave.values())
        with self._peers.together() as ballot, Progress("Saving", total) as progress:
            carrier = transport.for_peers(self._peers, CHUNK_BYTES)
            for wave in waves:
                routes = self._routes(wave, ballot)
                with self._output_for(wave) as output:
                    for start in range(0, max(file.nbytes for file in wave.values()), CHUNK_BYTES):
                        deliveries = _deliveries(routes, start, output)
                        with self._peers.collectives(ballot):
                            errors = carrier.deliver(deliveries)
                        if errors:
                            raise errors[0]
                        for delivery in deliveries:
                            if output and delivery.chunk is not None:
                                output.append(delivery.chunk[: delivery.size].numpy().data)
                            progress.advance(delivery.size)

    def _routes(self, wave: dict[int, TensorFile], ballot: Ballot) -> list["_Route"]:
        """Tell each writer where this rank's parts go. All ranks must call it.

        The messages are pickled separately, so that a writer unpickles only its own.
        """
        parts = {writer: _parts_of(file, self._shares_for(writer)) for writer, file in wave.items()}
        messages = {
            writer: pickle.dumps(
                {start: [p.place for p in values] for start, values in chunks.items()}
            )
            for writer, chunks in parts.items()
            if chunks and writer != self._rank
        }
        with self._peers.collectives(ballot):
            by_sender = self._peers.gather(messages) if self._peers else {}
        routes = []
        for writer, file in wave.items():
            senders = {rank: sent[writer] for rank, sent in by_sender.items() if writer in sent}
            expected = None
            if writer == self._rank:
                expected = {rank: pickle.loads(message) for rank, message in senders.items()}
            routes.append(_Route(writer, file.nbytes, parts[writer], bool(senders), expected))
        return routes

    @contextlib.contextmanager
    def _output_for(self, wave: dict[int, TensorFile]) -> Iterator["Output | None"]:
        """Open the file that this rank writes in `wave`, if any, and write its header."""
        if (file := wave.get(self._rank)) is None:
            yield None
            return
        with contextlib.closing(Output(self._create(file.name))) as output:
            output.append(file.header)
            yield output
            output.finish()


class _Route(NamedTuple):
    """How one file's data gets to its writer. Chunks are keyed by their first byte's offset."""

    writer: int
    nbytes: int
    parts: dict[int, list[LocalValues]]
    has_senders: bool
    expected: dict[int, dict[int, list[Place]]] | None
    """On the writer alone: the places of each other rank's parts."""


def _deliveries(routes: list[_Route], start: int, output: "Output | None") -> list[Delivery]:
    """Return the delivery of the chunk at byte `start`, for each file that is that long."""
    deliveries = []
    for route in routes:
        if route.nbytes <= start:
            continue
        size = min(route.nbytes - start, CHUNK_BYTES)
        delivery = Delivery(route.writer, size, route.parts.get(start, []), route.has_senders)
        if output and route.expected is not None:
            places = {rank: by_chunk.get(start, []) for rank, by_chunk in route.expected.items()}
            delivery = delivery._replace(chunk=output.next_chunk(size), expected=places)
        deliveries.append(delivery)
    return deliveries


class Output:
    """Appends chunks to a file on a thread, while the next ones are put together."""

    def __init__(self, file: NewFile) -> None:
        self._file, self._thread = file, ThreadPoolExecutor(1, "paraminit-save")
        self._pending: deque[Future[None]] = deque()
        self._buffers: deque[torch.Tensor] = deque()
        self._is_threaded = True

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._file.close()

    def next_chunk(self, size: int) -> torch.Tensor:
        """Return a buffer to fill and then `append`. `size` must not exceed an earlier call's."""
        self._wait(_CHUNKS_IN_FLIGHT - 1)
        if len(self._buffers) < _CHUNKS_IN_FLIGHT:
            self._buffers.append(transport.allocate(size))
        else:
            self._buffers.rotate(-1)
        return self._buffers[-1]

    def append(self, data: bytes | memoryview) -> None:
        if not self._is_threaded:
            self._file.append(data)
            return
        try:
            self._pending.append(self._thread.submit(self._file.append, data))
        except RuntimeError:  # Python is exiting, and this save comes from `atexit` or a thread
            self._wait(0)
            self._thread.shutdown(cancel_futures=True)
            self._is_threaded = False
            self._file.append(data)

    def finish(self, *, flush: bool = True) -> None:
        self._wait(0)
        self._file.finish(flush=flush)

    def _wait(self, still_pending: int) -> None:
        while len(self._pending) > still_pending:
            self._pending.popleft().result()


def _by_tensor(shares: list[Share]) -> _SharesByTensor:
    grouped = defaultdict(list)
    for share in shares:
        grouped[share.stem, share.key].append(share)
    return grouped


def _parts_of(file: TensorFile, shares: _SharesByTensor) -> dict[int, list[LocalValues]]:
    """Return this rank's parts of the file, by the offset of their chunk's first byte."""
    parts = defaultdict(list)
    for key, tensor_start in file.starts.items():
        for share in shares.get((file.stem, key), ()):
            for view in share.views:
                for start, part in _cut_at_chunks(share, view, tensor_start):
                    parts[start].append(part)
    return parts


def _cut_at_chunks(
    share: Share, view: View, tensor_start: int
) -> Iterator[tuple[int, LocalValues]]:
    """Cut `view` at the file's chunk boundaries, and yield each part with its chunk's offset."""
    dtype = share.flat.dtype
    per_chunk, shift = CHUNK_BYTES // dtype.itemsize, tensor_start // dtype.itemsize
    in_file = view._replace(offset=view.offset + shift)
    for first in range(in_file.offset // per_chunk * per_chunk, in_file.end, per_chunk):
        hits, _ = intersect(Piece(in_file, view), View((per_chunk,), (1,), first))
        for hit in hits:
            placed, wanted = coalesce(*hit.piece)
            place = Place(placed._replace(offset=placed.offset - first), dtype)
            yield first * dtype.itemsize, LocalValues(place, functools.partial(share.read, wanted))
