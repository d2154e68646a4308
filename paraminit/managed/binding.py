"""Binding a lazy model for a device, which changes where its values go and nothing else."""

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
    """Move parameters and buffers as `Module.to` would. Attributes that alias them go along."""
    moves = [(held, device) for held, device in moves if _must_move(held.tensor, device)]
    aliases = {id(held.tensor): held.tensor for held in attributes} if moves else {}
    storages: dict[Any, Any] = {}
    moved: dict[int, torch.Tensor] = {}
    for held, device in moves:
        if id(tensor := held.tensor) not in moved:
            is_lazy = tape.is_pending(tensor)
            with torch.no_grad():
                new = tape.destined_for(tensor, device, storages) if is_lazy else tensor.to(device)
            if held.kind is TensorKind.PARAMETER or id(tensor) in aliases:
                tensor.data, new = new, tensor
                move_scales(tensor)
            moved[id(tensor)] = new
        if held.kind is TensorKind.BUFFER:
            buffers_of(held.module)[held.key] = moved[id(tensor)]
    for alias in aliases.values():
        tape.follow_move(alias, storages)


def move_scales(weight: torch.Tensor) -> None:
    """Have a 4-bit weight's scales and tables follow it, as in `Params4bit.to`, but stay lazy."""
    if bnb.is_4_bit(weight) and (state := bnb.state_of_weight(weight)):
        for tensor in (*bnb.scales_in(state), *bnb.tables_in(state)):
            tape.keep_lazy(tensor)
        state.to(weight.device)


@contextlib.contextmanager
def on_the_host(model: nn.Module, device: torch.device) -> Iterator[None]:
    """A block in which a model that is bound for `device` is as if it had been built for the CPU.

    It is for code that makes new weights on the device of the old ones, and would draw them there.
    """
    before = list(registered(walk(model)))
    stay = {held.name for held in before if held.tensor.is_cpu}
    # What a constructor put on the device itself goes on drawing there.
    ours = [h for h in before if tape.is_bound(h.tensor) or not tape.is_pending(h.tensor)]
    bind(((h, CPU) for h in ours if h.tensor.device == device), unregistered(walk(model)))
    try:
        yield
    finally:
        after = (h for h in registered(walk(model)) if h.tensor.is_cpu and h.name not in stay)
        bind(((held, device) for held in after), unregistered(walk(model)))


def _must_move(tensor: torch.Tensor, device: torch.device) -> bool:
    return tensor.device != device and not (tensor.is_meta or is_dtensor(tensor))
