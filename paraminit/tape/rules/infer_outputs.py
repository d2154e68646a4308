"""Learn what an operator will return, without its arguments' values.

A meta kernel gives shapes cheaply, but may disagree with the real kernel on strides, dtypes or the
number of outputs, and it accepts calls that the real kernel refuses. So the real kernel also runs,
on small tensors that are laid out like the arguments. A call is deferred only if the two agree.

Such a run on dummy tensors is a "trial". `promised` is what the meta kernel returns, and `actual`
is what the CPU kernel returns. Factories, and some row-major calls, need only the meta kernel.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from paraminit._compat import torch_ops, torch_settings, torch_tensor
from paraminit.base.views import View
from paraminit.tape.rules.operation import CannotDefer, Operation, view_of

# Integers up to this value are not shrunk, since they may name a dimension or a mode.
LARGEST_KEPT = 8


class Outline(NamedTuple):
    """The layout and dtype of a tensor, without its values."""

    view: View
    dtype: torch.dtype


class Returned(NamedTuple):
    """What an operator returns.

    An output is an `Outline` for a new tensor, None, or the index of the tensor argument that is
    returned. `container` is `list` or `tuple`, or None for a single output.
    """

    outputs: tuple[Outline | int | None, ...]
    container: type | None


class _Signature(NamedTuple):
    """A hashable call, with an `Outline` for each tensor and a tuple for each list."""

    op: torch_ops.Op
    arguments: tuple[tuple[str, Any], ...]
    positional: int


def rehearse(call: Operation, *, any_size: bool = False) -> Returned:
    """Return what the call would return, or raise `CannotDefer` if trials cannot tell.

    With `any_size`, the caller guarantees that the kernel treats small and large tensors alike.
    """
    args, kwargs = call.mapped(_outline)
    named = (*zip(call.traits.arguments, args, strict=False), *kwargs.items())
    arguments = tuple((name, None if name == "generator" else _frozen(v)) for name, v in named)
    signature = _Signature(call.op, arguments, len(args))
    returned = _rehearse(signature, any_size, torch_settings.current(), repr(arguments))
    if returned is None:
        raise CannotDefer
    return returned


def only_output(call: Operation) -> Outline:
    """Return the outline of the single output of an operator that has a rule."""
    (outline,) = rehearse(call, any_size=True).outputs
    assert isinstance(outline, Outline)
    return outline


def _outline(tensor: torch.Tensor) -> Outline:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise CannotDefer
    return Outline(View(*view_of(tensor)[:2]), tensor.dtype)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


@functools.lru_cache(maxsize=1024)
def _rehearse(
    signature: _Signature, any_size: bool, settings: torch_settings.Settings, spelling: str
) -> Returned | None:
    """Run the trials, on small tensors if possible. Return None if the call cannot be deferred.

    `settings` and `spelling` are only cache keys. `spelling` tells 1 from 1.0 and True.
    """
    promised = _run(signature, "meta")
    if promised is None or not any(_outlines(value for _, value in signature.arguments)):
        return promised  # a factory has no argument to take a layout from
    small = _shrunk(signature, any_size)
    if small is None and _is_row_major(signature, promised):
        return promised  # a trial at full size would cost as much as the operator
    if small and small != signature:
        actual = _checked(small, _run(small, "meta"))
        if actual and (scaled := _scaled(actual, promised)):
            return scaled
    return _checked(signature, promised)


def _is_row_major(signature: _Signature, promised: Returned) -> bool:
    """Return whether all inputs and the only output are row-major, so the strides are certain."""
    outlines = _outlines([*(value for _, value in signature.arguments), *promised.outputs])
    is_single = promised.container is None
    return is_single and all(view == View.contiguous(view.shape) for view, _ in outlines)


def _checked(signature: _Signature, promised: Returned | None) -> Returned | None:
    """Run the CPU kernel. Return its outputs if their shapes and dtypes match `promised`."""
    actual = promised and _run(signature, "cpu")
    if promised and actual and _forms(actual, tuple) == _forms(promised, tuple):
        return actual
    return None


def _forms(returned: Returned, of_shape: Callable[[Any], Any]) -> list[Any]:
    """Return the outputs in a comparable form: `of_shape(shape)` and dtype, without strides."""
    return [
        (of_shape(out.view.shape), out.dtype) if isinstance(out, Outline) else out
        for out in returned.outputs
    ]


def _run(signature: _Signature, device: str) -> Returned | None:
    """Run the operator on dummy tensors on `device`, and describe its outputs.

    Returns None if the kernel raises, resizes an argument, or returns anything but plain tensors.
    """
    op, arguments, positional = signature
    tensors: list[torch.Tensor] = []
    options: dict[str, Any] = {"device": torch.device(device), "pin_memory": None}
    options["generator"] = torch.Generator("cpu") if device == "cpu" else None
    needs_graph = torch.is_grad_enabled()
    try:
        with torch_ops.plain_torch(), torch.set_grad_enabled(needs_graph):
            named = {name: _stand_in(value, device, tensors) for name, value in arguments}
            before = list(map(View.of, tensors))
            named |= {
                a.name: options[a.name] for a in torch_ops.schema(op).arguments if a.name in options
            }
            args = [named.pop(name) for name, _ in arguments[:positional]]
            result = op(*args, **named)
            if before == list(map(View.of, tensors)):
                return _describe(result, tensors)
    except Exception:
        pass  # no such kernel, a shape that depends on values, or an error that torch should raise
    return None


def _stand_in(value: Any, device: str, made: list[torch.Tensor]) -> Any:
    """Replace each `Outline` in `value` with a dummy tensor, which is also appended to `made`."""
    if isinstance(value, Outline):
        # Integers are 0, which is a valid index. Floats are 1, a valid divisor or probability.
        flat = torch.empty(value.view.end, dtype=value.dtype, device=device)
        if device != "meta":
            flat.fill_(value.dtype.is_floating_point or value.dtype.is_complex)
        made.append(value.view.on(flat))
        return made[-1]
    return [_stand_in(item, device, made) for item in value] if type(value) is tuple else value


def _describe(result: Any, arguments: list[torch.Tensor]) -> Returned:
    """Describe a kernel's result. Raise `CannotDefer` unless each new tensor has its own memory."""
    container = next((kind for kind in (list, tuple) if isinstance(result, kind)), None)
    numbers = {id(tensor): number for number, tensor in enumerate(arguments)}
    storages = set(map(torch_tensor.storage_id, arguments))
    outputs: list[Outline | int | None] = []
    returned = result if container else [result]
    for out in returned:
        if out is None or id(out) in numbers:
            outputs.append(numbers.get(id(out)))
            continue
        if not (isinstance(out, torch.Tensor) and torch_tensor.is_plain(out)):
            raise CannotDefer
        view, storage = View.of(out), torch_tensor.storage_id(out)
        if out.is_conj() or out.is_neg() or not view.is_nested or storage in storages:
            raise CannotDefer
        storages.add(storage)
        outputs.append(Outline(view, out.dtype))
    return Returned(tuple(outputs), container)


def _outlines(values: Any) -> Iterator[Outline]:
    for value in values:
        if isinstance(value, Outline):
            yield value
        elif type(value) is tuple:
            yield from _outlines(value)


def _shrunk(signature: _Signature, any_size: bool) -> _Signature | None:
    """Return the same call with small sizes in the same order, or None if it cannot be shrunk."""
    op, arguments, _ = signature
    kinds = torch_ops.integer_arguments(op)
    views = [outline.view for outline in _outlines(value for _, value in arguments)]
    sizes = {size for view in views for size in view.shape}
    for name, value in arguments:
        if name in kinds and type(value) is tuple:
            # A list of sizes describes a window, and such kernels choose their method by size.
            if "dim" not in name and not any_size:
                return None
            sizes.update(value)
        elif name in kinds and value is not None:
            sizes.add(value)
    if not all(view.unexpanded().is_nested for view in views):
        return None
    large = sorted(size for size in sizes if size > LARGEST_KEPT)
    small = {size: number for number, size in enumerate(large, LARGEST_KEPT + 1)}

    def shrink(name: str, value: Any) -> Any:
        if isinstance(value, Outline):
            shape = tuple(small.get(size, size) for size in value.view.shape)
            return value._replace(view=_resized(value.view, shape))
        if type(value) is tuple:
            return tuple(shrink(name, item) for item in value)
        return small.get(value, value) if name in kinds else value

    return signature._replace(arguments=tuple((n, shrink(n, value)) for n, value in arguments))


def _resized(view: View, shape: tuple[int, ...]) -> View:
    """Return a view of `shape` with the same order of dimensions, broadcasts and gaps."""
    strides = list(view.strides)
    old = new = 1
    for stride, size, dim in sorted(zip(view.strides, view.shape, range(len(shape)), strict=True)):
        if stride:
            strides[dim] = new + (stride > old) - (stride < old and new > 1)
            if size > 1:
                old, new = stride * size, strides[dim] * shape[dim]
    return View(shape, tuple(strides))


def _scaled(actual: Returned, promised: Returned) -> Returned | None:
    """Return the full-size outputs, `promised`, with the layouts of the small trial's, `actual`.

    Returns None if the small outputs do not determine the layouts.
    """

    def pattern(shape: tuple[int, ...]) -> list[int]:
        return [min(size, 2) for size in shape]

    if _forms(actual, pattern) != _forms(promised, pattern):
        return None
    outputs = list(promised.outputs)
    for index, (small, large) in enumerate(zip(actual.outputs, outputs, strict=True)):
        if isinstance(small, Outline) and isinstance(large, Outline):
            if _dense_like(small.view, small.view.shape) != small.view:
                return None
            outputs[index] = large._replace(view=_dense_like(small.view, large.view.shape))
    return promised._replace(outputs=tuple(outputs))


def _dense_like(view: View, shape: tuple[int, ...]) -> View:
    """Return a dense view of `shape` whose dimensions are nested in the same order as `view`'s."""
    dims = [(size or 1, stride) for size, stride in zip(shape, view.strides, strict=True)]
    strides = (math.prod(size for size, inner in dims if inner < outer) for outer in view.strides)
    return View(shape, tuple(strides))
