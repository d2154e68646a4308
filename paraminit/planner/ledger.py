"""Count one rank's bytes through a training step.

`Ledger.replay` walks a timeline, and for each event calls the method that is named after the
event's `Kind`, except that `TURN` only changes `phase`. Each engine is a subclass whose methods
`add` what that engine allocates or frees. `now` has the current bytes of each part, `most` each
part's maximum, and `peak` the maximum of their sum.
"""

from dataclasses import dataclass, field

from paraminit.planner.inventory import Inventory, Weight
from paraminit.planner.timeline import Kind, Timeline
from paraminit.planner.zero_settings import ZeroSettings

# "gathered" also counts the buffers of collectives, and gradients that wait to be reduced. "other"
# counts the model's buffers, its inputs and the optimizer's temporaries.
PARTS = ("parameters", "gradients", "optimizer", "gathered", "activations", "other")
# How many parameter-sized state tensors each optimizer keeps.
OPTIMIZERS = {"adamw": 2, "adamw-fused": 2, "sgd-momentum": 1, "sgd": 0}


@dataclass(frozen=True)
class Job:
    """The settings that an engine's allocations depend on. Dtypes are given as item sizes."""

    ranks: int
    """How many ranks shard one copy of the model, or of one tensor-parallel or pipeline piece."""
    optimizer: str = "adamw"
    on_cpu: bool = True
    compute_size: int | None = None
    reduce_size: int | None = None
    reshard: bool = True
    """FSDP's `reshard_after_forward`. The root stays gathered in either case."""
    zero: ZeroSettings = field(default_factory=ZeroSettings)
    offloaded: frozenset[str] = frozenset()
    """The parts that are not in the device's memory."""
    on_disk: frozenset[str] = frozenset()
    """The offloaded parts that are not in host memory either."""
    expert_ranks: int = 1
    """How many of the ranks hold the same experts, under expert parallelism."""
    has_replicas: bool = False

    def ranks_of(self, weight: Weight) -> int:
        """Return the number of ranks that `weight` is sharded over."""
        return self.expert_ranks if weight.is_expert else self.ranks


class Ledger:
    """One rank's memory account. Subclasses add what their engine allocates."""

    reusing: tuple[str, ...] = ("activations", "other")
    """The parts that reuse each other's memory. On a GPU every other part keeps a cache of its own,
    because it lives from one step to the next or is allocated on a collective's stream.
    """

    def __init__(self, inventory: Inventory, timeline: Timeline, job: Job) -> None:
        self.inventory, self.timeline, self.job = inventory, timeline, job
        self.now = dict.fromkeys(PARTS, 0)
        self.most = dict.fromkeys(PARTS, 0)
        self.peak = self._most_reusing = 0
        self.phase = self.peak_phase = "forward"
        self._counted = [part for part in PARTS if job.on_cpu or part not in job.offloaded]

    def replay(self) -> "Ledger":
        """Count one step, with the optimizer's state already allocated, and return this ledger."""
        self.add("other", self.inventory.buffer_bytes + self.timeline.input_bytes)
        self.begin()
        self._lasting = sum(self.now[part] for part in self.reusing if part in self._counted)
        for kind, subject, high, live, _ in self.timeline.events:
            self.add("activations", high - self.now["activations"])
            self.now["activations"] = live
            if kind is Kind.TURN:
                self.phase = "backward"
            else:
                getattr(self, kind.name.lower())(subject)
        self.phase = "optimizer"
        self.step()
        return self

    def add(self, part: str, size: int) -> None:
        """Allocate `size` bytes in `part`, or free them if negative, and update the maxima."""
        now = self.now
        now[part] += size
        if size > 0:
            self.most[part] = max(self.most[part], now[part])
            if (total := sum(now[counted] for counted in self._counted)) > self.peak:
                self.peak, self.peak_phase = total, self.phase
            reusing = sum(now[name] for name in self.reusing if name in self._counted)
            self._most_reusing = max(self._most_reusing, reusing)

    @property
    def reserved(self) -> int:
        """The memory that the device needs: `peak`, plus what a GPU's allocator keeps cached.

        The optimizer's temporaries do not add to the activations' cache. That cache is all free by
        then, and the allocator gives free segments back before it fails.
        """
        if self.job.on_cpu:
            return self.peak
        separate = sum(self.most[part] for part in self._counted if part not in self.reusing)
        return separate + max(self._lasting + self.cached_in_the_passes(), self._most_reusing)

    def cached_in_the_passes(self) -> int:
        """Return what the allocator reserves for the `reusing` parts in forward and backward."""
        return self.timeline.reserved_bytes

    def state_sizes(self) -> set[int]:
        """Return the item sizes of the optimizer's moments."""
        return {weight.itemsize for weight in self.inventory.trained()}

    def borrow(self, part: str, size: int) -> None:
        """Count a temporary of `size` bytes, which is freed at once."""
        self.add(part, size)
        self.add(part, -size)

    def add_state(self, sizes: list[int]) -> None:
        """Allocate the optimizer's state for tensors with these sizes in bytes."""
        self.add("optimizer", OPTIMIZERS[self.job.optimizer] * sum(sizes))

    def update(self, sizes: list[int]) -> None:
        """Count the temporaries of one `optimizer.step()` on tensors with these sizes in bytes."""
        if self.job.optimizer != "adamw" or not sizes:
            return
        if self.job.on_cpu:  # The loop's last denominator lives until the next one is made.
            pairs = zip([0, *sizes], sizes, strict=False)
            self.borrow("other", max(last + 2 * size for last, size in pairs))
        elif "optimizer" not in self.job.offloaded:  # foreach makes all denominators at once.
            self.borrow("other", sum(sizes))

    def part_of(self, weight: Weight) -> tuple[int, ...]:
        """Return the shape of the first rank's shard. A slice of the flattened weight is 1-D."""
        return weight.shape

    def begin(self) -> None:
        """Allocate what exists before the step, such as parameters and optimizer state."""

    def enter(self, name: str) -> None: ...
    def leave(self, name: str) -> None: ...
    def back_enter(self, name: str) -> None: ...
    def gradient(self, place: int) -> None: ...
    def back_leave(self, name: str) -> None: ...
    def end(self, _: None) -> None: ...
    def step(self) -> None:
        """Count the optimizer's step."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
