"""The warning for weights that take whole memory on one rank of several."""

import os
import warnings

import torch.distributed as dist

from paraminit._compat.frames import script_depth, script_site
from paraminit.sizes import format_size

LARGE = 64 << 20


def warn_if_large(size: int, what: str) -> bool:
    """Returns whether it warned. Only later will it be known whether the job shards."""
    ranks = dist.get_world_size() if dist.is_initialized() else int(os.getenv("WORLD_SIZE") or 1)
    if size < LARGE or ranks == 1:
        return False
    warnings.warn(
        f"{what}, at {script_site()}. So this rank holds {format_size(size)} of weights whole. "
        "If the job shards the model, that memory is wasted: shard it before this line.",
        stacklevel=script_depth(),
    )
    return True
