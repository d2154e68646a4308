"""Resolve a checkpointing target to the modules that it names.

A target is a union of items: block numbers or phrases for them, dotted names, classes, roles and
predicates. In a dict, a key is either a mode, whose value is another target, or a class, role or
stack, whose value numbers the blocks to look in.
"""

import re
from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import Any

from torch import nn

from paraminit.modules.matcher import (
    ROLES,
    Matcher,
    class_matcher,
    class_name,
    fold,
    no_match_error,
    plain_name,
    suggestion,
)
from paraminit.modules.repeats import Named, has_forward, outermost
from paraminit.modules.selector import Block
from paraminit.recompute.numbers import WORDS, is_phrase, numbers_in
from paraminit.recompute.policy import MODES, BlockPolicy

_LISTS = (list, tuple, set, frozenset, range)


def modules_by_name(model: nn.Module) -> dict[str, nn.Module]:
    """Return every module, without wrappers, under the names that it had before wrapping."""
    named = model.named_modules(remove_duplicate=False)
    return {plain_name(name): module for name, module in named}


def resolve(model: nn.Module, blocks: list[Block], target: Any, mode: str) -> dict[str, str]:
    """Return the mode of each module that `target` names, by dotted name and in model order."""
    if isinstance(target, BlockPolicy):
        target = target.target
    if target is None or (isinstance(target, list | tuple) and not target):
        target = "all"
    resolver = _Resolver(model, blocks)
    chosen: dict[nn.Module, str] = {}
    for module, its_mode in resolver.with_modes(target, mode):
        if chosen.setdefault(module, its_mode) != its_mode:
            raise ValueError(
                f"The target gives {resolver.names[module]} two modes, {chosen[module]!r} and "
                f"{its_mode!r}. Leave it out of one of them."
            )
    resolver.refuse_nesting(chosen)
    return {name: chosen[module] for module, name in resolver.names.items() if module in chosen}


class _Resolver:
    """Finds the modules of one model that the parts of a target name."""

    def __init__(self, model: nn.Module, blocks: list[Block]) -> None:
        self.model, self.blocks = model, blocks
        self.modules = modules_by_name(model)
        self.names: dict[nn.Module, str] = {}
        for name, module in self.modules.items():
            self.names.setdefault(module, name)

    def with_modes(self, target: Any, mode: str) -> Iterator[tuple[nn.Module, str]]:
        """Yield each module that `target` names with its mode, which is `mode` by default."""
        if isinstance(target, Mapping):
            for key, value in target.items():
                if key in MODES:
                    yield from self.with_modes(value, key)
                else:
                    yield from ((module, mode) for module in self._entry(key, value))
            return
        for item in _items(target):
            if isinstance(item, Mapping):
                yield from self.with_modes(item, mode)
            else:
                yield from ((module, mode) for module in self._item(item))

    def refuse_nesting(self, chosen: Mapping[nn.Module, str]) -> None:
        """Raise if one chosen module is inside another."""
        for outer in chosen:
            inner = next((m for m in outer.modules() if m is not outer and m in chosen), None)
            if inner is not None:
                containing = [b for b in self.blocks if any(m is inner for m in b.module.modules())]
                where = f"In block {containing[0].index}, the" if containing else "The"
                raise ValueError(
                    f"{where} target selects both {class_name(outer)} ({self.names[outer]}) and "
                    f"{class_name(inner)} ({self.names[inner]}) inside it, which would be "
                    "recomputed twice. Select one of them."
                )

    def _item(self, item: Any) -> list[nn.Module]:
        """Return the modules that one item of a union names."""
        if _is_number(item):
            return [block.module for block in self._numbered(item, self.blocks)]
        if isinstance(item, str) and "." in item:
            return [self._named(item)]
        if isinstance(item, str | type):
            return self._entry(item, "all")
        if callable(item) and not isinstance(item, nn.Module):
            self._require_blocks()
            return [
                module
                for block in self.blocks
                for _, module in _within(block, lambda _, m, b=block: item(m, b.index, b.last))
            ]
        raise TypeError(
            f"{item!r} is not a checkpointing target. Use block numbers, words such as 'first-2', "
            "classes or their names, a predicate, or a list or dict of these."
        )

    def _entry(self, key: Any, value: Any) -> list[nn.Module]:
        """Return the modules that the class, role or stack `key` names, in the blocks `value`."""
        parts = self._parts(key)
        blocks = list(parts)
        return [
            module
            for item in _items(value)
            for block in self._numbered(item, blocks if self._is_stack(key) else self.blocks)
            for module in parts.get(block, ())
        ]

    def _is_stack(self, key: Any) -> bool:
        return any(block.stack == key for block in self.blocks)

    def _parts(self, key: Any) -> dict[Block, list[nn.Module]]:
        """Return the modules that the class, role or stack `key` names in each block."""
        if not isinstance(key, str | type):
            raise TypeError(f"A target's keys are classes, roles, stacks or modes, not {key!r}.")
        self._require_blocks()
        if isinstance(key, str) and fold(key) == "block":
            return {block: [block.module] for block in self.blocks}
        matches = class_matcher(key)
        parts = {block: [m for _, m in _within(block, matches)] for block in self.blocks}
        if any(parts.values()):
            return parts
        if self._is_stack(key):
            return {block: [block.module] for block in self.blocks if block.stack == key}
        raise self._unknown(key, matches)

    def _numbered(self, item: Any, blocks: list[Block]) -> list[Block]:
        """Return those of `blocks` that a number or a phrase such as "first-2" selects."""
        if not _is_number(item):
            hint = suggestion(item, _spellings(item)) if isinstance(item, str) else ""
            raise ValueError(
                f"{item!r} does not number blocks.{hint} Use a list of numbers, or "
                f"{', '.join(WORDS)}."
            )
        if isinstance(item, str):
            if numbers_in(item, 2**62):  # An empty choice, such as "none", needs no blocks.
                self._require_blocks()
            return [block for block in blocks if block.index in numbers_in(item, block.last + 1)]
        self._require_blocks()
        last = max(block.last for block in blocks)
        if not 0 <= item <= last:
            raise ValueError(f"Block {item} is out of range: the blocks are numbered 0 to {last}.")
        return [block for block in blocks if block.index == item]

    def _named(self, text: str) -> nn.Module:
        name = plain_name(text.removeprefix("."))
        module = self.modules.get(name) if name else None
        if module is None:
            hint = suggestion(name, self.modules)
            raise ValueError(f"{class_name(self.model)} has no module named {text!r}.{hint}")
        if not has_forward(module):
            raise ValueError(
                f"{name} is a {class_name(module)}, which is never called. For the blocks in it, "
                f"pass blocks={name!r}."
            )
        return module

    def _unknown(self, key: str | type, matches: Matcher) -> ValueError:
        label = key.__name__ if isinstance(key, type) else key
        if any(matches(name, module) for name, module in self.modules.items()):
            return ValueError(
                f"No block holds a {label} that is called. To make those modules the blocks, "
                f"pass blocks={label!r}."
            )
        words = ["block", *ROLES, *MODES, *_spellings(label), *(b.stack for b in self.blocks)]
        what = f"The target {label!r} is not a class of the model, a role, or {', '.join(WORDS)}"
        return no_match_error(what, key, self.model.modules(), words)

    def _require_blocks(self) -> None:
        if not self.blocks:
            raise no_blocks_error(self.model)


def no_blocks_error(model: nn.Module) -> ValueError:
    what = f"{class_name(model)} has no repeated blocks. Say what its blocks are with blocks="
    return no_match_error(what, None, model.modules())


def _items(target: Any) -> list[Any]:
    """Return the items of a union. A bare number counts blocks, and one in a list names a block."""
    if target is None or isinstance(target, bool):
        return ["none" if target is False else "all"]
    if isinstance(target, Integral | str) and re.fullmatch(r"-?\d+", count := str(target).strip()):
        if int(count) < 0:
            raise ValueError(f"A count of blocks cannot be {count}. Try 'last{count}'.")
        return [f"first-{count}"]
    return list(_split(target))


def _split(target: Any) -> Iterator[Any]:
    """Yield the items of nested lists and of comma-separated strings."""
    if isinstance(target, _LISTS):
        for item in target:
            yield from _split(item)
    elif isinstance(target, str):
        for text in map(str.strip, target.split(",")):
            if text.isdecimal():
                raise ValueError(
                    f"{text!r} could mean block {text} or the first {text} blocks. "
                    f"Write [{text}] or 'first-{text}'."
                )
            yield text
    else:
        yield target


def _is_number(item: Any) -> bool:
    if isinstance(item, str):
        return is_phrase(item)
    return isinstance(item, Integral) and not isinstance(item, bool)


def _spellings(text: str) -> list[str]:
    """Return each phrase for block numbers with the numbers of `text`, to suggest for a typo."""
    numbers = "".join(f"-{number}" for number in re.findall(r"\d+", text))
    stems = [word.partition("-")[0] for word in WORDS if ("-" in word) == bool(numbers)]
    return [stem + numbers for stem in stems]


def _within(block: Block, matches: Any) -> list[Named]:
    """Return the block if it matches, or else the outermost matching modules inside it."""

    def is_match(name: str, module: nn.Module) -> bool:
        return has_forward(module) and bool(matches(name, module))

    whole = (block.name, block.module)
    return [whole] if is_match(*whole) else list(outermost(*whole, is_match))
