"""Undo the steps of a recipe on a lazy model, if a later one fails."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import nn

from paraminit import engines, tape
from paraminit._compat.torch_tensor import gradient_hooks
from paraminit.base import interrupts
from paraminit.managed.laziness import is_lazy
from paraminit.modules.holdings import registered, walk
from paraminit.modules.snapshot import restore_table, snapshot
from paraminit.ranks.dtensor import is_dtensor, local


@contextlib.contextmanager
def all_or_nothing(model: nn.Module) -> Iterator[Callable[[], object]]:
    """Roll a lazy model back if the `with` block raises.

    This yields a function to call once the model has its values, after which nothing is undone. A
    real model is never rolled back: that would keep all its parameters beside the shards.
    """
    undo = contextlib.ExitStack()
    if is_lazy(model):
        _remember(model, undo)
    try:
        yield undo.pop_all
    except BaseException:
        with interrupts.blocked():
            undo.close()
        raise


def _remember(model: nn.Module, undo: contextlib.ExitStack) -> None:
    """Add callbacks to `undo` that restore the present modules, tape and tensors."""
    modules = list(walk(model))
    tensors = {id(holding.tensor): holding.tensor for holding in registered(modules)}.values()
    undo.callback(snapshot(module for _, module in modules))
    undo.callback(tape.snapshot(map(local, tensors)))
    for tensor in tensors:
        is_real = not (is_dtensor(tensor) or tape.is_pending(tensor))
        saved = tape.attributes(tensor), dict(gradient_hooks(tensor))
        undo.callback(_restore, tensor, tensor.data if is_real else None, *saved)
    for _, module in modules:
        undo.callback(engines.forget, module)


def _restore(
    tensor: torch.Tensor,
    data: torch.Tensor | None,
    attributes: dict[str, object],
    hooks: dict[int, object],
) -> None:
    """Put back a tensor's data and gradient hooks, and delete the attributes added since."""
    if data is not None:
        tensor.data = data
    for name in tape.attributes(tensor).keys() - attributes.keys():
        del vars(tensor)[name]
    restore_table(gradient_hooks(tensor), hooks)
