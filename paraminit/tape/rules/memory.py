"""Rules that allocate, fill and copy."""

from typing import Any

import torch

from paraminit._compat import torch_ops
from paraminit._compat.frames import user_site
from paraminit.base.views import View
from paraminit.tape.graph import Ref
from paraminit.tape.rules.infer_outputs import only_output
from paraminit.tape.rules.operation import (
    CannotDefer,
    Operation,
    assign,
    broadcast_shape,
    check_writable,
    constant,
    meta_twin,
    value_of,
    view_of,
)
from paraminit.tape.rules.registry import rule
from paraminit.tape.tensor.placeholder import Placeholder

_KEEPS_CONTIGUOUS = (None, torch.preserve_format, torch.contiguous_format)


@rule(
    "empty.memory_format empty_strided empty_like new_empty new_empty_strided", device_neutral=True
)
def allocate(call: Operation, dtype: torch.dtype | None = None) -> Placeholder:
    """Return the unwritten output of a factory, which takes a size or a tensor to resemble."""
    like = call["self"]
    dtype = call["dtype"] or dtype or (torch.get_default_dtype() if like is None else like.dtype)
    size, strides, memory_format = call["size"], call["stride"], call["memory_format"]
    if size is not None and min((*size, *(strides or ()), 0)) < 0:
        raise CannotDefer
    if strides is not None:
        view = View(tuple(size), tuple(strides))
    elif size is not None and memory_format is None:
        view = View.contiguous(size)
    elif size is not None:
        view = View.of(torch.empty(size, device="meta", memory_format=memory_format))
    else:
        view = View.contiguous(like.shape)
        if view_of(like).strides != view.strides or memory_format not in _KEEPS_CONTIGUOUS:
            view = View.of(torch_ops.empty_like(meta_twin(like), memory_format))
    return call.new(view, dtype)


def _fill(target: Placeholder, value: Any, label: str) -> Placeholder:
    view = target._view.unexpanded()
    if not view.is_nested:
        raise CannotDefer
    assign(target._cell, view, [constant(value, target._cell.dtype, label, user_site())])
    return target


@rule("zeros zeros_like new_zeros ones ones_like new_ones", device_neutral=True)
def _zeros_or_ones(call: Operation) -> Placeholder:
    name = "zeros" if "zeros" in call.traits.name else "ones"
    return _fill(allocate(call), name == "ones", name)


@rule("full full_like new_full scalar_tensor", device_neutral=True)
def _full(call: Operation) -> Any:
    if call.traits.name == "scalar_tensor":
        out = call.new(View((), ()), call["dtype"] or torch.get_default_dtype())
        return _fill(out, call["s"], "")
    value = call["fill_value"]
    inferred = None if call.tensors else torch.tensor(value, device="cpu").dtype
    return _fill(allocate(call, inferred), value, f"full({value})")


@rule("zero_ fill_.Scalar", device_neutral=True)
def _fill_in_place(call: Operation) -> Placeholder:
    value = call["value"]
    if value is None:
        return _fill(call["self"], 0, "zero_")
    return _fill(call["self"], value, f"fill_({value})")


@rule("fill_.Tensor", device_neutral=True)
def _fill_with_tensor(call: Operation) -> Any:
    target, value = call.args
    if value.dim():
        raise CannotDefer
    if not isinstance(value, Placeholder):
        return _fill(target, value.item(), f"fill_({value.item()})")
    return _copy(call) if value.dtype == target.dtype else NotImplemented


@rule("copy_", device_neutral=True)
def _copy(call: Operation) -> Placeholder:
    target, source = call.args[:2]
    check_writable(target, [source])
    if broadcast_shape([target._view.shape, tuple(source.shape)]) != target._view.shape:
        raise CannotDefer
    assign(target._cell, target._view, [value_of(source)])
    return target


@rule("clone _to_copy _pin_memory", device_neutral=True)
def _duplicate(call: Operation) -> Placeholder:
    out = allocate(call)
    out._cell.is_page_locked |= call.traits.name == "_pin_memory"
    assign(out._cell, out._view, [value_of(call["self"])])
    return out


@rule("is_pinned", device_neutral=True)
def _is_pinned(call: Operation) -> bool:
    return bool(call["self"]._cell.is_page_locked)


def _output_of(call: Operation) -> Placeholder:
    return call.new(*only_output(call))


@rule("cat stack", device_neutral=True)
def _join(call: Operation) -> Placeholder:
    """Record `cat` or `stack` as one copy into the output for each input."""
    if call.runs_on.type != "cpu" and any(part.device != call.device for part in call["tensors"]):
        raise CannotDefer  # so that torch raises its own error
    out = _output_of(call)
    dim, start = call["dim"] % out.dim(), 0
    for part in call["tensors"]:
        ref = value_of(part)
        shape, strides, offset = ref.view
        if call.traits.name == "stack":
            view = View(
                (*shape[:dim], 1, *shape[dim:]), (*strides[:dim], 0, *strides[dim:]), offset
            )
            ref = ref._replace(view=view)
        if ref.view.numel:
            stop = start + ref.view.shape[dim]
            assign(out._cell, out._view.box((*[slice(None)] * dim, slice(start, stop))), [ref])
            start = stop
    return out


@rule("constant_pad_nd", device_neutral=True)
def _pad(call: Operation) -> Any:
    """Record constant padding as a fill of the output, and a copy into its interior."""
    source, pad = call["self"], call["pad"]
    is_valid = len(pad) % 2 == 0 and len(pad) <= 2 * source.dim()
    if not is_valid or min(pad, default=0) < 0:
        return NotImplemented
    ends = [*pad, *[0] * (2 * source.dim() - len(pad))]
    before, after = ends[-2::-2], ends[::-2]
    shape = [sum(sizes) for sizes in zip(before, source.shape, after, strict=True)]
    # With other strides, even on a dimension of size 1, torch may choose channels-last.
    is_plain = source.dim() < 4 or view_of(source).strides == View.contiguous(source.shape).strides
    if is_plain and any(pad):
        out = call.new(View.contiguous(shape), source.dtype)
    else:
        out = _output_of(call)
    _fill(out, call["value"], "")
    inner = tuple(slice(at, at + size) for at, size in zip(before, source.shape, strict=True))
    assign(out._cell, out._view.box(inner), [value_of(source)])
    return out


@rule("repeat", device_neutral=True)
def _repeat(call: Operation) -> Placeholder:
    """Record `repeat` as one copy from a broadcast view of the input."""
    out = _output_of(call)
    node, view = value_of(call["self"])
    view = view.expand((1,) * (out.dim() - len(view.shape)) + view.shape)
    # Each dimension becomes two: the index of the repeat, and the index within the repeat.
    shape = tuple(n for pair in zip(call["repeats"], view.shape, strict=True) for n in pair)
    tiled = View(shape, tuple(s for stride in view.strides for s in (0, stride)), view.offset)
    assign(out._cell, View.contiguous(shape), [Ref(node, tiled)])
    return out
