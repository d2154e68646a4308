"""Replace the whole tensor that a lazy shard was cut from."""

from collections.abc import Callable, Iterable

import torch

from paraminit.base.boxes import Region
from paraminit.base.views import View
from paraminit.tape.capture.recorder import record
from paraminit.tape.graph import Ref
from paraminit.tape.rules.operation import assign, value_of
from paraminit.tape.tensor.cell import CPU, lock
from paraminit.tape.tensor.placeholder import Placeholder, is_pending


def is_shard_of(local: torch.Tensor, numel: int) -> bool:
    """Return whether `local` is a lazy shard of a tensor of at most `numel` elements."""
    if not (isinstance(local, Placeholder) and is_pending(local)):
        return False
    return local._cell.whole is not None and local._cell.whole.numel <= numel


def recut(
    local: torch.Tensor,
    boxes: Iterable[tuple[Region, Region]],
    make_whole: Callable[[torch.device], torch.Tensor],
    edit: Callable[[torch.Tensor], object] | None = None,
) -> None:
    """Record a new whole tensor, `make_whole(device)`, and make `local` a shard of it.

    Each of `boxes` pairs a box of the whole tensor with its place in `local`. With `edit`, the new
    tensor starts with the values of the old whole tensor, and `edit(whole)` changes it in place.
    Only `boxes` are copied to `local`, so they must cover this rank's part of the change.
    """
    assert isinstance(local, Placeholder)
    cell = local._cell
    with lock:
        with record() as tape:
            whole = make_whole(CPU if cell.needs_cpu_values else cell.device)
            if edit is not None:
                assert isinstance(whole, Placeholder) and cell.whole is not None
                flat = View.flat(cell.whole.numel)
                assign(whole._cell, flat, [Ref(cell.whole, flat)])
                edit(whole)
            node, view = value_of(whole)
        for box, place in boxes:
            assign(cell, local._view.box(place), [Ref(node, view.box(box))])
        # Ranks compare the whole tensor's history, and agree on its random stream.
        cell.whole = node
        if edit is None:
            cell.is_part, cell.sent_over = False, ()
        cell.tape.random_read = cell.tape.random_read or tape.random_read
