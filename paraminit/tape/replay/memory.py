"""Allocate memory with the strides and the alignment in which the recorded code saw a tensor."""

import torch

from paraminit import rng
from paraminit.base.views import View
from paraminit.tape.graph import (
    CPU,
    Argument,
    Literal,
    Ref,
)

ALIGNMENT = 64


def allocate_argument(argument: Argument) -> tuple[torch.Tensor, bool]:
    """Allocate memory for an argument, and return it with whether it is already filled.

    Only a constant on an accelerator is filled here, which saves its upload.
    """
    (node, _), layout, device = argument
    if device == CPU:
        return allocate_host(layout, node.dtype), False
    offset = layout.offset % max(ALIGNMENT // node.dtype.itemsize, 1)
    flat = torch.empty(layout.end - layout.offset + offset, dtype=node.dtype, device=device)
    if is_constant := isinstance(node, Literal) and node.numel == 1:
        flat.fill_(node.values.item())  # type: ignore[attr-defined]
    return flat.as_strided(*layout[:2], offset), is_constant


def allocate_host(layout: View, dtype: torch.dtype) -> torch.Tensor:
    """Allocate with the strides and alignment of `layout`, which BLAS results can depend on."""
    offset = layout.offset % max(ALIGNMENT // dtype.itemsize, 1)
    storage = rng.allocate((layout.end - layout.offset + offset) * dtype.itemsize)
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, *layout[:2])


def distinct(argument: Argument) -> Ref:
    """Return the argument's value with the broadcast dimensions of its layout cut to size 1."""
    (node, view), layout, _ = argument
    return Ref(node, view._replace(shape=layout.unexpanded().shape))


def laid_out(tensor: torch.Tensor, layout: View) -> torch.Tensor:
    """Return an operator's output, `tensor`, in a form that `layout.on` can be applied to.

    That is `tensor` itself if it has exactly this layout, and otherwise a flat copy. Raises if the
    output does not have the shape and strides that were recorded.
    """
    actual = View.of(tensor)
    strides = zip(actual.shape, actual.strides, layout.strides, strict=False)
    if actual.shape != layout.shape or any(n > 1 and a != b for n, a, b in strides if actual.numel):
        raise RuntimeError(
            f"An operator gave shape {actual.shape} and strides {actual.strides} where a trial "
            f"promised {layout.shape} and {layout.strides}. Call it outside InitContext."
        )
    if tensor.stride() == layout.strides and not layout.offset:
        return tensor
    flat = torch.zeros(layout.end, dtype=tensor.dtype, device=tensor.device)
    layout.on(flat).copy_(tensor)
    return flat
