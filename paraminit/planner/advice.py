"""Search for the cheapest change that makes a job fit in memory."""

import itertools
from collections.abc import Callable, Iterator

from paraminit.engines.deepspeed.config import read_config
from paraminit.modules.selector import find_blocks
from paraminit.planner.estimator import Estimator, engine_of
from paraminit.planner.result import Suggestion
from paraminit.planner.splits import degrees_of, zero_settings
from paraminit.planner.startup import NODE_RANKS
from paraminit.recipe import layout
from paraminit.recipe.config import Config

MOST_RANKS = 2**20
Change = tuple[Config, tuple[str, ...]]
"""A changed config, and a phrase for the user about each thing that was changed."""


def suggest(
    estimator: Estimator, config: Config, world_size: int, memory: int
) -> Suggestion | None:
    """Return the cheapest change that fits `memory`, or None if none is found.

    Sharding is tried first, then recomputation, low-precision storage of frozen weights, expert and
    tensor parallelism, and finally more ranks. A suggestion has been planned in full, and fits.
    """
    search = _Search(estimator, world_size, memory)
    bases = [_sharded(config)]
    if stored := search.stored(bases[0]):
        bases.append(stored)
    for base in itertools.chain(bases, search.splits(bases[0])):
        if fitting := search.least_recomputation(base):
            return search.suggestion(fitting, world_size)
    bases += list(search.splits(bases[0]))[-1:]
    changes = [change for base in bases for change in (base, search.checkpointed(base)) if change]
    sized = [(ranks, change) for change in changes if (ranks := search.fewest_ranks(change[0]))]
    if not sized:
        return None
    ranks, (config, words) = min(sized, key=lambda pair: pair[0])
    return search.suggestion(_for_other_ranks((config, (*words, f"use {ranks:,} ranks"))), ranks)


def _for_other_ranks(change: Change) -> Change:
    """Drop a fixed `train_batch_size`, which DeepSpeed checks against the number of ranks."""
    config, words = change
    if config.sharding.deepspeed is None:
        return change
    values = read_config(config.sharding.deepspeed).values
    if values.pop("train_batch_size", "auto") == "auto":
        return change
    values.setdefault("train_micro_batch_size_per_gpu", zero_settings(config).micro_batch)
    changed = config.replace(sharding=None).replace(sharding={"deepspeed": values})
    return changed, (*words, "let train_batch_size follow from the ranks")


def _sharded(config: Config) -> Change:
    """Return `config` changed so that its engine shards everything over all ranks."""
    sharding, engine = config.sharding, engine_of(config)
    if engine.startswith("zero"):
        changes: dict[str, dict[str, int]] = {}
        if engine != "zero3":
            changes["use ZeRO stage 3"] = {"stage": 3}
        if zero_settings(config).secondary_ranks > 1:
            changes["turn hpZ off"] = {"zero_hpz_partition_size": 1}
        return _with_zero_keys(config, changes)
    if engine in ("ddp", "none"):
        return config.replace(sharding={"engine": "fsdp2"}), ("shard with FSDP2",)
    if sharding.replicas > 1 or not sharding.reshard_after_forward:
        changed = config.replace(sharding={"replicas": None, "reshard_after_forward": None})
        return changed, ("shard over all ranks and reshard after forward",)
    return config, ()


def _with_zero_keys(config: Config, changes: dict[str, dict[str, int]]) -> Change:
    """Apply `changes`, which maps a description to the `zero_optimization` keys to set."""
    if not changes or config.sharding.deepspeed is None:
        return config, ()
    values = read_config(config.sharding.deepspeed).values
    values["zero_optimization"] = dict(zero_settings(config).section)
    for keys in changes.values():
        values["zero_optimization"] |= keys
    return config.replace(sharding={"deepspeed": values}), tuple(changes)


class _Search:
    """Tries changes to a config against one world size and memory limit."""

    def __init__(self, estimator: Estimator, world_size: int, memory: int) -> None:
        self.estimator, self.world_size, self.memory = estimator, world_size, memory

    def excess(self, config: Config, world_size: int | None = None) -> int:
        """Return the bytes by which `config` exceeds the limit: zero or less if it fits."""
        return self.estimator.cost(config, world_size or self.world_size).reserved - self.memory

    def suggestion(self, change: Change, world_size: int) -> Suggestion:
        config, words = change
        cost = self.estimator.cost(config, world_size)
        return Suggestion(words, config, world_size, cost.peak, cost.reserved)

    def stored(self, base: Change) -> Change | None:
        """Return `base` with frozen weights stored in fp8, or None if that saves no memory."""
        config, words = base
        weights = self.estimator.step(config).inventory.weights
        cannot_store = engine_of(config) == "fsdp1" or degrees_of(config)["tensor_parallel"] > 1
        if cannot_store or self.estimator.quantize or all(weight.trained for weight in weights):
            return None
        changed = config.replace(storage={"dtype": "fp8"})
        try:
            is_smaller = self.excess(changed) < self.excess(config)
        except ValueError:  # The model has frozen weights that cannot be stored.
            return None
        return (changed, (*words, "store frozen weights in fp8")) if is_smaller else None

    def splits(self, base: Change) -> Iterator[Change]:
        """Yield `base` with ever higher degrees of parallelism, as far as the model allows.

        Expert parallelism comes first, since it leaves the batch unchanged.
        """
        config, words = base
        if engine_of(config) != "fsdp2":
            return
        ranks = self.world_size // self.estimator.stages
        for key, max_degree in (("expert_parallel", ranks), ("tensor_parallel", NODE_RANKS)):
            start, degree = config, getattr(config.sharding, key)
            if key == "tensor_parallel" and (config.storage or self.estimator.quantize):
                max_degree = 0  # Stored and 4-bit weights do not support tensor parallelism.
            while (degree := 2 * degree) <= max_degree:
                changed = start.replace(sharding={key: degree})
                try:
                    layout.check(self.estimator.model, changed, self.estimator.plans, ranks)
                    self.estimator.step(changed)
                except ValueError:
                    break
                config, added = changed, f"use {key.replace('_', ' ')}ism of degree {degree}"
                yield config, (*words, added)
            if config is not start:
                words = (*words, added)

    def depth(self, config: Config) -> int:
        """Return the number of blocks in the longest stack, or 0 if activations are not traced."""
        if self.estimator.example_inputs is None:
            return 0
        return max(
            (b.last + 1 for b in find_blocks(self.estimator.model, config.blocks)), default=0
        )

    def checkpointed(self, base: Change, count: int | None = None, mode: str = "full") -> Change:
        """Return `base` with activation checkpointing on the first `count` blocks, or on all."""
        config, words = base
        if not (depth := self.depth(config)):
            return base
        is_all = count in (None, depth)
        section = {"target": "all" if is_all else f"first-{count}"}
        if mode != "full":
            section["mode"] = mode
        what = "all blocks" if is_all else f"the first {count} of {depth} blocks"
        how = "" if mode == "full" else " selectively"
        changed = config.replace(checkpointing=None).replace(checkpointing=section)
        return changed, (*words, f"checkpoint {what}{how}")

    def least_recomputation(self, base: Change) -> Change | None:
        """Return `base` with the least recomputation that fits, or None if no amount does."""
        if (excess := self.excess(base[0])) <= 0:
            return base
        if self.excess(self.checkpointed(base)[0]) > 0:
            return None
        selective = self.checkpointed(base, mode="selective")  # This mode repeats no matmul.
        if self.excess(selective[0]) <= 0:
            return selective
        count = least(
            lambda n: self.excess(self.checkpointed(base, n)[0]), 0, excess, self.depth(base[0])
        )
        return self.checkpointed(base, count)

    def fewest_ranks(self, config: Config) -> int | None:
        """Return the smallest larger world size at which `config` fits, or None."""
        unit = self.estimator.smallest_world(config)

        def excess(units: int) -> int:
            return self.excess(config, units * unit)

        low = self.world_size // unit
        while (high := 2 * low) * unit <= MOST_RANKS:
            if excess(high) <= 0:
                return unit * least(excess, low, excess(low), high)
            low = high
        return None


def least(excess: Callable[[int], int], low: int, low_excess: int, high: int) -> int:
    """Return a number that fits while its predecessor does not. `high` must fit and `low` must not.

    A number fits if its `excess` is at most 0. Each try may cost a whole trace, and the excess
    falls almost linearly, so two tries in three interpolate and the third bisects.
    """
    high_excess, tries = excess(high), 0
    while high - low > 1:
        tries += 1
        share = 0.5 if tries % 3 == 0 else low_excess / (low_excess - high_excess)
        middle = min(max(low + round(share * (high - low)), low + 1), high - 1)
        if (middle_excess := excess(middle)) <= 0:
            high, high_excess = middle, middle_excess
        else:
            low, low_excess = middle, middle_excess
    return high
