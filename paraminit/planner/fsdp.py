"""What FSDP2 and FSDP1 allocate, and when."""

import math

from paraminit._compat.torch_dist import fsdp2_reduces_in_place_on_one_rank
from paraminit.engines.fsdp2.placement import shard_dim
from paraminit.planner.inventory import Weight
from paraminit.planner.ledger import Ledger, ceil_div


class _Units(Ledger):
    """The schedule that FSDP1 and FSDP2 share.

    A unit is gathered for its forward and again for its backward. The backward pass prefetches one
    unit ahead. `whole` names the units that are gathered now, and `ready` has each unit's weights
    whose gradients wait to be reduced.
    """

    def begin(self) -> None:
        self.whole: set[str] = set()
        self.finished: list[str] = []
        """The units in the order in which their forward ended."""
        self.unit_of = {
            place: name for name, unit in self.inventory.units.items() for place in unit
        }
        self.ready: dict[str, list[Weight]] = {name: [] for name in self.inventory.units}
        self.updated: list[int] = []
        """The bytes of each tensor that the optimizer updates."""

    def members(self, name: str) -> list[Weight]:
        return [self.inventory.weights[place] for place in self.inventory.units[name]]

    def gathered_bytes(self, name: str) -> int:
        raise NotImplementedError

    def gather(self, name: str) -> None:
        if name not in self.whole:
            self.whole.add(name)
            self.add("gathered", self.gathered_bytes(name))

    def prefetch(self, name: str) -> None:
        self.gather(name)

    def release(self, name: str) -> None:
        if name in self.whole:
            self.whole.remove(name)
            self.add("gathered", -self.gathered_bytes(name))

    def reduce(self, name: str, weights: list[Weight]) -> None:
        """Count the reduce-scatter of the gradients of `weights`, which are in the unit `name`."""
        raise NotImplementedError

    def gradient_bytes(self, weights: list[Weight]) -> int:
        return sum(w.numel * w.itemsize_under(self.job.compute_size) for w in weights)

    def enter(self, name: str) -> None:
        if self.inventory.units.get(name):
            self.gather(name)

    def leave(self, name: str) -> None:
        if self.inventory.units.get(name) and self.phase == "forward":
            self.finished.append(name)
            if name and self.job.reshard:
                self.release(name)

    def back_enter(self, name: str) -> None:
        if self.inventory.units.get(name):
            self.gather(name)
            if name in self.finished:
                index = len(self.finished) - 1 - self.finished[::-1].index(name)
                del self.finished[index]
                if index:
                    self.prefetch(self.finished[index - 1])

    def gradient(self, place: int) -> None:
        weight = self.inventory.weights[place]
        self.ready[self.unit_of[place]].append(weight)
        self.add("gathered", self.gradient_bytes([weight]))

    def back_leave(self, name: str) -> None:
        weights, self.ready[name] = self.ready[name], []
        self.release(name)
        self.reduce(name, weights)

    def end(self, _: None) -> None:
        for name in sorted(self.inventory.units, key=bool):  # the root first
            if name in self.whole or self.ready[name]:
                self.back_leave(name)
        self.now["gathered"] = 0

    def step(self) -> None:
        self.update(self.updated)


class Fsdp2(_Units):
    """FSDP2 shards each parameter as `paraminit.shard` does. Collectives use a staging buffer."""

    def begin(self) -> None:
        super().begin()
        self.staged: dict[str, int] = {}
        self.last_gather = self.last_reduce = 0
        self.updated = [self.shard(weight) * weight.itemsize for weight in self.inventory.trained()]
        self.add("parameters", sum(self.shard(w) * w.itemsize for w in self.inventory.weights))
        self.add_state(self.updated)

    def part_of(self, weight: Weight) -> tuple[int, ...]:
        shape, ranks = list(weight.shape or (1,)), self.job.ranks_of(weight)
        split_dims = [dim for dim, size in enumerate(weight.whole or ()) if size != shape[dim]]
        dim = shard_dim(shape, ranks, split_dims)
        shape[dim] = ceil_div(shape[dim], ranks)
        return tuple(shape)

    def shard(self, weight: Weight) -> int:
        """Return the number of elements in one rank's shard of `weight`, with padding."""
        return math.prod(self.part_of(weight))

    def gathered_bytes(self, name: str) -> int:
        cast, members = self.job.compute_size, self.members(name)
        return sum(self.job.ranks_of(w) * self.shard(w) * w.itemsize_under(cast) for w in members)

    def prefetch(self, name: str) -> None:
        """Allocate the all-gather's staging buffer, and briefly a cast copy of the shards."""
        if name in self.whole or name in self.staged:
            return
        ranks = self.job.ranks_of(self.members(name)[0])
        self.staged[name] = size = self.gathered_bytes(name) if ranks > 1 else 0
        self.add("gathered", size)
        if any(w.itemsize_under(self.job.compute_size) != w.itemsize for w in self.members(name)):
            self.borrow("gathered", size // ranks)

    def gather(self, name: str) -> None:
        if name in self.whole:
            return
        self.prefetch(name)
        self.add("gathered", -self.last_gather)
        super().gather(name)
        # In the forward pass a staging buffer is kept until the next one exists.
        self.last_gather = self.staged.pop(name)
        if self.phase != "forward":
            self._drop_staging()

    def leave(self, name: str) -> None:
        super().leave(name)
        if not name:
            self._drop_staging()

    def _drop_staging(self) -> None:
        self.add("gathered", -self.last_gather)
        self.last_gather = 0

    def reduce(self, name: str, weights: list[Weight]) -> None:
        self.add("gathered", -self.last_reduce)
        self.last_reduce = 0
        if not weights:
            return
        numel, grad_itemsize = sum(map(self.shard, weights)), weights[0].itemsize
        sent_itemsize = self.job.reduce_size or weights[0].itemsize_under(self.job.compute_size)
        ranks = self.job.ranks_of(weights[0])
        is_alone = self.job.ranks == ranks == 1 and not self.job.has_replicas
        if is_alone and sent_itemsize == grad_itemsize and fsdp2_reduces_in_place_on_one_rank():
            self.add("gradients", numel * grad_itemsize)
            self.add("gathered", -self.gradient_bytes(weights))
            return
        self.last_reduce = numel * ranks * sent_itemsize
        self.add("gathered", self.last_reduce)
        self.add("gathered", -self.gradient_bytes(weights))
        self.add("gradients", numel * grad_itemsize)
        if sent_itemsize != grad_itemsize:
            self.borrow("gathered", numel * sent_itemsize)


class Fsdp1(_Units):
    """FSDP1 makes a unit one flat parameter, with a whole gradient if any part is trained."""

    def begin(self) -> None:
        super().begin()
        for name in self.inventory.units:
            if not self.members(name):
                continue
            size = self.shard(name) * self.members(name)[0].itemsize
            self.add("parameters", size)
            trained = sum(w.numel * w.itemsize for w in self.members(name) if w.trained)
            if trained:  # The trained weights may all lie in one rank's shard.
                self.updated.append(min(size, trained))
        self.add_state(self.updated)

    def part_of(self, weight: Weight) -> tuple[int, ...]:
        return (ceil_div(weight.numel, self.job.ranks),)  # on average

    def shard(self, name: str) -> int:
        """Return the number of elements in one rank's shard of the unit `name`."""
        return ceil_div(sum(weight.numel for weight in self.members(name)), self.job.ranks)

    def gathered_bytes(self, name: str) -> int:
        itemsize = self.members(name)[0].itemsize_under(self.job.compute_size)
        return self.shard(name) * self.job.ranks * itemsize

    def back_leave(self, name: str) -> None:
        if self.ready[name]:  # Autograd joins the gradients while the unit is still whole.
            self.add("gathered", self.gathered_bytes(name))
            self.add("gathered", -self.gradient_bytes(self.ready[name]))
        super().back_leave(name)

    def reduce(self, name: str, weights: list[Weight]) -> None:
        if not weights:
            return
        computed = weights[0].itemsize_under(self.job.compute_size)
        if self.job.reduce_size not in (None, computed):
            self.borrow("gathered", self.gathered_bytes(name) // computed * self.job.reduce_size)
        self.add("gradients", self.shard(name) * weights[0].itemsize)
        self.add("gathered", -self.gathered_bytes(name))
