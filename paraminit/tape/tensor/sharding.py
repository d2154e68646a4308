"""Recognise that torch.distributed is sharding a placeholder, and note it on the cells.

FSDP2 and DTensor cut shards with ordinary operators, which the tape records like any other. Only
the caller tells such a cut from a script's own slice, so the stack is searched for it
(_compat/frames.py). A shard's cell then remembers the `whole` tensor that it was cut from. Ranks
compare the history of that tensor, and a read of the shard's values is an error.

| What torch does | What is noted |
|---|---|
| Moves a tensor to its mesh's device | `moved_from`. Operators still give the CPU's values. |
| Computes a new tensor from a placeholder | `whole` on the result, `is_sharded` on the original |
| `DTensor.from_local` | `is_part`: each rank has recorded only its own part |
| Scatters or broadcasts in `distribute_tensor` | `sent_over`. Nothing is sent. |
"""

import contextlib
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import ClassVar

from paraminit._compat import frames
from paraminit.errors import NotMaterializedError
from paraminit.tape.tensor.cell import Cell, CellState


class Lease:
    """A token that all lazy shards reference, to keep patches active while any shard is lazy.

    The context managers in `while_lazy` are entered when the token is created, and exited when the
    last reference to it is dropped. context/sharded_init.py adds its patches of DTensor there.
    """

    while_lazy: ClassVar[list[AbstractContextManager[None]]] = []
    _current: ClassVar[Callable[[], "Lease | None"]] = staticmethod(lambda: None)

    @staticmethod
    def take() -> "Lease":
        """Return the live token, or create it if there is none."""
        if (lease := Lease._current()) is None:
            lease, stack = Lease(), contextlib.ExitStack()
            for manager in Lease.while_lazy:
                stack.enter_context(manager)
            weakref.finalize(lease, stack.close)
            Lease._current = weakref.ref(lease)
        return lease


def is_move_to_mesh(operator: str) -> bool:
    """Return whether torch.distributed is calling `operator` to move a tensor to its mesh."""
    return operator == "_to_copy" and frames.called_by_torch_distributed()


def note_result(result: Cell, source: Cell, operator: str, *, in_block: bool) -> None:
    """Note that `operator` has made `result` from `source`. A result of a shard is a shard too."""
    result.whole, result.is_part, result.sent_over = source.whole, source.is_part, source.sent_over
    is_move = operator in ("_to_copy", "_pin_memory")
    if not in_block and not is_move and frames.called_by_torch_distributed():
        result.whole = source.whole or source.node
        source.is_sharded = (source.moved_from or source).is_sharded = True
    elif result.device != source.device and is_move_to_mesh(operator):
        result.moved_from = source.moved_from or source
    if result.whole is not None:
        result.state, result.lease = CellState.IN_MODEL, Lease.take()


def note_from_local(cell: Cell) -> None:
    """Note that `DTensor.from_local` got this cell. If it is no shard, it is a rank's own part."""
    cell.is_part |= cell.whole is None


def note_received(cell: Cell) -> None:
    """Note that a stock `distribute_tensor` would have sent the values of `cell` to this rank."""
    if (group := frames.group_that_first_rank_sends_to()) is not None:
        cell.sent_over += (group,)


def refuse_draw_by_dtensor(operator: str) -> None:
    """Raise if DTensor is calling a random operator on a lazy shard."""
    if frames.called_by_torch_distributed():
        raise NotMaterializedError(
            f"{operator} at {frames.user_site()} would give every shard of a lazy tensor "
            "the same random values. Call it before sharding, or fill the whole parameter in "
            "place, as nn.init.normal_ does."
        )
