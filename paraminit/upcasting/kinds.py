"""Tell which kinds of layer are covered, and how autocast treats them."""

import torch
from torch import nn

from paraminit.introspection import is_transformers_conv1d

_LAYERS = (
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
    nn.Embedding,
    nn.MultiheadAttention,
)


def is_covered(module: nn.Module) -> bool:
    """Return whether `apply_layerwise_upcasting` stores the weights of this kind of layer."""
    return isinstance(module, _LAYERS) or is_transformers_conv1d(module)


def is_matmul(module: nn.Module) -> bool:
    """Return whether autocast casts this layer's weight to a lower precision."""
    return is_covered(module) and not isinstance(module, nn.Embedding)


def is_autocast(device_type: str) -> bool:
    return device_type != "meta" and torch.is_autocast_enabled(device_type)
