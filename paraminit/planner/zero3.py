"""What DeepSpeed's ZeRO stage 3 allocates, and when.

Each time a module with weights is entered, forward or backward, is one *turn* (not to be confused
with `Kind.TURN`). A turn gathers the module's weights and prefetches those of the next turns.
Afterwards a weight is released, unless it is small, prefetched or soon used again. Gradients
collect in a bucket, which is reduced when it is full. `whole` has the weights that are gathered
now, and `live` counts their elements.
"""

from collections import deque
from dataclasses import dataclass

from paraminit.planner.inventory import Weight
from paraminit.planner.ledger import Ledger, ceil_div
from paraminit.planner.timeline import Kind
from paraminit.planner.zero_settings import FLOAT32_SIZE


@dataclass
class _Gather:
    """One all-gather of several weights. Its buffer lives until the last of them is used."""

    size: int
    unused: set[int]
    arrived: bool = False


class Zero3(Ledger):
    """ZeRO-3 gathers module by module, ahead of use, and keeps small or soon reused weights."""

    def begin(self) -> None:
        weights, job = self.inventory.weights, self.job
        self.sizes = [weight.itemsize_under(job.compute_size) for weight in weights]
        self.shards = [ceil_div(weight.numel, job.ranks_of(weight)) for weight in weights]
        self.trained = [place for place, weight in enumerate(weights) if weight.trained]
        self.itemsize = min((self.sizes[place] for place in self.trained), default=FLOAT32_SIZE)
        self.sum_size = job.zero.accumulation_size or self.itemsize
        self.add("parameters", sum(map(self._shard_bytes, range(len(weights)))))
        self.secondary: dict[int, int] = {}
        """The bytes of hpZ's secondary partitions. Each is made when its weight is first released.
        """
        self.add("gradients", sum(map(self._gradient_bytes, self.trained)))
        self._add_optimizer()

        self.capacity = job.zero.count("reduce_bucket_size")
        self.is_contiguous = job.zero.is_on("contiguous_gradients", default=True)
        if self.is_contiguous:
            self.add("gathered", self.capacity * self.itemsize)
        self.bucket: list[int] = []
        self.bucket_numel = 0

        self.whole: set[int] = set()
        self.live = 0
        self.in_flight: dict[int, _Gather] = {}
        self.in_backward: list[str] = []
        self._schedule()
        threshold = job.zero.count("param_persistence_threshold")
        self.small = {place for place, weight in enumerate(weights) if weight.numel <= threshold}
        for place in self.small:
            self._gather([place])

    def _add_optimizer(self) -> None:
        """Allocate the master weights and the optimizer's state.

        The optimizer sees one flat tensor for each sub-group. A partial offload leaves the first
        sub-groups on the device.
        """
        zero, groups = self.job.zero, self._sub_groups()
        if "optimizer" in self.job.offloaded and not self.job.on_cpu:
            self.on_the_device = groups[: int((1 - zero.offload_ratio) * len(groups))]
            device_bytes = sum(self.on_the_device) * zero.master_size
            # The master weights, their gradients and two moments: only Adam is offloaded in part.
            self.add("other", 4 * device_bytes)
            groups = groups[len(self.on_the_device) :]
        else:
            self.on_the_device = groups
        self.add_state([sum(groups) * zero.master_size])
        if self.itemsize != zero.master_size or "optimizer" in self.job.offloaded:
            self.add("optimizer", sum(groups) * zero.master_size)

    def _sub_groups(self) -> list[int]:
        """Return each sub-group's elements on this rank. Experts have sub-groups of their own."""
        groups, limit = [], self.job.zero.count("sub_group_size")
        for is_expert in (False, True):
            groups.append(0)
            for place in self.trained:
                if self.inventory.weights[place].is_expert == is_expert:
                    if groups[-1] >= limit:
                        groups.append(0)
                    groups[-1] += self.shards[place]
        return [numel for numel in groups if numel]

    def state_sizes(self) -> set[int]:
        return {self.job.zero.master_size}

    def _schedule(self) -> None:
        """List the order of the weights' uses, which DeepSpeed records in the first step."""
        uses = [
            self.inventory.own[event.subject]
            for event in self.timeline.events
            if event.kind in (Kind.ENTER, Kind.BACK_ENTER) and event.subject in self.inventory.own
        ]
        self.turn = 0
        self.queue = deque(
            (turn, place) for turn, module_places in enumerate(uses) for place in module_places
        )
        self.wanted_until: dict[int, int] = {}
        self.distance = [0]
        """For each turn, the number of elements that all earlier turns use."""
        self.turns: dict[int, deque[int]] = {}
        for turn, module_places in enumerate(uses):
            self.distance.append(self.distance[-1] + self._numel(module_places))
            for place in module_places:
                self.turns.setdefault(place, deque()).append(turn)

    def part_of(self, weight: Weight) -> tuple[int, ...]:
        return (ceil_div(weight.numel, self.job.ranks_of(weight)),)

    def _numel(self, places: list[int]) -> int:
        return sum(self.inventory.weights[place].numel for place in places)

    def _shard_bytes(self, place: int) -> int:
        return self.shards[place] * self.sizes[place]

    def _gradient_bytes(self, place: int) -> int:
        """Return the size of a gradient's partition. A float32 parameter's is summed in float32."""
        return self.shards[place] * max(self.sizes[place], self.sum_size)

    def _padded_bytes(self, place: int) -> int:
        return self._shard_bytes(place) * self.job.ranks_of(self.inventory.weights[place])

    def _whole_bytes(self, place: int) -> int:
        """Return the extra bytes of a gathered weight, which are 0 on a single rank."""
        is_split = self.job.ranks_of(self.inventory.weights[place]) > 1
        return self._padded_bytes(place) if is_split else 0

    def _gather(self, places: list[int]) -> None:
        places = [place for place in dict.fromkeys(places) if place not in self.whole]
        self.whole.update(places)
        self.live += self._numel(places)
        size = sum(map(self._whole_bytes, places))
        self.add("gathered", size)
        if len(places) > 1:
            self.in_flight |= dict.fromkeys(places, _Gather(size, set(places)))

    def _fetch(self, module_places: list[int]) -> None:
        """Take one turn: gather a module's weights, and prefetch those that come next."""
        self._gather(module_places)
        for place in module_places:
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
        zero = self.job.zero
        room = min(
            zero.count("max_live_parameters") - self.live, zero.count("prefetch_bucket_size")
        )
        places = []
        while self.queue and room > 0:
            turn, place = self.queue.popleft()
            self.wanted_until[place] = turn
            if place not in self.whole and place not in places:
                places.append(place)
                room -= self.inventory.weights[place].numel
        self._gather(places)

    def _release(self, module_places: list[int]) -> None:
        """Free a module's weights, except those that are small, prefetched or soon used again."""
        horizon = self.distance[self.turn] + self.job.zero.count("max_reuse_distance")
        for place in module_places:
            turns = self.turns[place]
            is_soon = bool(turns) and self.distance[turns[0]] < horizon
            is_prefetched = self.wanted_until.get(place, -1) >= self.turn
            if place in self.whole and not (is_soon or is_prefetched or place in self.small):
                self._keep_secondary(place)
                self.whole.remove(place)
                self.live -= self._numel([place])
                self.add("gathered", -self._whole_bytes(place))

    def _keep_secondary(self, place: int) -> None:
        """Allocate hpZ's secondary partition of a weight, if it has none yet."""
        ranks = self.job.zero.secondary_ranks
        if ranks > 1 and place not in self.secondary:
            self.secondary[place] = self._whole_bytes(place) // ranks
            self.add("parameters", self.secondary[place])

    def enter(self, name: str) -> None:
        if name in self.inventory.own:
            self._fetch(self.inventory.own[name])

    def leave(self, name: str) -> None:
        if name in self.inventory.own and name not in self.in_backward:
            self._release(self.inventory.own[name])

    def back_enter(self, name: str) -> None:
        # A module's backward is over once the pass enters a module outside it.
        finished = [n for n in self.in_backward if n and not name.startswith(f"{n}.")]
        for done in finished:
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
        """Return whether the bucket's gradients are copied into the contiguous buffer."""
        return self.is_contiguous and self.bucket_numel <= self.capacity

    def _reduce(self) -> None:
        """Reduce the bucket, through a new buffer that interleaves the gradients by rank.

        A single gradient that needs no padding is reduced without that buffer.
        """
        numel = self.bucket_numel
        if len(self.bucket) > 1 or numel % self.job.ranks:
            self.borrow("gathered", sum(map(self._padded_bytes, self.bucket)))
        if not self._is_in_buffer():
            self.add("gathered", -sum(self._numel([p]) * self.sizes[p] for p in self.bucket))
        self.bucket, self.bucket_numel = [], 0

    def end(self, _: None) -> None:
        self._reduce()
        for place in self.whole:
            self._keep_secondary(place)
            self.add("gathered", -self._whole_bytes(place))

    def step(self) -> None:
        self.add("parameters", -sum(self.secondary.values()))
        largest, master_size = max(self.on_the_device, default=0), self.job.zero.master_size
        if "optimizer" in self.job.offloaded and not self.job.on_cpu:
            self.borrow("other", largest * master_size)  # the denominator of torch's Adam
            return
        self.add("other", largest * master_size)
        if self.sum_size != master_size:
            self.borrow("other", largest * self.sum_size)
        self.update([largest * master_size])
