"""Initialise a lazy model after sharding it: each rank gets its slice of one whole draw.

DTensor would draw each shard alone. It keeps them apart by moving the GPU generator's offset, but a
lazy model draws from the CPU's generator, so all ranks would get the same numbers. While any shard
is lazy, DTensor's random fills are therefore replaced: they are recorded on a whole placeholder,
which costs no memory, and the shard is cut from that.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from paraminit import tape
from paraminit._compat.torch_dist import TRUNCATED_NORMAL
from paraminit._compat.torch_ops import tensors_in
from paraminit.ranks.dtensor import is_dtensor, local, owned_boxes

_FILLS = (
    *("normal_", "uniform_", "bernoulli_", "random_"),
    *("exponential_", "cauchy_", "log_normal_", "geometric_"),
)


def _on_the_whole(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def fill(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        is_lazy_shard = is_dtensor(tensor) and tape.is_shard_of(local(tensor), tensor.numel())
        if not is_lazy_shard or tensors_in((*args, *kwargs.values())):
            return stock(tensor, *args, **kwargs)
        given = (each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator))
        generator = next(given, None)

        def make_whole(device: torch.device) -> torch.Tensor:
            whole = torch.empty_strided(
                tensor.shape,
                tensor.stride(),
                dtype=tensor.dtype,
                device=device if generator is None else generator.device,
                requires_grad=tensor.requires_grad,  # so that torch asks for no_grad as usual
            )
            return stock(whole, *args, **kwargs)

        tape.recut(local(tensor), owned_boxes(tensor), make_whole)
        return tensor

    return fill


def _patches() -> Iterator[tape.Patch]:
    if (module := sys.modules.get("torch.distributed.tensor")) is not None:
        for name in _FILLS:
            yield tape.Patch(module.DTensor, name, _on_the_whole(getattr(torch.Tensor, name)))
        # It draws again until all values are in bounds, which takes the whole tensor to tell.
        stock = getattr(torch.nn.init, TRUNCATED_NORMAL)
        yield tape.Patch(torch.nn.init, TRUNCATED_NORMAL, _on_the_whole(stock))


tape.Lease.while_lazy.append(tape.SharedPatches(_patches))
