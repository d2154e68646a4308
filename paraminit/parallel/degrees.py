"""The numbers of ranks over which a plan can split a model."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from paraminit._compat.torch_module import parameters_of
from paraminit.parallel.plans import PlanEntry

_HEAD_SIZES = ("head_dim", "head_size", "attention_head_size", "d_head")
_HEAD_COUNTS = ("num_heads", "n_heads", "n_head", "num_attention_heads")


class Count(NamedTuple):
    """Things of which each rank must get a whole and equal number."""

    number: int
    what: str


def heads(model: nn.Module, rules: list[PlanEntry]) -> list[Count]:
    """Of each layer that passes its part of the output on."""
    parents = {child: parent for parent in model.modules() for child in parent.children()}
    found: dict[nn.Module, dict[str, int]] = {}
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
            found.setdefault(owner, {})[rule.name] = number
        elif not isinstance(rule.style, str):  # torch's styles take every part to be equal
            counts.append(Count(width, f"outputs of {rule.name}"))
    for layers in found.values():
        for name, number in layers.items():
            kind = "heads" if number == max(layers.values()) else "key-value heads"
            counts.append(Count(number, f"{kind} of {name}"))
    return counts


def _heads_in(attention: nn.Module, width: int) -> Iterator[int]:
    for name in (*_HEAD_SIZES, *_HEAD_COUNTS):
        if type(value := vars(attention).get(name)) is int and value > 0 and width % value == 0:
            yield width // value if name in _HEAD_SIZES else value


def experts(rules: list[PlanEntry]) -> list[Count]:
    """A style of the user's own is taken to split the stacks of matrices in its module."""
    return [
        Count(parameter.size(0), f"experts of {rule.name}")
        for rule in rules
        for key in rule.parameters
        if (parameter := parameters_of(rule.module)[key]).dim() > 2 or key in rule.dims()
    ]


def working(ranks: int, counts: list[Count], step: int = 1) -> list[int]:
    """The degrees that divide `ranks` and all `counts`: 1, and multiples of `step`."""
    numbers = {ranks, *(count.number for count in counts)}
    multiples = range(step, min(numbers) + 1, step)
    return sorted({1, *(n for n in multiples if not any(number % n for number in numbers))})


def check(degree: int, ranks: Count, counts: list[Count], tensor_parallel: int = 1) -> None:
    if degree in (degrees := working(ranks.number, counts, tensor_parallel)):
        return
    misfits = [count for count in (ranks, *sorted(counts)) if count.number % degree]
    problem = (
        f"does not divide the {misfits[0].number} {misfits[0].what}"
        if misfits
        else f"is not a multiple of sharding.tensor_parallel, {tensor_parallel}"
    )
    raise ValueError(f"{degree} {problem}. These would work: {', '.join(map(str, degrees))}.")
