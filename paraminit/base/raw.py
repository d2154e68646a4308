"""View a tensor as bytes, to send, hash or compare it."""

import torch


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return a flat uint8 view of a contiguous tensor."""
    flat = tensor.view(-1)
    if len(flat) <= 1:  # contiguous with any stride, but a view in another dtype needs stride 1
        flat = flat.as_strided(flat.shape, (1,))
    return flat.view(torch.uint8)
