"""What the engines that keep whole parameters on every rank allocate."""

from paraminit.planner.ledger import Ledger, ceil_div
from paraminit.planner.zero3 import MASTER_SIZE, setting


class Single(Ledger):
    """No engine."""

    def begin(self) -> None:
        self.updated = [weight.numel * weight.itemsize for weight in self.inventory.trained()]
        self.add("parameters", sum(w.numel * w.itemsize for w in self.inventory.weights))
        self.add_state(self.updated)

    def gradient(self, place: int) -> None:
        weight = self.inventory.weights[place]
        self.add("gradients", weight.numel * weight.itemsize)

    def step(self) -> None:
        self.update(self.updated)


class Ddp(Single):
    """Its buckets are a second copy of the gradients."""

    def begin(self) -> None:
        super().begin()
        self.add("gathered", sum(self.updated))


class Zero1(Ledger):
    """The optimizer has a float32 copy of its flat part of the parameters."""

    keeps_whole_gradients = True

    def begin(self) -> None:
        weights, cast = self.inventory.weights, self.job.compute_size
        trained = self.inventory.trained()
        self.itemsize = min((w.itemsize_under(cast) for w in trained), default=MASTER_SIZE)
        self.shard = ceil_div(sum(weight.numel for weight in trained), self.job.ranks)
        self.bucket = 0
        self.add("parameters", sum(w.numel * w.itemsize_under(cast) for w in weights))
        self.add("optimizer", self.shard * MASTER_SIZE)
        self.add_state([self.shard * MASTER_SIZE])

    def gradient(self, place: int) -> None:
        size = self.inventory.weights[place].numel * self.itemsize
        if not self.bucket:
            self.bucket = setting(self.job, "reduce_bucket_size") * self.itemsize
            self.add("gathered", self.bucket)
            if not self.keeps_whole_gradients:
                self.add("gradients", self.shard * self.itemsize)
        if self.keeps_whole_gradients:
            self.add("gradients", size)
        else:
            self.borrow("gathered", size)

    def step(self) -> None:
        self.add("gathered", -self.bucket)
        if "optimizer" in self.job.offloaded and not self.job.on_cpu:
            return
        self.now["gradients"] = self.shard * self.itemsize
        self.add("other", self.shard * MASTER_SIZE)
        self.now["gradients"] = 0
        self.update([self.shard * MASTER_SIZE])


class Zero2(Zero1):
    keeps_whole_gradients = False


class Zero0(Ledger):
    """In half precision, the optimizer has a float32 copy of each parameter and gradient."""

    BUCKET = 500_000_000  # the most elements that are flattened for one all-reduce

    def begin(self) -> None:
        cast, trained = self.job.compute_size, self.inventory.trained()
        self.updated = [weight.numel * MASTER_SIZE for weight in trained]
        self.copies = sum(self.updated) if cast != MASTER_SIZE else 0
        self.add(
            "parameters", sum(w.numel * w.itemsize_under(cast) for w in self.inventory.weights)
        )
        self.add("optimizer", self.copies)
        self.add_state(self.updated)

    def gradient(self, place: int) -> None:
        weight = self.inventory.weights[place]
        self.add("gradients", weight.numel * weight.itemsize_under(self.job.compute_size))

    def end(self, _: None) -> None:
        most = self.BUCKET * (self.job.compute_size or MASTER_SIZE)
        self.borrow("gathered", min(self.now["gradients"], most))

    def step(self) -> None:
        self.add("other", self.copies)
        self.update(self.updated)
