"""Find the Pareto front of memory against recomputation, over the modes that blocks can have.

This is a knapsack problem with one option per block, in which blocks can share an allocation. It is
solved block by block. Partial candidates are grouped by the shared allocations that they have
already paid for, and only those on each group's own front are kept.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from paraminit.recompute.costs import Cost, Costs

# With more partial candidates than this, only an evenly spread sample is kept. A model whose
# blocks are all alike stays below it.
_LIMIT = 2000


class Candidate(NamedTuple):
    """A mode for each block, with the bytes that they keep alive and their cost."""

    bytes: int
    cost: Cost
    modes: tuple[str | None, ...]


def best_candidates(
    costs: Costs, allowed: Sequence[str | None], also: Iterable[Sequence[str | None]] = ()
) -> list[Candidate]:
    """Return the Pareto front, from the least memory to the least recomputation.

    The choices of modes in `also` compete too, even if sampling would have dropped them.
    """
    options = [{mode: block[mode] for mode in allowed} for block in costs.options]
    certain = costs.always.union(
        *(set.intersection(*(option.serials for option in block.values())) for block in options)
    )
    last_use = {
        serial: place
        for place, block in enumerate(options)
        for option in block.values()
        for serial in option.serials
    }
    groups = {frozenset[int](): [Candidate(costs.bytes_of(certain), Cost(), ())]}
    for place, block in enumerate(options):
        grown: dict[frozenset[int], list[Candidate]] = defaultdict(list)
        for paid, candidates in groups.items():
            for mode, option in block.items():
                new = option.serials - certain - paid
                size = costs.bytes_of(new) + option.extra_bytes
                still_shared = frozenset(s for s in paid | new if last_use[s] > place)
                grown[still_shared] += [
                    Candidate(c.bytes + size, c.cost.plus(option.cost), (*c.modes, mode))
                    for c in candidates
                ]
        groups = _thinned({paid: _pareto_front(candidates) for paid, candidates in grown.items()})
    return _pareto_front([*groups[frozenset()], *(evaluate(costs, modes) for modes in also)])


def evaluate(costs: Costs, modes: Sequence[str | None]) -> Candidate:
    """Return the candidate that gives the blocks these `modes`."""
    chosen = [block[mode] for block, mode in zip(costs.options, modes, strict=True)]
    size = costs.bytes_of(costs.always.union(*(option.serials for option in chosen)))
    cost = Cost()
    for option in chosen:
        size, cost = size + option.extra_bytes, cost.plus(option.cost)
    return Candidate(size, cost, tuple(modes))


def _pareto_front(candidates: list[Candidate]) -> list[Candidate]:
    """Return, by size, the candidates that are cheaper than every smaller one."""
    front: list[Candidate] = []
    for candidate in sorted(candidates, key=lambda candidate: candidate[:2]):
        if not front or candidate.cost < front[-1].cost:
            front.append(candidate)
    return front


def _thinned(
    groups: dict[frozenset[int], list[Candidate]],
) -> dict[frozenset[int], list[Candidate]]:
    """Return about `_LIMIT` candidates at most.

    The smallest is kept. The others are sorted by size and cut into equally long slices, and the
    cheapest of each slice is kept.
    """
    pairs = [(candidate, paid) for paid, candidates in groups.items() for candidate in candidates]
    if len(pairs) <= _LIMIT:
        return groups
    pairs.sort(key=lambda pair: pair[0][:2])
    step = -(-len(pairs) // _LIMIT)
    runs = [pairs[start : start + step] for start in range(1, len(pairs), step)]
    thinned = defaultdict(list)
    for candidate, paid in [pairs[0], *(min(run, key=lambda pair: pair[0].cost) for run in runs)]:
        thinned[paid].append(candidate)
    return thinned
