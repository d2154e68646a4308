"""The account of one rank's bytes through a step, which each engine's rules write to."""

from dataclasses import dataclass, field
from typing import Any

from paraminit.planner.inventory import Inventory, Weight
from paraminit.planner.timeline import Kind, Timeline

PARTS = ("parameters", "gradients", "optimizer", "gathered", "activations", "other")
# The tensors of each parameter's size that an optimizer keeps.
OPTIMIZERS = {"adamw": 2, "adamw-fused": 2, "sgd-momentum": 1, "sgd": 0}


@dataclass(frozen=True)
class Job:
    """All that an engine's allocations depend on, beside the model. Dtypes are item sizes."""

    ranks: int
    """How many share one copy of the model, or of one rank's part of a split or a pipeline."""
    optimizer: str = "adamw"
    on_cpu: bool = True
    compute_size: int | None = None
    reduce_size: int | None = None
    reshard: bool = True
    """Whether FSDP frees a block after its forward. It never frees the root."""
    zero: dict[str, Any] = field(default_factory=dict)
    """DeepSpeed's `zero_optimization` section."""
    offloaded: frozenset[str] = frozenset()
    """The parts that are not in the device's memory."""
    on_disk: frozenset[str] = frozenset()
    """Those of them that are not in the host's either."""
    expert_ranks: int = 1
    """How many of the ranks hold the same experts, under expert parallelism."""
    has_replicas: bool = False


class Ledger:
    """Subclasses say what their engine allocates before the step, at each event, and after it."""

    def __init__(self, inventory: Inventory, timeline: Timeline, job: Job) -> None:
        self.inventory, self.timeline, self.job = inventory, timeline, job
        self.now = dict.fromkeys(PARTS, 0)
        self.most = dict.fromkeys(PARTS, 0)
        self.peak = 0
        self.phase = self.peak_phase = "forward"
        self._counted = [part for part in PARTS if job.on_cpu or part not in job.offloaded]

    def replay(self) -> "Ledger":
        """A step after the first, when the optimizer's state exists."""
        self.add("other", self.inventory.buffer_bytes + self.timeline.input_bytes)
        self.begin()
        for kind, subject, high, held in self.timeline.events:
            self.add("activations", high - self.now["activations"])
            self.now["activations"] = held
            if kind is Kind.TURN:
                self.phase = "backward"
            else:
                getattr(self, kind.name.lower())(subject)
        self.phase = "optimizer"
        self.step()
        return self

    def add(self, part: str, size: int) -> None:
        now = self.now
        now[part] += size
        if size > 0:
            self.most[part] = max(self.most[part], now[part])
            if (total := sum(now[counted] for counted in self._counted)) > self.peak:
                self.peak, self.peak_phase = total, self.phase

    def borrow(self, part: str, size: int) -> None:
        self.add(part, size)
        self.add(part, -size)

    def add_state(self, sizes: list[int]) -> None:
        """The optimizer's state for tensors of these bytes."""
        self.add("optimizer", OPTIMIZERS[self.job.optimizer] * sum(sizes))

    def update(self, sizes: list[int]) -> None:
        """The temporaries of one `optimizer.step()` on tensors of these bytes."""
        if self.job.optimizer != "adamw" or not sizes:
            return
        if self.job.on_cpu:  # The loop's last denominator lives until the next one is made.
            pairs = zip([0, *sizes], sizes, strict=False)
            self.borrow("other", max(last + 2 * size for last, size in pairs))
        elif "optimizer" not in self.job.offloaded:  # foreach makes all denominators at once.
            self.borrow("other", sum(sizes))

    def part_of(self, weight: Weight) -> tuple[int, ...]:
        """The shape of what the first rank holds. A run of the flattened weight is 1-D."""
        return weight.shape

    def begin(self) -> None: ...
    def enter(self, name: str) -> None: ...
    def leave(self, name: str) -> None: ...
    def back_enter(self, name: str) -> None: ...
    def gradient(self, place: int) -> None: ...
    def back_leave(self, name: str) -> None: ...
    def end(self, _: None) -> None: ...
    def step(self) -> None: ...


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
