"""The engines' use of torch's private API. tests/engines/test_private.py notices when it moves."""

import torch


def local_tensor(dtensor: torch.Tensor) -> torch.Tensor:
    """The object itself. `to_local()` gives a view of it."""
    return dtensor._local_tensor  # type: ignore[attr-defined]
