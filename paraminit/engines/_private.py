"""The engines' use of torch's private API. tests/engines/test_private.py notices when it moves."""

from typing import Any

import torch


def local_tensor(dtensor: torch.Tensor) -> torch.Tensor:
    """The object itself. `to_local()` gives a view of it."""
    return dtensor._local_tensor  # type: ignore[attr-defined]


def split_of(placement: Any) -> tuple[int, int]:
    """The dimension that a shard splits, and how many pieces of it are split each on its own."""
    return placement.dim, int(getattr(placement, "split_factor", 1))
