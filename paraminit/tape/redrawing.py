"""Give one placeholder the values that its steps would have drawn from other generator states.

Nodes may be shared with other tensors, such as a deep copy, which must keep their values. So the
random nodes and all their descendants are copied, and only the copies are changed.
"""

import copy
from collections.abc import Sequence

import torch

from paraminit import rng
from paraminit.tape.graph import Drawn, Node, Redrawn, Ref, Write
from paraminit.tape.history import History
from paraminit.tape.tensor.cell import lock
from paraminit.tape.tensor.placeholder import Placeholder


def can_redraw(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` views all of its storage, and only `Write`s follow its draws."""
    assert isinstance(tensor, Placeholder)
    cell, view = tensor._cell, tensor._view
    shows_all = cell.whole is None and view.is_nested and view.numel == cell.node.numel
    return shows_all and all(isinstance(node, Drawn | Write) for node in _random_nodes(tensor))


def redraw(tensor: torch.Tensor, positions: Sequence[rng.Position]) -> None:
    """Replace the `History.positions` of this tensor alone with `positions`."""
    assert isinstance(tensor, Placeholder)
    with lock:
        twins = {node: copy.copy(node) for node in _random_nodes(tensor)}
        drawing = (twin for twin in twins.values() if twin.position)
        for twin, position in zip(drawing, positions, strict=True):
            twin.position = position
        for twin in twins.values():
            _relink(twin, twins)
        tensor._cell.node = twins.get(tensor._cell.node, tensor._cell.node)


def _random_nodes(tensor: torch.Tensor) -> list[Node]:
    return [node for node in History(tensor).nodes if node.is_random]


def _relink(node: Node, twins: dict[Node, Node]) -> None:
    """Point a copied node at the copies of its parents."""
    if isinstance(node, Drawn):
        node.rejected, node.searched_by = {}, 0  # the search was of the old values
    if isinstance(node, Redrawn):
        node.earlier = twins[node.earlier]  # type: ignore[assignment]
    if isinstance(node, Write):
        node.before, node.base = (old and twins.get(old, old) for old in (node.before, node.base))
        node.operands = tuple(Ref(twins.get(old, old), view) for old, view in node.operands)
