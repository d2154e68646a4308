"""Choose a model's blocks, for sharding, activation checkpointing, casting and norms."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from paraminit.modules.matcher import (
    ROLES,
    Matcher,
    Selector,
    find_modules,
    flatten,
    fold,
    matcher,
    no_match_error,
    plain_name,
    unwrap,
)
from paraminit.modules.repeats import (
    Named,
    children,
    find_repeats,
    has_forward,
    members,
    outermost,
    repeated_members,
)

__all__ = ["Block", "Matcher", "Selector", "find_blocks", "find_modules", "matcher"]


@dataclass(frozen=True)
class Block:
    """One of a model's repeated units."""

    name: str
    """The dotted name, which `model.get_submodule` takes."""
    module: nn.Module = field(repr=False)
    stack: str
    """The dotted name of the container that it is numbered in."""
    index: int
    """Its number in the stack, from 0."""
    last: int
    """The number of the stack's last block."""


def find_blocks(model: nn.Module, blocks: "Selector | None" = None) -> list[Block]:
    """Return the blocks of `model`, in model order. No block contains another or comes twice.

    Without `blocks` they are found from the model's structure, and a model that repeats nothing has
    none. Otherwise they are the outermost modules that `blocks` covers (see `matcher`). The name of
    a stack, or of a module that contains one stack (`"encoder"`), stands for that stack's blocks.
    `"block"` stands for all the blocks that are found by default.
    """
    if blocks is None:
        return _number(model, {module for _, module in find_repeats(model)})
    items = list(flatten(blocks))
    if not items:
        raise no_match_error(f"blocks={blocks!r} selects no module", None, model.modules())
    return _number(model, {module for item in items for _, module in _select(model, item)})


def _select(model: nn.Module, item: Any) -> list[Named]:
    """Return the modules that a single selector chooses as blocks, or raise if there are none."""
    selected = _named_stack(model, item) if isinstance(item, str) else []
    if not selected:
        for name, module in outermost(*unwrap("", model), matcher(item)):
            selected += [(name, module)] if has_forward(module) else members(name, module)
    if not selected:
        stacks = {block.stack for block in find_blocks(model)}
        what = f"blocks={item!r} matches no module inside {type(model).__name__}"
        raise no_match_error(what, item, model.modules(), [*ROLES, *sorted(stacks)])
    return selected


def _named_stack(model: nn.Module, text: str) -> list[Named]:
    """Return the blocks of the one stack that `text` names, directly or through an ancestor."""
    blocks = find_blocks(model)
    if fold(text) == "block":
        return [(block.name, block.module) for block in blocks]
    path = f".{text.removesuffix('.*')}."
    inside = [block for block in blocks if path in f".{block.stack}."]
    if len({block.stack for block in inside}) != 1:
        return []
    return [(block.name, block.module) for block in inside]


def _number(model: nn.Module, chosen: set[nn.Module]) -> list[Block]:
    """Make a `Block` of each outermost `chosen` module, numbered within its stack."""
    # A shared module may be chosen under one name and lie inside another block under a second.
    nested = {inner for module in chosen for inner in module.modules() if inner is not module}
    placed = list(_place(*unwrap("", model), None, chosen - nested))
    sizes = Counter(stack for _, _, stack in placed)
    counts: Counter[str] = Counter()
    blocks = []
    for name, module, stack in placed:
        blocks.append(Block(name, module, stack, counts[stack], sizes[stack] - 1))
        counts[stack] += 1
    return blocks


def _place(
    name: str, module: nn.Module, stack: str | None, pending: set[nn.Module]
) -> Iterator[tuple[str, nn.Module, str]]:
    """Remove each module from `pending`, and yield it with its first name and its stack."""
    # Blocks may be grouped in stages, as in a ResNet. Their numbers continue from one stage to the
    # next, so the stack is the outermost container with repeated members.
    repeated = repeated_members(name, module) if stack is None else []
    stages = {stage for _, stage in repeated} if len(repeated) > 1 else set()
    here = plain_name(name)
    candidates = members(name, module) if stages else children(name, module)
    for path, child in candidates:
        if child in pending:
            pending.remove(child)
            yield path, child, here if stack is None else stack
        elif pending:
            yield from _place(path, child, here if child in stages else stack, pending)
