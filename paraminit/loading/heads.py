"""Tell a head from any other part that is only in the model, or only in the checkpoint.

Fine-tuning swaps heads, so a head may be new or left out. Any other difference is a mistake. The
same rules serve for the model and for the checkpoint, so they use only names and shapes.

The tensors without a partner are grouped into parts: the outermost modules in which no tensor has a
partner. A part is a head if it is outside the network's repeated blocks (such as its transformer
blocks), and one of these is true:

- It is named like a head.
- It lies beside a transformers model's base model, and has no repeated blocks of its own.
- It is the network's last layer, and is called `fc` or has a weight that is not square.

A mask token counts as a head too, since only a head for pretraining needs it.

In doubt a part is not a head, since the caller then gets an error that can be overruled.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from paraminit.weights.nesting import HOLDERS

Shape: TypeAlias = tuple[int, ...]
_Path: TypeAlias = tuple[str, ...]
HEAD_NAME = re.compile(
    r"head(s|_.*)?$|classifier|pooler|probe|logits|predictions$|^(score|cls|seq_relationship)$",
    re.IGNORECASE,
)
_MASK_TOKEN = re.compile(r"mask_token|mask_emb(ed|edding)?|masked_spec_embed")
_GROUP_OF_HEADS = re.compile(r"(heads|classifiers|probes)$", re.IGNORECASE)
# Files sort their keys, so in a checkpoint only such a name shows that a layer was the last.
_LAST_LAYER = re.compile(r"fc|out|linear|proj|final|last|regress|predict|class", re.IGNORECASE)
_BODY = re.compile(r"emb|stem|^w[tp]e$|attn|attention|coder|backbone|trunk|body", re.IGNORECASE)


class ModelPart(NamedTuple):
    """A group of tensors without a partner, and whether the group is a head."""

    name: str
    tensors: list[str]
    is_head: bool


@dataclass
class Side:
    """The tensors of a model, or of a checkpoint, arranged as a tree of module paths.

    Attributes:
        shapes: The shape of each tensor, by name.
        matched: The names that have a partner on the other side.
        bases: The prefixes of transformers' base models, which have no head, such as `bert.`.
        is_ordered: Whether `shapes` is in the order in which the modules were made.
    """

    shapes: Mapping[str, Shape]
    matched: Set[str]
    bases: Sequence[str] = ()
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

    def parts(self, left_over: list[str]) -> list[ModelPart]:
        """Group the names in `left_over` into parts, and decide which parts are heads.

        All modules beside a transformers model's base model together count as one head.
        """
        groups: dict[_Path, list[str]] = defaultdict(list)
        for name in left_over:
            path = _path(name)
            depths = (n for n in range(len(path)) if path[:n] not in self._has_match)
            groups[path[: next(depths, len(path))]].append(name)
        beside = [path for path in groups if self._is_beside_base(path)]
        if not any(self._has_matrix(path) or self._is_tied_decoder(path) for path in beside):
            beside = []
        names = [name for path in beside for name in groups.pop(path)]
        parts = [
            ModelPart(".".join(path), tensors, self._is_head(path))
            for path, tensors in groups.items()
        ]
        if names:
            parts.append(ModelPart(", ".join(map(".".join, beside)), names, is_head=True))
        return parts

    def _is_beside_base(self, path: _Path) -> bool:
        """Return whether `path` is a sibling of a matched base model, and may be in its head."""
        bases = (_path(base.removesuffix(".")) for base in self.bases)
        if not any(base in self._has_match and path[:-1] == base[:-1] for base in bases):
            return False
        if self._is_named_head(path):
            return True
        is_layer_of_series = self._is_numbered(path) and not self._has_match.isdisjoint(
            self._series(path)
        )
        return not (is_layer_of_series or self._has_blocks(path) or "emb" in path[-1])

    def _is_head(self, path: _Path) -> bool:
        if any(self._is_numbered(path[:depth]) for depth in range(1, len(path))):
            return False  # it is inside one of the repeated blocks
        is_mask_token = bool(_MASK_TOKEN.fullmatch(path[-1]))
        return is_mask_token or self._is_named_head(path) or self._is_last_layer(path)

    def _is_named_head(self, path: _Path) -> bool:
        is_named = HEAD_NAME.search(path[-1]) or any(map(_GROUP_OF_HEADS.search, path[-2:-1]))
        is_of_attention = any("attn" in part or "attention" in part for part in path)
        is_module = path in self._children
        # A head needs a weight matrix, except a mean pooler, which has only a norm's parameters.
        has_output = is_module and (self._has_matrix(path) or path[-1] == "pooler")
        return bool(is_named) and not is_of_attention and has_output

    def _is_last_layer(self, path: _Path) -> bool:
        is_layer = path in self._children and not self._is_composite(path)
        # A ResNet's `fc` is its head also when a wrapper holds the ResNet.
        is_outermost = HOLDERS.issuperset(path[:-1]) or path[-1] == "fc"
        if not (is_layer and is_outermost) or _BODY.search(path[-1]):
            return False
        matrices = (shape for _, shape in self._signature(path) if len(shape) > 1)
        if not any(shape[0] != shape[1] or path[-1] == "fc" for shape in matrices):
            return False
        if self._is_numbered(path):
            others = [other for other in self._series(path) if other != path]
            is_highest = all(_number(other) < _number(path) for other in others)
            return is_highest and self._signature(path) not in map(self._signature, others)
        siblings = ((*path[:-1], other) for other in self._children[path[:-1]])
        if any(other in self._has_match and self._is_named_head(other) for other in siblings):
            return False
        if not self.is_ordered:
            return bool(_LAST_LAYER.search(path[-1]))
        names = list(self.shapes)
        return self.matched.isdisjoint(names[names.index(self._below[path][0]) :])

    def _has_matrix(self, path: _Path) -> bool:
        return any(len(self.shapes[name]) > 1 for name in self._below[path])

    def _is_tied_decoder(self, path: _Path) -> bool:
        """Return whether `path` has only a bias, as a head tied to the embedding is saved."""
        return self._children.get(path) == {"bias"}

    def _has_blocks(self, path: _Path) -> bool:
        """Return whether `path` contains repeated blocks, as a decoder or a vision tower does."""
        return any(
            self._is_numbered(inner) and self._is_composite(inner)
            for inner in self._descendants(path)
        )

    def _descendants(self, path: _Path) -> Iterator[_Path]:
        for child in self._children.get(path, ()):
            yield (*path, child)
            yield from self._descendants((*path, child))

    def _is_numbered(self, path: _Path) -> bool:
        """Return whether `path` is like `layers.3`, or `block3` beside `block2`, not `wav2vec2`."""
        return path[-1].isdecimal() or (path[-1][-1:].isdecimal() and len(self._series(path)) > 1)

    def _series(self, path: _Path) -> list[_Path]:
        """Return `path` and its siblings that differ from it only in a number at the end."""
        stem, siblings = _stem(path[-1]), self._children[path[:-1]]
        return [(*path[:-1], sibling) for sibling in siblings if _stem(sibling) == stem != sibling]

    def _is_composite(self, path: _Path) -> bool:
        """Return whether `path` has submodules, and not only tensors."""
        return any((*path, child) in self._children for child in self._children.get(path, ()))

    def _signature(self, path: _Path) -> frozenset[tuple[_Path, Shape]]:
        """Return the relative names and shapes of the tensors under `path`."""
        return frozenset(
            (_path(name)[len(path) :], self.shapes[name]) for name in self._below[path]
        )


def _path(name: str) -> _Path:
    return tuple(name.split("."))


def _stem(part: str) -> str:
    return part.rstrip("0123456789")


def _number(path: _Path) -> int:
    return int(path[-1].removeprefix(_stem(path[-1])) or 0)
