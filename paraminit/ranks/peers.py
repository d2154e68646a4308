"""The ranks that share a model, and the protocol by which they succeed or fail together.

A rank that raises skips its next collective, and the other ranks would hang in it. So shared work
runs inside `with peers.together() as ballot`, which ends with a small all-reduce, `vote`. A
failing rank joins that all-reduce through `send_error`, with a flag set. The ranks then gather the
error messages, and all of them raise. Any other collective inside the `with` block must directly
follow a `vote` (see `collectives`), so a failing rank's `send_error` always meets a `vote`.

The same all-reduce compares one number from each rank, the `Ballot`. It is usually a hash of what
the ranks must agree on, so they exchange details only if the numbers differ.

A call may also fail before it reaches its `together`, for example on a bad argument.
`failing_together` wraps the whole call, and in that case enters a `together` only to send the
error. It knows whether the call has reached its `together` from a per-thread counter. `as_a_step`
resets that counter after an intermediate `together`, when the last one is still to come.
"""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist

from paraminit.base import interrupts
from paraminit.base.raw import as_bytes
from paraminit.ranks import devices, launcher

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")
_RANKS_SHOWN = 8
STOPS = (Exception, KeyboardInterrupt, SystemExit)
_this_thread = threading.local()


@dataclasses.dataclass
class Ballot:
    """One number that the ranks compare at each `Peers.vote`.

    Each rank sets `number`, below 2**63. After the vote, `is_unanimous` says whether all ranks set
    the same number.
    """

    number: int = 0
    is_unanimous: bool = True
    on_dissent: Callable[[], None] = lambda: None
    """All ranks call this if the numbers differ when the `together` block ends."""
    is_over: bool = False
    """Whether the other ranks have stopped waiting for this one."""


class Peers:
    """The ranks that can be reached along some process groups, such as the axes of a mesh.

    Each collective runs over one group after another. The "first rank" is the peer that has rank 0
    in all of its groups. With no groups, this rank is alone and nothing is communicated.
    """

    def __init__(self, groups: Iterable[dist.ProcessGroup] = ()) -> None:
        members = {frozenset(dist.get_process_group_ranks(group)): group for group in groups}
        needed = [ranks for ranks in members if len(ranks) > 1]
        needed = [ranks for ranks in needed if not any(ranks < other for other in needed)]
        # Sort the groups so that all ranks use them in the same order, whatever their models.
        needed.sort(key=lambda ranks: (len(ranks), max(ranks) - min(ranks)))
        self._axes = [members[ranks] for ranks in needed]
        self._neighbours = frozenset[int]().union(*needed)

    def __bool__(self) -> bool:
        return bool(self._axes)

    def all_in(self, ranks: Set[int]) -> bool:
        """Return whether `ranks` includes every rank of this rank's groups."""
        return self._neighbours <= ranks

    @contextlib.contextmanager
    def together(self) -> Iterator[Ballot]:
        """Make an error or interrupt in the `with` block raise on all ranks. All ranks must enter.

        The block ends with an all-reduce. A failing rank sends its error in the other ranks' next
        `vote`, so they do not hang.
        """
        ballot = Ballot()
        _this_thread.blocks = _blocks_begun() + 1
        with self.sending_errors(lambda: not ballot.is_over):
            yield ballot
            with self.uninterrupted():
                self.vote(ballot)
                ballot.is_over = True
                if not ballot.is_unanimous:
                    ballot.on_dissent()

    @contextlib.contextmanager
    def sending_errors(self, others_wait: Callable[[], bool]) -> Iterator[None]:
        """Send an error from the `with` block to the other ranks, if `others_wait()` is true."""
        try:
            yield
        except STOPS as error:
            if others_wait():
                self.send_error(error)
            raise

    def send_error(self, error: BaseException) -> None:
        """Send `error` to the other ranks, whose next `vote` then raises."""
        # The collective fails if the other ranks have exited. This rank's own error is more useful
        # than that failure.
        with self.uninterrupted(), contextlib.suppress(RuntimeError):
            self._exchange(Ballot(), f"{type(error).__name__}: {error}".rstrip(": "))

    def vote(self, ballot: Ballot) -> None:
        """Set `ballot.is_unanimous`, or raise if another rank has failed.

        All ranks must call it, inside `uninterrupted`.
        """
        ballot.is_over = True
        if failures := self._exchange(ballot, None):
            raise RuntimeError(
                f"This rank stopped because {name_ranks(sorted(failures))} failed. "
                f"Rank {min(failures)} raised {failures[min(failures)]}"
            )
        ballot.is_over = False

    @contextlib.contextmanager
    def collectives(self, ballot: Ballot) -> Iterator[None]:
        """Guard a `with` block of collectives, so that all ranks enter it or none does.

        Use it inside the `together` block that gave `ballot`.
        """
        with self.uninterrupted():
            self.vote(ballot)
            yield

    def uninterrupted(self) -> contextlib.AbstractContextManager[None]:
        """Postpone Ctrl-C until the `with` block ends, so that no rank skips a collective in it."""
        return _between_checks() if self else contextlib.nullcontext()

    def _exchange(self, ballot: Ballot, failure: str | None) -> dict[int, str]:
        """All-reduce the ballot and a failure flag. Return the failed ranks' messages, by rank."""
        if not self:
            return {}
        numbers = torch.tensor([failure is not None, ballot.number, -ballot.number], device="cpu")
        failed, highest, negated_lowest = self.reduce(numbers, dist.ReduceOp.MAX).tolist()
        ballot.is_unanimous = highest == -negated_lowest
        return self.gather(failure) if failed else {}

    def reduce(self, numbers: torch.Tensor, op: Any) -> torch.Tensor:
        """All-reduce `numbers`, perhaps in place, and return the result on the CPU. All ranks must
        call it.
        """
        for group in self._axes:
            numbers = numbers.to(devices.collective_device(group))
            dist.all_reduce(numbers, op, group)
        return numbers.cpu()

    def gather(self, value: T | None) -> dict[int, T]:
        """Return the peers' values that are not None, by global rank. All ranks must call it."""
        values = {} if value is None else {dist.get_rank(): value}
        for group in self._axes:
            parts: list[Any] = [values] * group.size()
            if dist.get_backend(group) != "fake":  # the fake backend returns noise, not pickles
                with devices.current(devices.collective_device(group)):
                    dist.all_gather_object(parts, values, group)
            values = {rank: item for part in parts for rank, item in part.items()}
        return values

    def broadcast_object(self, value: T) -> T:
        """Broadcast the first rank's `value` and return it. All ranks must call it."""
        box = [value]
        for group in self._axes:
            with devices.current(devices.collective_device(group)):
                dist.broadcast_object_list(box, group=group, group_src=0)
        return box[0]

    def broadcast_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """Broadcast the first rank's `tensor` and return a copy. All ranks must call it."""
        flat = tensor.detach().flatten().clone(memory_format=torch.contiguous_format)
        raw = as_bytes(flat)  # every backend can send bytes
        for group in self._axes:
            raw = raw.to(devices.collective_device(group))
            dist.broadcast(raw, group=group, group_src=0)
        return raw.view(tensor.dtype).view(tensor.shape)


@contextlib.contextmanager
def failing_together(find_groups: Callable[[], Iterable[dist.ProcessGroup]]) -> Iterator[None]:
    """Send an error to the other ranks if the `with` block fails before its `together`.

    The other ranks will be waiting in that `together`. In any other case, `find_groups` is not
    called and nothing is sent.
    """
    before = _blocks_begun()
    try:
        yield
    except STOPS:
        if _blocks_begun() != before:
            raise
        with Peers(find_groups()).together():
            raise


@contextlib.contextmanager
def as_a_step() -> Iterator[None]:
    """Mark each `together` in the `with` block as an intermediate step of a longer call.

    If the block succeeds, `failing_together` still sends a later error, since the other ranks will
    wait in a later `together`.
    """
    before = _blocks_begun()
    yield
    _this_thread.blocks = before


@contextlib.contextmanager
def _between_checks() -> Iterator[None]:
    """Block signals during the `with` block, and handle any postponed signal afterwards."""
    with interrupts.blocked():
        yield
    interrupts.check()


def _blocks_begun() -> int:
    """Return how many `together` blocks this thread has entered, apart from finished steps."""
    return getattr(_this_thread, "blocks", 0)


def groups_of(mesh: "DeviceMesh") -> list[dist.ProcessGroup]:
    """Return process groups that together reach exactly the ranks of `mesh`.

    The list is empty if this rank is not in the mesh.
    """
    if mesh.get_coordinate() is None:
        return []
    if mesh.ndim > 1 and mesh.size() == dist.get_world_size():
        return [world()]
    return mesh.get_all_groups()


def world() -> dist.ProcessGroup:
    """Return the default process group, which must have been started."""
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def launched_job(join: Callable[[], None]) -> list[dist.ProcessGroup]:
    """Return a list with the default process group, or an empty list in a job of one rank.

    In a larger job this first calls `join` to start the group. A rank that fails early may not have
    done so yet, while the other ranks wait for it in `init_process_group`.
    """
    launched = int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1
    if (dist.get_world_size() if dist.is_initialized() else launched) == 1:
        return []
    join()
    return [world()]


def join_on_any_device() -> None:
    """Start the default process group, if there is none, on this rank's default device."""
    launcher.ensure_process_group(devices.job_device())


def check_group(group: object) -> None:
    """Raise unless `group` is a process group that includes this rank."""
    if group is dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"Rank {dist.get_rank()} is not in group=. Pass the group that holds it.")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group={group!r} is not a process group. Pass torch.distributed.group.WORLD, "
            "mesh.get_group() or the like."
        )


def name_ranks(ranks: Sequence[int]) -> str:
    """Return a phrase such as "ranks 0, 2" for a message, shortening a long list."""
    more = f" and {len(ranks) - _RANKS_SHOWN} more" if len(ranks) > _RANKS_SHOWN else ""
    noun = "ranks" if len(ranks) > 1 else "rank"
    return f"{noun} {', '.join(map(str, ranks[:_RANKS_SHOWN]))}{more}"
