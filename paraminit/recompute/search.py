"""The choices of modes that no other choice beats in both memory and recomputation.

This is a knapsack with one option per block, in which blocks can share an allocation. It is solved
block by block, with partial choices grouped by the shared allocations that they have paid for.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from paraminit.recompute.costs import Cost, Costs

# Past this many partial choices, an evenly spread sample goes on. Like blocks never get there.
_LIMIT = 2000


class Choice(NamedTuple):
    bytes: int
    cost: Cost
    modes: tuple[str | None, ...]


def best_choices(
    costs: Costs, allowed: Sequence[str | None], also: Iterable[Sequence[str | None]] = ()
) -> list[Choice]:
    """From the smallest to the cheapest. None is beaten by one of the choices in `also`."""
    options = [{mode: block[mode] for mode in allowed} for block in costs.options]
    certain = costs.always.union(
        *(set.intersection(*(option.held for option in block.values())) for block in options)
    )
    last_use = {
        serial: place
        for place, block in enumerate(options)
        for option in block.values()
        for serial in option.held
    }
    groups = {frozenset[int](): [Choice(costs.bytes_of(certain), Cost(), ())]}
    for place, block in enumerate(options):
        grown: dict[frozenset[int], list[Choice]] = defaultdict(list)
        for paid, choices in groups.items():
            for mode, option in block.items():
                new = option.held - certain - paid
                size = costs.bytes_of(new) + option.extra_bytes
                still_shared = frozenset(s for s in paid | new if last_use[s] > place)
                grown[still_shared] += [
                    Choice(c.bytes + size, c.cost.plus(option.cost), (*c.modes, mode))
                    for c in choices
                ]
        groups = _thinned({paid: _unbeaten(choices) for paid, choices in grown.items()})
    return _unbeaten([*groups[frozenset()], *(evaluate(costs, modes) for modes in also)])


def evaluate(costs: Costs, modes: Sequence[str | None]) -> Choice:
    chosen = [block[mode] for block, mode in zip(costs.options, modes, strict=True)]
    size = costs.bytes_of(costs.always.union(*(option.held for option in chosen)))
    cost = Cost()
    for option in chosen:
        size, cost = size + option.extra_bytes, cost.plus(option.cost)
    return Choice(size, cost, tuple(modes))


def _unbeaten(choices: list[Choice]) -> list[Choice]:
    kept: list[Choice] = []
    for choice in sorted(choices, key=lambda choice: choice[:2]):
        if not kept or choice.cost < kept[-1].cost:
            kept.append(choice)
    return kept


def _thinned(groups: dict[frozenset[int], list[Choice]]) -> dict[frozenset[int], list[Choice]]:
    pairs = [(choice, paid) for paid, choices in groups.items() for choice in choices]
    if len(pairs) <= _LIMIT:
        return groups
    pairs.sort(key=lambda pair: pair[0][:2])
    step = -(-len(pairs) // _LIMIT)
    runs = [pairs[start : start + step] for start in range(1, len(pairs), step)]
    thinned = defaultdict(list)
    for choice, paid in [pairs[0], *(min(run, key=lambda pair: pair[0].cost) for run in runs)]:
        thinned[paid].append(choice)
    return thinned
