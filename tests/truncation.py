"""A truncated normal that is drawn by rejection, on any torch."""

import inspect

import torch
from torch import nn


def _by_rejection(x, mean=0.0, std=1.0, a=-2.0, b=2.0, generator=None):
    x.normal_(mean, std, generator=generator)
    while (mask := (x < a) | (x > b)).any():
        x.copy_(torch.where(mask, torch.empty_like(x).normal_(mean, std, generator=generator), x))
    return x


# Older releases invert the distribution instead, which needs no search.
_TORCH_INVERTS = "erfinv" in inspect.getsource(nn.init)


def trunc_normal_(*args, **kwargs):
    return (_by_rejection if _TORCH_INVERTS else nn.init.trunc_normal_)(*args, **kwargs)
