"""Selective recomputation: keep the outputs of matmuls and attention, and recompute the rest.

Eager runs use our own dispatch mode instead of torch's. Torch's mode returns a kept output that has
since been changed in place, skips the random draws of a kept attention, and needs both passes to
run exactly the same operators, which autocast's cache and ZeRO-3's gathers prevent.
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from paraminit._compat.torch_ops import (
    TorchDispatchMode,
    named_arguments,
    tensors_in_tree,
    tree_map_only,
    written_arguments,
)
from paraminit._compat.torch_tensor import storages
from paraminit._compat.torch_trace import is_being_traced
from paraminit.simulate.meter import is_expensive


class KeptOutputs(TorchDispatchMode):
    """Keeps the expensive operators' outputs, and after `settle` returns them without computing.

    An operator is identified by its position among the expensive ones. A kept output is cloned
    before anything writes to it. `positions` maps a storage's id to the position that produced it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.outputs: dict[int, tuple[Any, Any]] = {}
        """Maps a position to the call (operator and input shapes) and its output."""
        self.positions: dict[int, int] = {}
        self.position = 0
        self.settled = False
        self.depth = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __enter__(self) -> "KeptOutputs":
        self.depth += 1
        if self.depth == 1:
            self.position = 0
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        self.depth -= 1
        super().__exit__(*exception)

    def settle(self, output: Any) -> None:
        """End the forward pass. Drop what aliases `output`, since the caller may change that."""
        for position in self._take_positions(tensors_in_tree(output)):
            del self.outputs[position]
        self.settled = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        written = written_arguments(op, args, kwargs)
        if written and not self.settled:
            for position in self._take_positions(written):
                self.outputs[position] = tree_map_only(Tensor, Tensor.clone, self.outputs[position])
        if written or self.depth > 1 or not is_expensive(op):
            return op(*args, **kwargs)
        position, self.position = self.position, self.position + 1
        call = (op, [tuple(arg.shape) for arg in args if isinstance(arg, Tensor)])
        if self.settled:
            kept_call, output = self.outputs.pop(position, (None, None))
            return output if kept_call == call else op(*args, **kwargs)
        output = op(*args, **kwargs)
        # An operator that draws random numbers must run again, or later dropout masks change.
        if not _draws(op, args, kwargs):
            self.outputs[position] = call, tree_map_only(Tensor, Tensor.detach, output)
            self.positions.update({id(s): position for s in storages(tensors_in_tree(output))})
        return output

    def _take_positions(self, tensors: list[Tensor]) -> set[int]:
        """Return the positions of kept outputs that share memory with `tensors`, each only once."""
        positions = {self.positions.pop(id(storage), -1) for storage in storages(tensors)}
        return positions & self.outputs.keys()


def compiled_contexts(keeps_expensive: bool, keeps_random: bool) -> tuple[Any, Any]:
    """Return the contexts for `checkpoint`'s `context_fn` under torch.compile.

    After a graph break they do nothing, and `KeptOutputs` is used instead.
    """

    def policy(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        is_kept = (keeps_expensive and is_expensive(op)) or (keeps_random and is_random)
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    if is_being_traced():
        return create_selective_checkpoint_contexts(policy)
    return nullcontext(), nullcontext()


def _draws(op: Any, args: Any, kwargs: Any) -> bool:
    """Return whether this call draws random numbers."""
    arguments = named_arguments(op, args, kwargs)
    if "dropout_p" in arguments:
        return arguments["dropout_p"] > 0
    return torch.Tag.nondeterministic_seeded in op.tags
