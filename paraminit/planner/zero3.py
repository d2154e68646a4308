"""What DeepSpeed's stage 3 allocates, and when."""

from collections import deque
from dataclasses import dataclass

from paraminit.planner.inventory import Weight
from paraminit.planner.ledger import Job, Ledger, ceil_div
from paraminit.planner.timeline import Kind

DEFAULTS = {
    "reduce_bucket_size": 5e8,
    "sub_group_size": 1e9,
    "prefetch_bucket_size": 5e7,
    "param_persistence_threshold": 1e5,
    "max_live_parameters": 1e9,
    "max_reuse_distance": 1e9,
}
MASTER_SIZE = 4


def setting(job: Job, key: str) -> int:
    """DeepSpeed takes its default for `"auto"`, too."""
    value = job.zero.get(f"stage3_{key}", job.zero.get(key, "auto"))
    return int(float(DEFAULTS[key] if value == "auto" else value))


@dataclass
class _Gather:
    """One collective for several weights. Its buffer lives until the last of them is used."""

    size: int
    unused: set[int]
    arrived: bool = False


class Zero3(Ledger):
    """Gathers module by module, ahead of use, and keeps whatever is small or soon used again."""

    def begin(self) -> None:
        weights, job = self.inventory.weights, self.job
        self.sizes = [weight.itemsize_under(job.compute_size) for weight in weights]
        self.shards = [ceil_div(weight.numel, job.ranks) for weight in weights]
        self.trained = [place for place, weight in enumerate(weights) if weight.trained]
        self.add("parameters", sum(map(self._shard_bytes, range(len(weights)))))
        self.add("gradients", sum(map(self._shard_bytes, self.trained)))
        self.add_state([self.shards[place] * MASTER_SIZE for place in self.trained])
        self.itemsize = min((self.sizes[place] for place in self.trained), default=MASTER_SIZE)
        if self.itemsize != MASTER_SIZE or "optimizer" in job.offloaded:
            self.add("optimizer", sum(self.shards[place] for place in self.trained) * MASTER_SIZE)

        self.capacity = setting(job, "reduce_bucket_size")
        self.is_contiguous = bool(job.zero.get("contiguous_gradients", True))
        self.add("gathered", self.capacity * self.itemsize * self.is_contiguous)
        self.bucket: list[int] = []
        self.bucket_numel = 0

        self.whole: set[int] = set()
        self.live = 0
        self.in_flight: dict[int, _Gather] = {}
        self.in_backward: list[str] = []
        self._schedule()
        threshold = setting(job, "param_persistence_threshold")
        self.small = {place for place, weight in enumerate(weights) if weight.numel <= threshold}
        for place in self.small:
            self._gather([place])

    def _schedule(self) -> None:
        """DeepSpeed records the order of the first step, and looks ahead in it."""
        uses = [
            self.inventory.own[event.subject]
            for event in self.timeline.events
            if event.kind in (Kind.ENTER, Kind.BACK_ENTER) and event.subject in self.inventory.own
        ]
        self.turn = 0
        self.queue = deque((turn, place) for turn, own in enumerate(uses) for place in own)
        self.wanted_until: dict[int, int] = {}
        self.distance = [0]
        """The elements that are used before each turn."""
        self.turns: dict[int, deque[int]] = {}
        for turn, own in enumerate(uses):
            self.distance.append(self.distance[-1] + self._numel(own))
            for place in own:
                self.turns.setdefault(place, deque()).append(turn)

    def part_of(self, weight: Weight) -> tuple[int, ...]:
        return (ceil_div(weight.numel, self.job.ranks),)

    def _numel(self, places: list[int]) -> int:
        return sum(self.inventory.weights[place].numel for place in places)

    def _shard_bytes(self, place: int) -> int:
        return self.shards[place] * self.sizes[place]

    def _whole_bytes(self, place: int) -> int:
        return self._shard_bytes(place) * self.job.ranks if self.job.ranks > 1 else 0

    def _gather(self, places: list[int]) -> None:
        places = [place for place in dict.fromkeys(places) if place not in self.whole]
        self.whole.update(places)
        self.live += self._numel(places)
        size = sum(map(self._whole_bytes, places))
        self.add("gathered", size)
        if len(places) > 1:
            self.in_flight |= dict.fromkeys(places, _Gather(size, set(places)))

    def _fetch(self, own: list[int]) -> None:
        self._gather(own)
        for place in own:
            self.turns[place].popleft()
            if gather := self.in_flight.pop(place, None):
                if not gather.arrived:  # Each weight is copied out of the buffer.
                    gather.arrived = True
                    self.add("gathered", gather.size)
                gather.unused.remove(place)
                if not gather.unused:
                    self.add("gathered", -gather.size)
        while self.queue and self.queue[0][0] <= self.turn:
            self.queue.popleft()
        self._prefetch()
        self.turn += 1

    def _prefetch(self) -> None:
        job = self.job
        room = min(
            setting(job, "max_live_parameters") - self.live, setting(job, "prefetch_bucket_size")
        )
        places = []
        while self.queue and room > 0:
            turn, place = self.queue.popleft()
            self.wanted_until[place] = turn
            if place not in self.whole and place not in places:
                places.append(place)
                room -= self.inventory.weights[place].numel
        self._gather(places)

    def _release(self, own: list[int]) -> None:
        horizon = self.distance[self.turn] + setting(self.job, "max_reuse_distance")
        for place in own:
            turns = self.turns[place]
            is_soon = bool(turns) and self.distance[turns[0]] < horizon
            is_prefetched = self.wanted_until.get(place, -1) >= self.turn
            if place in self.whole and not (is_soon or is_prefetched or place in self.small):
                self.whole.remove(place)
                self.live -= self._numel([place])
                self.add("gathered", -self._whole_bytes(place))

    def enter(self, name: str) -> None:
        if name in self.inventory.own:
            self._fetch(self.inventory.own[name])

    def leave(self, name: str) -> None:
        if name in self.inventory.own and name not in self.in_backward:
            self._release(self.inventory.own[name])

    def back_enter(self, name: str) -> None:
        for done in [n for n in self.in_backward if n and not name.startswith(f"{n}.")]:
            self.in_backward.remove(done)
            self._release(self.inventory.own[done])
        if name in self.inventory.own:
            self.in_backward.append(name)
            self._fetch(self.inventory.own[name])

    def gradient(self, place: int) -> None:
        numel = self._numel([place])
        self.add("gathered", numel * self.sizes[place])
        if self.bucket and self.bucket_numel + numel > self.capacity:
            self._reduce()
        self.bucket.append(place)
        self.bucket_numel += numel
        if self._is_in_buffer():
            self.add("gathered", -numel * self.sizes[place])

    def _is_in_buffer(self) -> bool:
        return self.is_contiguous and self.bucket_numel <= self.capacity

    def _reduce(self) -> None:
        """The gradients are interleaved by rank in a new buffer, unless there is only one."""
        numel = self.bucket_numel
        if len(self.bucket) > 1 or numel % self.job.ranks:
            self.borrow("gathered", sum(map(self._shard_bytes, self.bucket)) * self.job.ranks)
        if not self._is_in_buffer():
            self.add("gathered", -sum(self._numel([p]) * self.sizes[p] for p in self.bucket))
        self.bucket, self.bucket_numel = [], 0

    def end(self, _: None) -> None:
        self._reduce()
        self.add("gathered", -sum(map(self._whole_bytes, self.whole)))

    def step(self) -> None:
        """The optimizer sees one flat float32 tensor for each sub-group."""
        if "optimizer" in self.job.offloaded and not self.job.on_cpu:
            return
        groups = [0]
        for place in self.trained:
            if groups[-1] >= setting(self.job, "sub_group_size"):
                groups.append(0)
            groups[-1] += self.shards[place]
        self.add("other", max(groups) * MASTER_SIZE)
        if self.itemsize != MASTER_SIZE:
            self.borrow("other", max(groups) * self.itemsize)
        self.update([max(groups) * MASTER_SIZE])
