"""The warning for weights that take whole memory on one rank of several."""

import os
import warnings

import torch.distributed as dist

from paraminit._compat.frames import Site, script_depth, script_site
from paraminit.base.sizes import format_size

LARGE = 64 << 20


def warn_if_large(size: int, what: str, site: Site | None = None) -> bool:
    """Returns whether it warned. `site` is where it happened, by default the running line."""
    ranks = dist.get_world_size() if dist.is_initialized() else int(os.getenv("WORLD_SIZE") or 1)
    if size < LARGE or ranks == 1:
        return False
    warnings.warn(
        f"{what}, at {site or script_site()}. So this rank holds {format_size(size)} of weights "
        "whole. If the job shards the model, that memory is wasted: shard it before this line.",
        stacklevel=script_depth(),
    )
    return True
