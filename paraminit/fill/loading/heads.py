"""Tell a head from any other part that only one of a model and a checkpoint has.

Fine-tuning swaps heads, so a head may be new or left out. Any other difference is a mistake. The
same rules serve for both sides, so they go by names and shapes alone.

The tensors without a partner are grouped into parts: the outermost modules in which nothing has
one. A part is a head if it is a whole module outside the network's repeated blocks, and is named
like a head, or lies outside a transformers model's base, or comes last. In doubt it is not one,
since the caller then gets an error that can be overruled.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from paraminit.weights.nesting import HOLDERS

Shape: TypeAlias = tuple[int, ...]
_Path: TypeAlias = tuple[str, ...]
_HEAD = re.compile(r"head|classif|pooler|probe|predict|logits|^(score|cls|fc|output)$", re.I)
_INPUT = re.compile(r"emb|stem|^w[tp]e$", re.I)


class Part(NamedTuple):
    name: str
    tensors: list[str]
    is_head: bool


@dataclass
class Side:
    """The tensors of a model, or those of a checkpoint.

    Attributes:
        matched: The names that have a partner on the other side.
        base: The prefix of a transformers model's base, such as `bert.`, if there is one.
        is_ordered: Whether `shapes` is in the order in which the modules were made.
    """

    shapes: Mapping[str, Shape]
    matched: Set[str]
    base: str | None = None
    is_ordered: bool = False

    def __post_init__(self) -> None:
        self._below: dict[_Path, list[str]] = defaultdict(list)
        self._children: dict[_Path, set[str]] = defaultdict(set)
        self._has_match: set[_Path] = {()}
        for name in self.shapes:
            path = _path(name)
            for depth, child in enumerate(path, 1):
                self._below[path[:depth]].append(name)
                self._children[path[: depth - 1]].add(child)
                if name in self.matched:
                    self._has_match.add(path[:depth])

    def parts(self, left_over: list[str]) -> list[Part]:
        """The heads outside a transformers model's base count as one."""
        groups: dict[_Path, list[str]] = defaultdict(list)
        for name in left_over:
            path = _path(name)
            depth = next(n for n in range(len(path) + 1) if path[:n] not in self._has_match)
            groups[path[:depth]].append(name)
        parts, outside = [], {}
        for path, names in groups.items():
            if self._is_outside_base(path) and self._is_head(path):
                outside[".".join(path)] = names
            else:
                parts.append(Part(".".join(path), names, self._is_head(path)))
        if names := [name for each in outside.values() for name in each]:
            has_matrix = any(len(self.shapes[name]) > 1 for name in names)
            parts.append(Part(", ".join(outside), names, is_head=has_matrix))
        return parts

    def _is_head(self, path: _Path) -> bool:
        if any(self._is_numbered(path[:depth]) for depth in range(1, len(path))):
            return False  # it is a piece of a block
        if self._is_numbered(path):
            return self._is_last_of_its_kind(path)
        is_module = path in self._children
        has_matrix = any(len(self.shapes[name]) > 1 for name in self._below[path])
        if is_module and has_matrix and any(map(_HEAD.search, path)):
            return True
        stacks = list(self._stacks(path))
        if any(self._is_composite(member) for stack in stacks for member in stack):
            return False  # it has blocks of its own, as a decoder or a vision tower does
        if self._is_outside_base(path):
            return True
        repeats = any(len(set(map(self._signature, stack))) < len(stack) for stack in stacks)
        if repeats or not (is_module and has_matrix) or _INPUT.search(path[-1]):
            return False
        return self._comes_last(path)

    def _is_outside_base(self, path: _Path) -> bool:
        if self.base is None:
            return False
        base = _path(self.base.removesuffix("."))
        return base in self._has_match and path[:-1] == base[:-1]

    def _comes_last(self, path: _Path) -> bool:
        if self.is_ordered:
            names = list(self.shapes)
            return self.matched.isdisjoint(names[names.index(self._below[path][0]) :])
        # Files sort their names. All that can be seen is whether a head was found already.
        siblings = (each for each in self._children[path[:-1]] if _HEAD.search(each))
        return not any((*path[:-1], each) in self._has_match for each in siblings)

    def _is_last_of_its_kind(self, path: _Path) -> bool:
        """As the last layer of an `nn.Sequential` is, when no other has its shapes."""
        others = [each for each in self._series(path) if each != path]
        return (
            HOLDERS.issuperset(path[:-1])
            and path in self._children
            and not self._is_composite(path)
            and any(len(shape) > 1 for _, shape in self._signature(path))
            and all(_number(each) < _number(path) for each in others)
            and self._signature(path) not in map(self._signature, others)
        )

    def _is_numbered(self, path: _Path) -> bool:
        """Like `layers.3`, or `block3` beside `block2`, but not like `wav2vec2`."""
        return path[-1].isdecimal() or (path[-1][-1:].isdecimal() and len(self._series(path)) > 1)

    def _series(self, path: _Path) -> list[_Path]:
        """`path` and its siblings that differ from it only in a number at the end."""
        stem, siblings = _stem(path[-1]), self._children[path[:-1]]
        return [(*path[:-1], each) for each in siblings if _stem(each) == stem != each]

    def _stacks(self, path: _Path) -> Iterator[list[_Path]]:
        """Each series of numbered modules at any depth below `path`."""
        inner = [(*path, child) for child in self._children.get(path, ())]
        numbered = {_stem(each[-1]): each for each in inner if self._is_numbered(each)}
        yield from map(self._series, numbered.values())
        for each in inner:
            yield from self._stacks(each)

    def _is_composite(self, path: _Path) -> bool:
        return any((*path, child) in self._children for child in self._children.get(path, ()))

    def _signature(self, path: _Path) -> frozenset[tuple[_Path, Shape]]:
        return frozenset(
            (_path(name)[len(path) :], self.shapes[name]) for name in self._below[path]
        )


def _path(name: str) -> _Path:
    return tuple(name.split("."))


def _stem(part: str) -> str:
    return part.rstrip("0123456789")


def _number(path: _Path) -> int:
    return int(path[-1].removeprefix(_stem(path[-1])) or 0)
