"""Compute a storage as the recorded code did: step by step, and in place.

This needs memory for the whole storage, but runs each step only once. A replay by region starts
from the end instead, and repeats shared steps for every part that needs them.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch

from paraminit.base.views import View
from paraminit.tape.graph import CPU, Argument, Blank, Call, Literal, Node, Ref, Result, Write


class Stepwise:
    """Computes one storage.

    `evaluate` returns a copy of any value by a replay, and `run` calls an operator on its
    arguments. `known` has a `Literal` for the nodes that are already computed.
    """

    def __init__(
        self,
        known: Mapping[Any, Any],
        evaluate: Callable[[Argument], torch.Tensor],
        run: Callable[[Call, list[torch.Tensor]], list[torch.Tensor]],
    ) -> None:
        self._known, self._evaluate, self._run = known, evaluate, run
        self._memory: dict[Node, Any] = {}
        self._uses: Counter[Node] = Counter()

    def compute(self, root: Write) -> Literal:
        """Run the steps behind `root` in their recorded order, and return its flat values."""
        steps: list[Node] = [root]
        for node in steps:
            for parent in node.parents():
                self._uses[parent] += 1
                if self._uses[parent] == 1 and self._is_step(parent):
                    steps.append(parent)
        for node in sorted(steps, key=lambda node: (node.time, isinstance(node, Result))):
            self._memory[node] = self._step(node)
            for parent in node.parents():
                self._uses[parent] -= 1
                if not self._uses[parent]:
                    self._memory.pop(parent, None)
        return Literal(self._memory.pop(root))

    def _is_step(self, node: Node) -> bool:
        is_known = isinstance(self._known.get(node), Literal)
        return isinstance(node, Write | Call | Result) and not is_known

    def _step(self, node: Node) -> Any:
        """Compute one node: the outputs of a `Call`, or else the node's flat storage."""
        if isinstance(node, Call):
            is_read_only = getattr(node.function, "written", None) == ()
            return self._run(node, [self._argument(arg, is_read_only) for arg in node.arguments])
        if isinstance(node, Result):
            return View.flat(node.numel).on(self._memory[node.call][node.index]).cpu()
        assert isinstance(node, Write)
        operands = [self._argument(Argument(ref, ref.view), True) for ref in node.operands]
        values = node.function(operands) if node.function else operands[0].clone()
        storage = self._storage_before(node)
        node.view.on(storage).copy_(values)
        return storage

    def _argument(self, argument: Argument, is_read_only: bool) -> torch.Tensor:
        """Return an argument's values. They are a copy, unless a read-only view will do."""
        (node, view), layout, device = argument
        if node in self._memory:
            flat = self._memory[node]
        elif isinstance(source := self._known.get(node, node), Literal):
            flat = source.values
        else:
            return self._evaluate(argument)
        if is_read_only and view == layout and device == CPU:
            return view.on(flat)
        return self._evaluate(argument._replace(ref=Ref(Literal(flat), view)))

    def _storage_before(self, write: Write) -> torch.Tensor:
        """Return memory with the storage's earlier contents, which `write` may overwrite."""
        before, flat = write.before, View.flat(write.numel)
        if before is None or isinstance(before, Blank):
            return torch.zeros(write.numel, dtype=write.dtype, device=CPU)
        if isinstance(before, Write) and self._uses[before] == write.parents().count(before):
            if before in self._memory:
                return self._memory[before]  # no later step reads the old contents
        return self._argument(Argument(Ref(before, flat), flat), False)
