"""What loading has to know of a model that an engine has spread over ranks by layers or slices."""

from collections import defaultdict

from torch import nn

from paraminit import engines
from paraminit.loading.entries import Entry
from paraminit.loading.matching import Match
from paraminit.modules.holdings import Holding, join, registered, walk
from paraminit.modules.matcher import plain_name


def without_other_stages(model: nn.Module, matched: Match) -> Match:
    """The keys of the layers that other pipeline stages load are not unused."""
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
    """Where the model holds the tensors of its entries, outside `Unmodified.shown()`."""

    def __init__(self, model: nn.Module) -> None:
        self._holdings: dict[int, list[Holding]] = defaultdict(list)
        for held in registered(walk(model)):
            self._holdings[id(held.tensor)].append(held)

    def of(self, entry: Entry) -> list[tuple[Holding, str]]:
        """Each with the last part of its key in the live model's state dict."""
        first = entry.holdings[0]
        if any(held.module is first.module for held in self._holdings[id(first.tensor)]):
            return [(held, entry.key) for held in entry.holdings]
        cuts = engines.cuts_of(first.tensor)
        return [(held, held.key) for cut in cuts for held in self._holdings[id(cut.tensor)]]
