"""Support for loading a model that an engine has split over ranks, by layers or by slices."""

from collections import defaultdict

from torch import nn

from paraminit import engines
from paraminit.loading.entries import Entry
from paraminit.loading.matching import Match
from paraminit.modules.holdings import Holding, join, registered, walk
from paraminit.modules.matcher import plain_name


def without_other_stages(model: nn.Module, matched: Match) -> Match:
    """Return `matched` without the unused keys of layers that other pipeline stages load."""
    if not matched.unused:
        return matched
    elsewhere = tuple(
        f"{plain_name(join(prefix, name))}."
        # A stage without parameters matches no key, so its keys gain no wrapper's prefix.
        for root in (model, engines.inner_model(model))
        for prefix, module in walk(root)
        for engine in engines.ENGINES
        for name in engine.held_by_other_ranks(module)
    )
    unused = [k for k in matched.unused if not matched.names.get(k, k).startswith(elsewhere)]
    return matched._replace(unused=unused)


class LivePlaces:
    """Finds where the live model, outside `Unmodified.shown()`, has the tensors of an entry."""

    def __init__(self, model: nn.Module) -> None:
        self._holdings: dict[int, list[Holding]] = defaultdict(list)
        for holding in registered(walk(model)):
            self._holdings[id(holding.tensor)].append(holding)

    def of(self, entry: Entry) -> list[tuple[Holding, str]]:
        """Return the entry's live holdings, each with the last part of its state dict name."""
        first = entry.holdings[0]
        if any(holding.module is first.module for holding in self._holdings[id(first.tensor)]):
            return [(holding, entry.key) for holding in entry.holdings]
        cuts = engines.cuts_of(first.tensor)
        return [
            (holding, holding.key) for cut in cuts for holding in self._holdings[id(cut.tensor)]
        ]
