"""Bind a lazy model for a device: choose where its tensors will be filled, but not their values."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from paraminit import tape
from paraminit._compat import bnb
from paraminit._compat.torch_module import buffers_of
from paraminit.modules.holdings import Holding, TensorKind, registered, unregistered, walk
from paraminit.ranks.devices import CPU
from paraminit.ranks.dtensor import is_dtensor


def bind(moves: Iterable[tuple[Holding, torch.device]], attributes: Iterable[Holding]) -> None:
    """Move parameters and buffers as `Module.to` would, but keep lazy tensors lazy.

    Any of `attributes` that aliases a moved tensor moves with it.
    """
    moves = [(holding, device) for holding, device in moves if _must_move(holding.tensor, device)]
    aliases = {id(holding.tensor): holding.tensor for holding in attributes} if moves else {}
    storages: dict[Any, Any] = {}
    moved: dict[int, torch.Tensor] = {}
    for holding, device in moves:
        if id(tensor := holding.tensor) not in moved:
            is_lazy = tape.is_pending(tensor)
            with torch.no_grad():
                new = tape.bound_copy(tensor, device, storages) if is_lazy else tensor.to(device)
            if holding.kind is TensorKind.PARAMETER or id(tensor) in aliases:
                tensor.data, new = new, tensor
                move_scales(tensor)
            moved[id(tensor)] = new
        if holding.kind is TensorKind.BUFFER:
            buffers_of(holding.module)[holding.key] = moved[id(tensor)]
    for alias in aliases.values():
        tape.follow_move(alias, storages)


def move_scales(weight: torch.Tensor) -> None:
    """Move a 4-bit weight's scales and tables to its device, as `Params4bit.to` does.

    Lazy scales and tables stay lazy.
    """
    if bnb.is_4_bit(weight) and (state := bnb.state_of_weight(weight)):
        for tensor in (*bnb.scales_in(state), *bnb.tables_in(state)):
            tape.keep_lazy(tensor)
        state.to(weight.device)


@contextlib.contextmanager
def on_the_host(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Treat a model that is bound for `device` as built for the CPU, for a `with` block.

    This is for code that makes new weights on the device of the old weights, and would otherwise
    draw them from that device's generator.
    """
    before = list(registered(walk(model)))
    already_on_cpu = {holding.name for holding in before if holding.tensor.is_cpu}
    # A lazy tensor that its constructor put on the device stays there, and keeps drawing there.
    movable = [h for h in before if tape.is_bound(h.tensor) or not tape.is_pending(h.tensor)]
    bind(((h, CPU) for h in movable if h.tensor.device == device), unregistered(walk(model)))
    try:
        yield
    finally:
        after = (
            h for h in registered(walk(model)) if h.tensor.is_cpu and h.name not in already_on_cpu
        )
        bind(((holding, device) for holding in after), unregistered(walk(model)))


def _must_move(tensor: torch.Tensor, device: torch.device) -> bool:
    return tensor.device != device and not (tensor.is_meta or is_dtensor(tensor))
