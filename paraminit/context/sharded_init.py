"""Initialise a lazy model after sharding it: each rank gets its slice of one whole draw.

DTensor would draw each shard alone. It keeps them apart by moving the GPU generator's offset, but a
lazy model draws from the CPU's generator, so all ranks would get the same numbers. While any shard
is lazy, DTensor's random fills are therefore replaced: they are recorded on a whole placeholder,
which costs no memory, and the shard is cut from that. sharded_part.py does the same for rows.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from paraminit import tape
from paraminit._compat.torch_dist import TRUNCATED_NORMAL
from paraminit._compat.torch_ops import tensors_in_tree
from paraminit.base.patches import Patch, SharedPatches
from paraminit.context.sharded_part import (
    RANDOM_FILLS,
    ShardedSlice,
    is_lazy_shard,
    part_of,
    whole_like,
)
from paraminit.ranks.dtensor import local, owned_boxes

# These initializers need the whole tensor. The truncated normal does because it draws again until
# all values are in bounds.
_WHOLE_INITIALIZERS = (TRUNCATED_NORMAL, "orthogonal_", "sparse_", "eye_", "dirac_")


def _on_the_whole(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap an in-place initializer so that, for a lazy shard, it runs on the whole tensor."""

    @functools.wraps(stock)
    def fill(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(tensor, ShardedSlice):
            return tensor.draw(stock, *args, **kwargs)
        arguments = [*args, *kwargs.values()]
        if not is_lazy_shard(tensor) or tensors_in_tree(arguments):
            return stock(tensor, *args, **kwargs)

        def make_whole(device: torch.device) -> torch.Tensor:
            whole = whole_like(tensor, device, arguments)
            whole.requires_grad_(tensor.requires_grad)  # so that torch asks for no_grad as usual
            return stock(whole, *args, **kwargs)

        tape.recut(local(tensor), owned_boxes(tensor), make_whole)
        return tensor

    return fill


def _get_item(tensor: torch.Tensor, index: Any) -> Any:
    part = part_of(tensor, index)
    return torch.Tensor.__getitem__(tensor, index) if part is None else part


def _set_item(tensor: torch.Tensor, index: Any, value: Any) -> None:
    if (part := part_of(tensor, index)) is None:
        torch.Tensor.__setitem__(tensor, index, value)
    else:
        part.assign(value)


def _patches() -> Iterator[Patch]:
    if (module := sys.modules.get("torch.distributed.tensor")) is not None:
        for name in RANDOM_FILLS:
            yield Patch(module.DTensor, name, _on_the_whole(getattr(torch.Tensor, name)))
        yield Patch(module.DTensor, "__getitem__", _get_item)
        yield Patch(module.DTensor, "__setitem__", _set_item)
        for name in _WHOLE_INITIALIZERS:
            yield Patch(torch.nn.init, name, _on_the_whole(getattr(torch.nn.init, name)))


tape.Lease.while_lazy.append(SharedPatches(_patches))
