"""Custom operators whose schemas hide what they do: one draws, and one reads outside state."""

import torch

SCALE = [2.0]


@torch.library.custom_op("paraminit_tests::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    return x + torch.randn_like(x)


@torch.library.custom_op("paraminit_tests::scaled_", mutates_args=["x"])
def scaled_(x: torch.Tensor) -> None:
    x.mul_(SCALE[0])


noisy.register_fake(torch.empty_like)
