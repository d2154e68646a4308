"""A placeholder's recorded value as a source, and the steps that it comes from."""

import dataclasses
import hashlib
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from paraminit import rng
from paraminit._compat import torch_ops
from paraminit._compat.frames import Site
from paraminit.base.boxes import Region
from paraminit.base.source import Source
from paraminit.base.views import Piece, View, coalesce
from paraminit.tape.graph import (
    Blank,
    Call,
    Drawn,
    External,
    Literal,
    Node,
    RecordedSource,
    Ref,
    Result,
    Write,
)
from paraminit.tape.replay.planning import Planner
from paraminit.tape.replay.run import replay
from paraminit.tape.tensor.placeholder import Placeholder, ref_of

MAX_STEPS_SHOWN = 4


class Recording(RecordedSource):
    """The value that a placeholder had at one moment. Later writes do not change it."""

    def __init__(self, tensor: Placeholder) -> None:
        self.ref = ref_of(tensor)
        self.tape = tensor._cell.tape
        self.shape = torch.Size(self.ref.view.shape)
        self.dtype = self.ref.node.dtype

    def read(self, region: Region, out: torch.Tensor, *, defer: bool = False) -> None:
        replay(Ref(self.ref.node, self.ref.view.box(region)), out, defer=defer)


def source_of(tensor: torch.Tensor) -> Recording:
    """Return the current value of a placeholder as a source."""
    assert isinstance(tensor, Placeholder)
    return Recording(tensor)


def copies_of(tensor: torch.Tensor) -> list[tuple[Source, Piece]] | None:
    """Return the parts of sources that `tensor` is a copy of, or None if it is more than that.

    Each `Piece` says where a part lies in its source, and where in `tensor`.
    """
    assert isinstance(tensor, Placeholder)
    node, view = ref_of(tensor)
    piece = Piece(*coalesce(view, View.contiguous(view.shape)))
    segments, overlapping = Planner({}).split(node, piece, node.dtype)
    copies = [
        (part.node.source, part.piece) for part in segments if isinstance(part.node, External)
    ]
    return None if overlapping or len(copies) < len(segments) else copies


class Origin(NamedTuple):
    """For the report: the steps that made a tensor, in words, and the line of the main step."""

    steps: str
    site: Site | None
    searched_by: int = 0
    """How many ranks shared the search of a whole draw while it was recorded, if there was one."""


def is_drawn_after_sharding(tensor: torch.Tensor) -> bool:
    """Return whether a shard got random values after it was cut, which its `History` omits."""
    assert isinstance(tensor, Placeholder)
    whole = tensor._cell.whole
    later = _ancestry(tensor._cell.node, after=whole.time) if whole else ()
    return any(node.position for node in later)


class History:
    """All the nodes that a tensor's values depend on. A shard has its whole tensor's history."""

    def __init__(self, tensor: torch.Tensor, steps: int | None = None) -> None:
        """`steps` limits the history to that many nodes, starting from the tensor's own."""
        assert isinstance(tensor, Placeholder)
        cell = tensor._cell
        self.tape = cell.tape
        self.root = cell.whole or cell.node
        self.is_part, self.sent_over = cell.is_part, cell.sent_over
        self.nodes = list(itertools.islice(_ancestry(self.root), steps))
        self._random = [node for node in self.nodes if node.position]

    @property
    def positions(self) -> list[rng.Position]:
        """The generator's position at each random step. Setting them changes the values."""
        return [node.position for node in self._random if node.position]

    @positions.setter
    def positions(self, positions: Sequence[rng.Position]) -> None:
        for node, position in zip(self._random, positions, strict=True):
            node.position = position

    def results(self) -> list[Result]:
        """Return the outputs of calls on whole tensors, in an order that only the graph decides."""
        return [node for node in self.nodes if isinstance(node, Result)]

    def digest(self) -> bytes:
        """Return a hash of the steps that is comparable between ranks. It ignores `positions`."""
        numbers = {node: number for number, node in enumerate(self.nodes)}
        digest = hashlib.blake2b(digest_size=16)
        for node in self.nodes:
            parents = [numbers[parent] for parent in node.parents()]
            digest.update(repr((node.dtype, node.numel, parents, _details(node))).encode())
            if isinstance(node, Literal):
                with torch_ops.plain_torch():
                    digest.update(node.values.view(torch.uint8).numpy().data)
        return digest.digest()

    def formula(self) -> Hashable | None:
        """Return a key that, within this process, is equal only for equal values.

        Returns None if the values depend on a random draw or on a source.
        """
        if self.root.is_random or any(isinstance(node, External) for node in self.nodes):
            return None
        calls = [node for node in self.nodes if isinstance(node, Call)]
        conditions = (
            (call.settings, call.device, *call.layouts, *(arg.device for arg in call.arguments))
            for call in calls
        )
        return self.digest(), *conditions

    def origin(self) -> Origin:
        """Describe the steps in words, and find the line that asked for the main step."""
        steps = sorted((node for node in self.nodes if node.label), key=lambda node: node.time)
        if not steps:
            return Origin(_unlabelled(self.nodes), None)
        labels = list(dict.fromkeys(node.label for node in steps))
        if len(labels) > MAX_STEPS_SHOWN:
            labels[MAX_STEPS_SHOWN - 1 : -1] = ["..."]
        main = next((node for node in reversed(steps) if node in self._random), steps[0])
        searches = [n.searched_by for n in self._random if isinstance(n, Drawn) and n.searched_by]
        return Origin(", ".join(labels), main.site, min(searches, default=0))


def _ancestry(root: Node, after: int = -1) -> Iterator[Node]:
    """Yield `root` and its ancestors once each, in an order that only the graph decides.

    Only the nodes whose time is later than `after` are visited.
    """
    stack = [root] if root.time > after else []
    seen = set(stack)
    while stack:
        node = stack.pop()
        yield node
        for parent in node.parents():
            if parent not in seen and parent.time > after:
                seen.add(parent)
                stack.append(parent)


def _unlabelled(nodes: list[Node]) -> str:
    """Describe a history in which no node has a label."""
    for node in nodes:
        if isinstance(node, External):
            return node.source.label or type(node.source).__name__
    return "never written" if any(isinstance(node, Blank) for node in nodes) else "given values"


def _details(node: Node) -> Any:
    """Return what the digest covers of a node, besides its dtype, size and parents."""
    if isinstance(node, Drawn):
        return node.draw.kind, node.draw.params, getattr(node, "bounds", None)
    if isinstance(node, Write):
        return node.view, _stable(node.function), [operand.view for operand in node.operands]
    if isinstance(node, Call):
        return _stable(node.function), [(ref.view, layout) for ref, layout, _ in node.arguments]
    if isinstance(node, Result):
        return node.index
    if isinstance(node, External) and node.source.settings is not None:
        return type(node.source).__name__, node.source.settings
    return type(node).__name__


def _stable(value: Any) -> Any:
    """Return `value` without the addresses and device numbers that differ between processes."""
    if dataclasses.is_dataclass(value):
        return _stable([getattr(value, field.name) for field in dataclasses.fields(value)])
    if isinstance(value, dict):
        return _stable(list(value.items()))
    if isinstance(value, list | tuple):
        return [_stable(item) for item in value]
    return None if isinstance(value, torch.Generator | torch.device) else str(value)
