"""What the engines that keep whole parameters on every rank allocate."""

from collections.abc import Iterator

from paraminit.planner.allocator import reserved_bytes
from paraminit.planner.ledger import Ledger, ceil_div
from paraminit.planner.timeline import Kind
from paraminit.planner.zero_settings import FLOAT32_SIZE

# The most elements that DeepSpeed flattens for one all-reduce, outside ZeRO's own buckets.
_FLAT_BUCKET = 500_000_000


class _WholeGradients(Ledger):
    """The base of engines that keep autograd's whole gradients, in memory freed by activations."""

    reusing: tuple[str, ...] = ("activations", "other", "gradients")

    def gradient_bytes(self, place: int) -> int:
        weight = self.inventory.weights[place]
        return weight.numel * weight.itemsize_under(self.job.compute_size)

    def keeps_new_gradients(self) -> bool:
        """Return whether a new gradient stays allocated.

        If not, it is added to an existing gradient or reduced, and then released.
        """
        return not self.job.zero.accumulates

    def begin(self) -> None:
        weights, cast = self.inventory.weights, self.job.compute_size
        self.add("parameters", sum(w.numel * w.itemsize_under(cast) for w in weights))
        self.whole_gradients = sum(
            self.gradient_bytes(place) for place, weight in enumerate(weights) if weight.trained
        )

    def gradient(self, place: int) -> None:
        if self.keeps_new_gradients():
            self.add("gradients", self.gradient_bytes(place))

    def cached_in_the_passes(self) -> int:
        if not self.keeps_new_gradients():
            return super().cached_in_the_passes()
        return reserved_bytes(self._moves())

    def _moves(self) -> Iterator[int]:
        """Yield the timeline's allocations and releases, with an allocation for each gradient."""
        for event in self.timeline.events:
            yield from event.moves
            if event.kind is Kind.GRADIENT:
                yield self.gradient_bytes(event.subject)


class Single(_WholeGradients):
    """Training without an engine."""

    def begin(self) -> None:
        self.updated = [weight.numel * weight.itemsize for weight in self.inventory.trained()]
        self.add("parameters", sum(w.numel * w.itemsize for w in self.inventory.weights))
        self.add_state(self.updated)

    def gradient_bytes(self, place: int) -> int:
        weight = self.inventory.weights[place]
        return weight.numel * weight.itemsize

    def step(self) -> None:
        self.update(self.updated)


class Ddp(Single):
    """DDP, whose buckets are a second copy of the gradients."""

    def begin(self) -> None:
        super().begin()
        self.add("gathered", sum(self.updated))


class Zero0(_WholeGradients):
    """ZeRO stage 0. In half precision, each parameter and gradient has a float32 copy."""

    def begin(self) -> None:
        super().begin()
        self.updated = [weight.numel * FLOAT32_SIZE for weight in self.inventory.trained()]
        self.copies = sum(self.updated) if self.job.compute_size != FLOAT32_SIZE else 0
        self.add("optimizer", self.copies)
        self.add_state(self.updated)
        if not self.keeps_new_gradients():
            self.add("gradients", self.whole_gradients)

    def state_sizes(self) -> set[int]:
        return {FLOAT32_SIZE}

    def end(self, _: None) -> None:
        most = _FLAT_BUCKET * (self.job.compute_size or FLOAT32_SIZE)
        self.borrow("gathered", min(self.now["gradients"], most))

    def step(self) -> None:
        self.add("other", self.copies)
        self.update(self.updated)


class _FlatPartitions(_WholeGradients):
    """ZeRO stages 1 and 2: the optimizer has a master copy of this rank's flat partition.

    The *sums* are the reduced and accumulated gradients, whose item size is `sum_size`.
    """

    def begin(self) -> None:
        super().begin()
        job, trained = self.job, self.inventory.trained()
        sizes = (weight.itemsize_under(job.compute_size) for weight in trained)
        self.itemsize = min(sizes, default=FLOAT32_SIZE)
        self.sum_size = job.zero.accumulation_size or self.itemsize
        self.numel = sum(weight.numel for weight in trained)
        experts = sum(weight.numel for weight in trained if weight.is_expert)
        self.shards = [
            ceil_div(self.numel - experts, job.ranks),
            ceil_div(experts, job.expert_ranks),
        ]
        """The elements in this rank's partition of the dense weights, and of the experts'."""
        self.shard = sum(self.shards)
        self.add("optimizer", self.shard * job.zero.master_size)
        self.add_state([self.shard * job.zero.master_size])
        self.is_offloaded = "optimizer" in job.offloaded and not job.on_cpu
        if self.is_offloaded:  # Gradients go to the host through this buffer.
            self.add("other", max((weight.numel for weight in trained), default=0) * self.itemsize)

    def add_sums(self) -> None:
        """Allocate this rank's partition of the summed gradients.

        Sums in a wider dtype than the gradients stay on the device even under offloading.
        """
        is_wider = self.sum_size > self.itemsize
        part = "gathered" if is_wider and self.is_offloaded else "gradients"
        self.add(part, self.shard * self.sum_size)

    def offload_gradient(self, place: int) -> None:
        """Count the float64 copy from which an offloaded gradient's norm is taken on the device."""
        if self.is_offloaded:
            self.borrow("gathered", min(self.inventory.weights[place].numel, self.shard) * 8)

    def state_sizes(self) -> set[int]:
        return {self.job.zero.master_size}

    def bucket_bytes(self, itemsize: int) -> int:
        """Return the buckets' size. With `overlap_comm`, one fills while another is reduced."""
        zero = self.job.zero
        buckets = 2 if zero.is_on("overlap_comm", default=False) else 1
        return buckets * zero.count("reduce_bucket_size") * itemsize

    def step(self) -> None:
        """Update one group at a time. Its gradients are flattened and cast to the master dtype."""
        self.now["gathered"] = 0
        if self.is_offloaded:
            return
        self.now["gradients"], master_size = self.shard * self.sum_size, self.job.zero.master_size
        for shard in self.shards:
            self.add("other", shard * master_size)
            self.now["gradients"] -= shard * self.sum_size
            self.update([shard * master_size])
            self.add("other", -shard * master_size)


class Zero1(_FlatPartitions):
    """ZeRO stage 1, which keeps whole gradients until the backward pass ends."""

    def begin(self) -> None:
        super().begin()
        if not self.keeps_new_gradients():
            self.add("gradients", self.numel * self.sum_size)

    def gradient_bytes(self, place: int) -> int:
        size = self.job.zero.accumulation_size
        return self.inventory.weights[place].numel * size if size else super().gradient_bytes(place)

    def gradient(self, place: int) -> None:
        if not self.now["gathered"]:
            self.add("gathered", self.bucket_bytes(self.sum_size))
        super().gradient(place)

    def end(self, _: None) -> None:
        """Reduce the gradients, all of which exist at this point."""
        if self.sum_size > self.itemsize:
            self.add_sums()
        for place, weight in enumerate(self.inventory.weights):
            if weight.trained:
                self.offload_gradient(place)


class Zero1InBfloat16(_FlatPartitions):
    """`BF16_Optimizer`, which DeepSpeed uses at stage 1 to sum bfloat16 gradients in float32.

    The gradients and their sums are both whole. The sums are cast back for the all-reduce.
    """

    def begin(self) -> None:
        super().begin()
        self.add("gradients", self.numel * self.sum_size)
        if not self.keeps_new_gradients():
            self.add("gradients", self.whole_gradients)

    def end(self, _: None) -> None:
        self.borrow("gathered", self.numel * self.itemsize)

    def step(self) -> None:
        self.update([shard * FLOAT32_SIZE for shard in self.shards])


class Zero2(_FlatPartitions):
    """ZeRO stage 2, which reduces gradients bucket by bucket and keeps only its partition."""

    reusing = Ledger.reusing

    def begin(self) -> None:
        super().begin()
        self.has_bucket, self.in_bucket = False, 0
        if self.job.zero.accumulates:
            self.add_sums()

    def keeps_new_gradients(self) -> bool:
        return False

    def gradient(self, place: int) -> None:
        if not self.has_bucket:
            self.has_bucket = True
            self.add("gathered", self.bucket_bytes(self.itemsize))
            # With accumulation, `begin` has allocated the sums. If they have the gradients' dtype,
            # each microbatch is first reduced into a second buffer of that size.
            if not self.job.zero.accumulates or self.sum_size == self.itemsize:
                self.add_sums()
        size = self.gradient_bytes(place)
        self.add("gathered", size)
        if self.in_bucket + size > self.job.zero.count("reduce_bucket_size") * self.itemsize:
            self.end(None)
        self.in_bucket += size
        self.offload_gradient(place)
        self.add("gathered", -size)

    def end(self, _: None) -> None:
        """Reduce the current bucket, through a flattened copy."""
        self.borrow("gathered", self.in_bucket)
        self.in_bucket = 0
