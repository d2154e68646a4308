"""Retry the C++ functions of torch that read lengths or indices straight from memory.

`tensor_split` and `ctc_loss` do so before they call any operator that could be recorded, and
therefore fail on an integer placeholder.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from paraminit._compat import torch_ops


def retrying(
    call: Callable[[], Any], placeholders: Sequence[Any], fill_integers: Callable[[], Any]
) -> Any:
    """Return `call()`. If a tensor's missing memory makes it fail, fill the integers and retry.

    The generator and the `placeholders` are rolled back before the second attempt.
    """
    nodes = [(tensor._cell, tensor._cell.node) for tensor in placeholders]
    state = torch.default_generator.get_state()
    try:
        return call()
    except RuntimeError as error:
        was_filled = any(cell.real is not None for cell, _ in nodes)
        if was_filled or not torch_ops.is_about_missing_memory(error):
            raise
    torch.default_generator.set_state(state)
    for cell, node in nodes:
        cell.node = node
    fill_integers()
    with torch_ops.no_dispatch_modes():  # it may also write straight to its own new tensors
        return call()
