"""The ranks that share a model, and the few collectives that they need to act as one."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist

from paraminit.base import interrupts
from paraminit.ranks import devices, launcher

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")
_RANKS_SHOWN = 8
STOPS = (Exception, KeyboardInterrupt, SystemExit)
_this_thread = threading.local()


@dataclasses.dataclass
class Ballot:
    """A rank sets `number`, below 2**63. Afterwards it knows whether all set the same one."""

    number: int = 0
    is_unanimous: bool = True
    on_dissent: Callable[[], None] = lambda: None
    """What all ranks run if the numbers differ when the block ends."""
    is_over: bool = False
    """Whether the other ranks have stopped waiting for this one."""


class Peers:
    """The ranks that can be reached along some process groups, such as the axes of a mesh.

    With no groups, this rank is alone and nothing is communicated.
    """

    def __init__(self, groups: Iterable[dist.ProcessGroup] = ()) -> None:
        members = {frozenset(dist.get_process_group_ranks(group)): group for group in groups}
        needed = [ranks for ranks in members if len(ranks) > 1]
        needed = [ranks for ranks in needed if not any(ranks < other for other in needed)]
        # An order that is the same on every rank, whatever its model.
        needed.sort(key=lambda ranks: (len(ranks), max(ranks) - min(ranks)))
        self._axes = [members[ranks] for ranks in needed]
        self._neighbours = frozenset[int]().union(*needed)

    def __bool__(self) -> bool:
        return bool(self._axes)

    def all_in(self, ranks: Set[int]) -> bool:
        return self._neighbours <= ranks

    @contextlib.contextmanager
    def together(self) -> Iterator[Ballot]:
        """If the block raises or is interrupted on one rank, it raises on all.

        One collective ends it. That of a rank that fails meets the others' next `count`.
        """
        ballot = Ballot()
        _this_thread.blocks = _blocks_begun() + 1
        with self.sending_errors(lambda: not ballot.is_over):
            yield ballot
            with self.uninterrupted():
                self.count(ballot)
                ballot.is_over = True
                if not ballot.is_unanimous:
                    ballot.on_dissent()

    @contextlib.contextmanager
    def sending_errors(self, others_wait: Callable[[], bool]) -> Iterator[None]:
        """Send an error of the block to the other ranks, unless they have stopped waiting."""
        try:
            yield
        except STOPS as error:
            if others_wait():
                self.tell(error)
            raise

    def tell(self, error: BaseException) -> None:
        """Make the other ranks' next `count` raise."""
        # If the others are gone already, this rank's own error still says the most.
        with self.uninterrupted(), contextlib.suppress(RuntimeError):
            self._exchange(Ballot(), f"{type(error).__name__}: {error}".rstrip(": "))

    def count(self, ballot: Ballot) -> None:
        """Inside `uninterrupted`: compare the numbers, or raise if a rank failed."""
        ballot.is_over = True
        if failures := self._exchange(ballot, None):
            raise RuntimeError(
                f"This rank stopped because {name_ranks(sorted(failures))} failed. "
                f"Rank {min(failures)} raised {failures[min(failures)]}"
            )
        ballot.is_over = False

    @contextlib.contextmanager
    def collectives(self, ballot: Ballot) -> Iterator[None]:
        """Inside `together`: a block for collectives, which all ranks enter or none does."""
        with self.uninterrupted():
            self.count(ballot)
            yield

    def uninterrupted(self) -> contextlib.AbstractContextManager[None]:
        """Hold Ctrl-C back until the block ends, so that no rank skips one of its collectives."""
        return _between_checks() if self else contextlib.nullcontext()

    def _exchange(self, ballot: Ballot, failure: str | None) -> dict[int, str]:
        if not self:
            return {}
        numbers = torch.tensor([failure is not None, ballot.number, -ballot.number], device="cpu")
        failed, highest, negated_lowest = self.reduce(numbers, dist.ReduceOp.MAX).tolist()
        ballot.is_unanimous = highest == -negated_lowest
        return self.gather(failure) if failed else {}

    def reduce(self, numbers: torch.Tensor, op: Any) -> torch.Tensor:
        for group in self._axes:
            numbers = numbers.to(devices.collective_device(group))
            dist.all_reduce(numbers, op, group)
        return numbers.cpu()

    def gather(self, value: T | None) -> dict[int, T]:
        """By global rank, the values that are not None."""
        values = {} if value is None else {dist.get_rank(): value}
        for group in self._axes:
            parts: list[Any] = [values] * group.size()
            if dist.get_backend(group) != "fake":  # which would hand back noise to unpickle
                with devices.current(devices.collective_device(group)):
                    dist.all_gather_object(parts, values, group)
            values = {rank: each for part in parts for rank, each in part.items()}
        return values

    def first_object(self, value: T) -> T:
        """The first rank's `value`."""
        box = [value]
        for group in self._axes:
            with devices.current(devices.collective_device(group)):
                dist.broadcast_object_list(box, group=group, group_src=0)
        return box[0]

    def first_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy of the first rank's `tensor`."""
        flat = tensor.detach().flatten().clone(memory_format=torch.contiguous_format)
        raw = flat.view(torch.uint8)  # which every backend carries
        for group in self._axes:
            raw = raw.to(devices.collective_device(group))
            dist.broadcast(raw, group=group, group_src=0)
        return raw.view(tensor.dtype).view(tensor.shape)


@contextlib.contextmanager
def failing_together(find_groups: Callable[[], Iterable[dist.ProcessGroup]]) -> Iterator[None]:
    """If the block fails before it has reached `together`, tell the ranks that will wait there.

    Nothing is looked up or sent otherwise.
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
    """If the block succeeds, `failing_together` does not take a `together` in it for the last."""
    before = _blocks_begun()
    yield
    _this_thread.blocks = before


@contextlib.contextmanager
def _between_checks() -> Iterator[None]:
    with interrupts.blocked():
        yield
    interrupts.check()


def _blocks_begun() -> int:
    return getattr(_this_thread, "blocks", 0)


def groups_of(mesh: "DeviceMesh") -> list[dist.ProcessGroup]:
    """Groups that together reach all of a mesh, and no more."""
    if mesh.get_coordinate() is None:
        return []
    if mesh.ndim > 1 and mesh.size() == dist.get_world_size():
        return [world()]
    return mesh.get_all_groups()


def world() -> dist.ProcessGroup:
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def launched_job(join: Callable[[], None]) -> list[dist.ProcessGroup]:
    """All ranks, if there are several. They may still be waiting for this one in `join`."""
    launched = int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1
    if (dist.get_world_size() if dist.is_initialized() else launched) == 1:
        return []
    join()
    return [world()]


def join_on_any_device() -> None:
    launcher.ensure_process_group(devices.job_device())


def check_group(group: object) -> None:
    if group is dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"Rank {dist.get_rank()} is not in group=. Pass the group that holds it.")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group={group!r} is not a process group. Pass torch.distributed.group.WORLD, "
            "mesh.get_group() or the like."
        )


def name_ranks(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - _RANKS_SHOWN} more" if len(ranks) > _RANKS_SHOWN else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_RANKS_SHOWN]))}{more}"
