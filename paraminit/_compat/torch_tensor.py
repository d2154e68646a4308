"""Private API for tensor subclasses, and for the state below a tensor's public attributes."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from paraminit._compat.torch_ops import COMPOSITE, no_torch_function

Geometry = tuple[tuple[int, ...], tuple[int, ...], int]
"""A shape, strides and a storage offset."""

T = TypeVar("T", bound=torch.Tensor)
TensorBase: Any = torch._C.TensorBase
make_subclass = torch._C.TensorBase._make_subclass
MAKE_SUBCLASS = "_make_subclass"
_data = torch._C.TensorBase.__dict__["data"]
get_data, stock_set_data = _data.__get__, _data.__set__
stock_grad = torch._C.TensorBase.__dict__["grad"]
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def wrapper_subclass(cls: type[T], size: torch.Size, **properties: Any) -> T:
    """Return a tensor with no memory. `properties` are its strides, offset, dtype and device."""
    return Tensor._make_wrapper_subclass(cls, size, **properties)


def make_wrapper(cls: type[T], view: Geometry, dtype: torch.dtype, device: torch.device) -> T:
    """Return a tensor with no memory, which raises if C++ code asks for a pointer to write to."""
    tensor = torch.Tensor._make_wrapper_subclass(cls, *view, dtype=dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def true_view(tensor: torch.Tensor) -> Geometry:
    """Return the geometry that torch itself has for `tensor`, bypassing any override of `size`."""
    return tuple(TensorBase.size(tensor)), tensor.stride(), int(tensor.storage_offset())


def set_data(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Run `tensor.data = other`, bypassing any override."""
    with no_torch_function():
        _data.__set__(tensor, other)


def can_set_data(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    """Return whether torch allows `tensor.data = other`."""
    return bool(torch._has_compatible_shallow_copy_type(tensor, other))


@functools.cache
def before_set_data(callback: Callable[[torch.Tensor, torch.Tensor], None]) -> object:
    """Have `callback(tensor, other)` run before `tensor.data = other`, if either is a subclass.

    torch's setter copies the storage pointer without asking `other`, so a real tensor would be left
    pointing at nothing. The only operator that the setter dispatches is
    `_has_compatible_shallow_copy_type`, so the callback runs in a kernel for that operator.

    The setter only borrows both tensors, so a `swap` of either would leave it reading freed memory.
    Neither the callback nor a `__torch_function__` may call `swap`.
    """
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(tensor: torch.Tensor, other: torch.Tensor) -> Any:
        with no_torch_function():
            callback(tensor, other)
            return op._op_dk(COMPOSITE, tensor, other)

    library = torch.library.Library("aten", "IMPL")
    library.impl(op, kernel, "PythonTLSSnapshot")
    return library


def swap(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Exchange the classes and contents of two tensors. Attributes and hooks stay with `tensor`.

    `torch.utils.swap_tensors` would refuse tensors that have views or weak references.
    """
    hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    torch._C._swap_tensor_impl(tensor, other)
    if any(hooks) and tensor.is_leaf:  # also if frozen, since it may be unfrozen later
        # The setters attach the hooks to the new tensor's autograd state.
        if hooks[0]:
            tensor._backward_hooks = hooks[0]
        if hooks[1]:
            tensor._post_accumulate_grad_hooks = hooks[1]


def gradient_hooks(tensor: torch.Tensor) -> dict[int, Any]:
    """Return the table that `register_hook` adds to."""
    with no_torch_function():
        return tensor._backward_hooks or {}


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def mark_as_parameter(tensor: T) -> T:
    """Make `isinstance(tensor, nn.Parameter)` true for an instance of a tensor subclass."""
    vars(tensor)["_is_param"] = True
    return tensor


def forget_parameter_flag(tensor: torch.Tensor) -> None:
    """Undo `mark_as_parameter`. `nn.Parameter` sets the same flag on other subclasses."""
    vars(tensor).pop("_is_param", None)


def storage_id(tensor: torch.Tensor) -> int:
    return int(torch._C._storage_id(tensor))  # type: ignore[attr-defined]


def has_own_dispatch(cls: type[torch.Tensor]) -> bool:
    return cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def has_own_hooks(cls: type[torch.Tensor]) -> bool:
    """Return whether `cls` has its own `__torch_dispatch__` or an active `__torch_function__`."""
    return (
        has_own_dispatch(cls) or cls.__torch_function__ is not torch.nn.Parameter.__torch_function__
    )


def storages(tensors: Iterable[Tensor]) -> Iterator[torch.UntypedStorage]:
    """Yield the storages behind `tensors`, also those inside wrapper subclasses.

    A storage keeps its Python identity for as long as it lives.
    """
    for tensor in tensors:
        if is_traceable_wrapper_subclass(tensor):
            parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
            yield from storages(part for part in parts if isinstance(part, Tensor))
        elif tensor.layout == torch.strided:
            yield tensor.untyped_storage()


def version(tensor: Tensor) -> int:
    """Return how often `tensor` has been written in place."""
    return 0 if tensor.is_inference() else tensor._version


def version_counter(tensor: Tensor) -> Tensor:
    """Return a tensor with no memory, whose `version` goes on counting the writes to `tensor`."""
    alias = tensor.detach()
    if "_local_tensor" in dir(alias):  # a DTensor
        alias._local_tensor = alias._local_tensor.new_empty(0)  # type: ignore[attr-defined]
    else:
        alias.data = alias.new_empty(0)
    return alias


def users_of(memory: torch.UntypedStorage) -> int:
    """Return how many tensors use this storage, including those that only C++ or NumPy owns."""
    return torch._C._storage_Use_Count(memory._cdata) - 1


def is_view(tensor: Tensor) -> bool:
    """Return whether `tensor` keeps another tensor with the same storage alive."""
    return tensor._base is not None


def keeping_versions(tensors: list[Tensor]) -> Any:
    """Return a context manager in which autograd does not count writes to `tensors`."""
    return torch.autograd._unsafe_preserve_version_counter(tuple(tensors))


def is_plain(tensor: Tensor) -> bool:
    """Return whether `tensor` is fully described by its shape, strides and storage."""
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return dense and type(tensor) in (Tensor, FakeTensor)


def is_weight(tensor: Tensor) -> bool:
    """Return whether `tensor` is a parameter, or a view of a parameter."""
    return isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)


def checkpoint_offset(tensor: torch.Tensor) -> int | None:
    """Return the storage's offset in its archive, after a load with `map_location="meta"`."""
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
