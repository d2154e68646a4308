"""Cross-entropy on logits that tensor parallelism has left split, as `loss_parallel` computes it.

torch cannot use its fused kernels there. It spells the formula out in several operators, whose
results take one more copy of the logits at the peak.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from paraminit.simulate.one_rank import split_output_widths


class SplitLoss(TorchFunctionMode):
    """Imitates `loss_parallel` in a twin that `one_rank.shrink` has split.

    Split logits are recognized by their width.
    """

    def __init__(self, twin: nn.Module) -> None:
        super().__init__()
        self.widths = split_output_widths(twin)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.cross_entropy and args[0].dim() > 1:
            if args[0].size(1) in self.widths:
                return _Allocations.apply(args[0], (kwargs or {}).get("reduction") == "none")
        return func(*args, **kwargs or {})


class _Allocations(torch.autograd.Function):
    """Allocates tensors with the sizes and lifetimes of torch's. Their values mean nothing."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, is_by_token: bool) -> Tensor:
        shifted = torch.empty_like(logits, dtype=torch.float32)
        log_probabilities = torch.empty_like(shifted)
        ctx.save_for_backward(log_probabilities.to(logits.dtype))
        return logits.new_empty(logits[:, 0].shape if is_by_token else ())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        (log_probabilities,) = ctx.saved_tensors
        targets = torch.zeros_like(log_probabilities)
        return (targets + log_probabilities.exp()).neg(), None
