"""Find the degrees that a plan allows: those that divide its numbers of heads and experts."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from paraminit._compat.torch_module import parameters_of
from paraminit.parallel.plans import PlanEntry

_HEAD_SIZES = ("head_dim", "head_size", "attention_head_size", "d_head")
_HEAD_COUNTS = ("num_heads", "n_heads", "n_head", "num_attention_heads")


class Count(NamedTuple):
    """A number of things, such as heads, that must divide evenly among the ranks."""

    number: int
    what: str


def heads(model: nn.Module, rules: list[PlanEntry]) -> list[Count]:
    """Return the number of heads of each linear layer whose output stays split.

    A layer without heads that has one of torch's styles gives its number of outputs instead.
    """
    parents = {child: parent for parent in model.modules() for child in parent.children()}
    by_owner: dict[nn.Module, dict[str, int]] = {}
    counts = []
    for rule in rules:
        if rule.cut is None or rule.cut.output != -1 or not isinstance(rule.module, nn.Linear):
            continue
        width, owner = rule.module.out_features, parents.get(rule.module, model)
        if isinstance(owner, nn.ModuleDict):
            continue  # an adapter, which is as wide as its layer
        if getattr(owner, "base_layer", None) is rule.module:
            owner = parents[owner]
        if number := next(_heads_in(owner, width), 0):
            by_owner.setdefault(owner, {})[rule.name] = number
        elif not isinstance(rule.style, str):  # torch's styles take every part to be equal
            counts.append(Count(width, f"outputs of {rule.name}"))
    for layers in by_owner.values():
        for name, number in layers.items():
            kind = "heads" if number == max(layers.values()) else "key-value heads"
            counts.append(Count(number, f"{kind} of {name}"))
    return counts


def _heads_in(attention: nn.Module, width: int) -> Iterator[int]:
    """Yield the numbers of heads in `width` outputs that the attributes of `attention` suggest."""
    for name in (*_HEAD_SIZES, *_HEAD_COUNTS):
        if type(value := vars(attention).get(name)) is int and value > 0 and width % value == 0:
            yield width // value if name in _HEAD_SIZES else value


def experts(rules: list[PlanEntry]) -> list[Count]:
    """Return the number of experts in each stack of matrices that `rules` split.

    A user's own style is assumed to split all such stacks in its module.
    """
    return [
        Count(parameter.size(0), f"experts of {rule.name}")
        for rule in rules
        for key in rule.parameters
        if (parameter := parameters_of(rule.module)[key]).dim() > 2 or key in rule.dims()
    ]


def working(ranks: int, counts: list[Count], step: int = 1) -> list[int]:
    """Return 1, and the multiples of `step` that divide `ranks` and all `counts`."""
    numbers = {ranks, *(count.number for count in counts)}
    multiples = range(step, min(numbers) + 1, step)
    return sorted({1, *(n for n in multiples if not any(number % n for number in numbers))})


def check(degree: int, ranks: Count, counts: list[Count], tensor_parallel: int = 1) -> None:
    """Raise if `degree` does not work, with the reason and the degrees that would work."""
    degrees = working(ranks.number, counts, tensor_parallel)
    if degree in degrees:
        return
    misfits = [count for count in (ranks, *sorted(counts)) if count.number % degree]
    problem = (
        f"does not divide the {misfits[0].number} {misfits[0].what}"
        if misfits
        else f"is not a multiple of sharding.tensor_parallel, {tensor_parallel}"
    )
    raise ValueError(f"{degree} {problem}. These would work: {', '.join(map(str, degrees))}.")
