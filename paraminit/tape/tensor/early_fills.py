"""Report the placeholders that had to be filled whole, before their model was sharded."""

import os
import warnings

import torch
import torch.distributed as dist

from paraminit._compat import torch_ops
from paraminit._compat.frames import Site, script_depth, script_site, user_site
from paraminit.base.sizes import format_size

LARGE = 64 << 20
_WHY_EARLY = "_paraminit_why_early"


def warn_if_large(size: int, what: str, site: Site | None = None) -> bool:
    """Warn of a large early fill in a job of several ranks, and return whether it warned.

    `site` is the line to name, by default the running line of the user's script.
    """
    ranks = dist.get_world_size() if dist.is_initialized() else int(os.getenv("WORLD_SIZE") or 1)
    if size < LARGE or ranks == 1:
        return False
    warnings.warn(
        f"{what}, at {site or script_site()}. So this rank holds {format_size(size)} of weights "
        "whole. If the job shards the model, that memory is wasted: shard it before this line.",
        stacklevel=script_depth(),
    )
    return True


def note_early(real: torch.Tensor, why: str, *, add_site: bool = True) -> None:
    """Note on the storage of `real` why it was filled early, for `why_early` to return."""
    with torch_ops.no_torch_function():
        setattr(real.untyped_storage(), _WHY_EARLY, f"{why} at {user_site()}" if add_site else why)


def why_early(tensor: torch.Tensor) -> str | None:
    """Return why this tensor was filled before `materialize`, or None if it was not."""
    if tensor.layout != torch.strided or torch.nn.parameter.is_lazy(tensor):
        return None
    return getattr(tensor.untyped_storage(), _WHY_EARLY, None)
