"""`Placeholder`: a tensor that has a shape, a dtype and a device, but a recording for values.

Operators on a placeholder go to capture/dispatch.py. This file handles the uses that bypass the
dispatcher: reading a number, asking for memory, assigning `.data`, copying, pickling and printing.

`settle` turns a placeholder into an ordinary tensor. It fills the cell, and then swaps the class
and the C++ tensor inside the same Python object, so that all references to the object stay valid.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import nn

from paraminit._compat import frames, hf, torch_ops, torch_tensor
from paraminit.base.views import View
from paraminit.errors import NotMaterializedError
from paraminit.tape.graph import Ref
from paraminit.tape.tensor import sharding
from paraminit.tape.tensor.cell import Cell, CellState, lock
from paraminit.tape.tensor.early_fills import note_early
from paraminit.tape.tensor.integer_arguments import retrying
from paraminit.tape.tensor.metadata import Metadata

_SEQUENCES = (list, tuple)
_INDICES = (torch.int64, torch.int32)
OWN_ATTRIBUTES = ("_cell", "_view", "_has_grad_dtype")
# The cause that `why_early` gives for a lazy model's tensor whose `.data` was set to real values.
ASSIGNED = "an assignment to .data after the block"
# Functions with this prefix access memory without an operator that could be recorded.
_BELOW_DISPATCH = "_sobol_engine"
# These functions wait for autograd's threads, which may need the lock, so they run without it.
_WAITS = frozenset({"backward", "grad"})
# These functions read only metadata, so they never cause a placeholder to be filled.
_QUERIES = frozenset(
    {"__get__", "__len__", "__hash__", "size", "stride", "dim", "numel", "storage_offset"}
    | {"element_size", "is_contiguous", "is_floating_point", "is_complex", "is_inference"}
)
# Hooks that see each torch function call on placeholders first. A hook returns the call's result,
# or NotImplemented to let the call proceed.
TORCH_FUNCTION_HOOKS: list[Callable[[Any, Any, Any, dict[str, Any]], Any]] = []


def _reads(name: str) -> Callable[..., Any]:
    """Return a method, such as `item`, that reads the values but leaves a lazy tensor lazy."""

    def method(self: "Placeholder") -> Any:
        with lock:
            if is_pending(self) and self._cell.stays_lazy:
                values = read(self)
            else:
                values = settle(self, name)
        with torch_ops.no_torch_function():
            return getattr(values, name)()

    return method


def _needs_memory(name: str) -> Callable[..., Any]:
    """Return a method, such as `numpy`, that settles the placeholder before it runs."""

    def method(self: "Placeholder", *args: Any, **kwargs: Any) -> Any:
        return getattr(settle(self, f"{name}()"), name)(*args, **kwargs)

    return method


def _cuts_for_fsdp2(name: str) -> Callable[..., Any]:
    """Return a fast version of a method that FSDP2 calls, without autograd, to cut each shard.

    It records FSDP2's calls directly. The round trip through torch's dispatcher and back into
    Python would cost more than the recording itself.
    """
    op, stock = getattr(torch.ops.aten, name).default, getattr(torch.Tensor, name)

    @functools.wraps(stock)
    def method(self: "Placeholder", *args: Any, **kwargs: Any) -> Any:
        if frames.is_fsdp2_cutting():
            if (result := Placeholder._record_cut(op, self, args, kwargs)) is not NotImplemented:
                return result
        return stock(self, *args, **kwargs)

    return method


class Placeholder(Metadata):
    """A tensor whose operations are recorded. It later becomes a `real_class`, in place."""

    real_class: ClassVar[type[torch.Tensor]] = torch.Tensor
    # capture/recorder.py sets these three. They make placeholders, so an import would be circular.
    _dispatch: ClassVar[Callable[..., Any]]
    _record_cut: ClassVar[Callable[..., Any]]
    _parameter_subclasses: ClassVar[contextlib.AbstractContextManager[None]]
    _has_grad_dtype = False  # a `grad_dtype` that was set explicitly survives a cast

    # `torch.tensor([placeholder])` calls these with dispatch switched off.
    __bool__ = _reads("__bool__")
    __int__ = _reads("__int__")
    __index__ = _reads("__index__")
    __float__ = _reads("__float__")
    __complex__ = _reads("__complex__")
    item = _reads("item")
    tolist = _reads("tolist")

    numpy = _needs_memory("numpy")
    __array__ = _needs_memory("__array__")
    __dlpack__ = _needs_memory("__dlpack__")
    untyped_storage = _needs_memory("untyped_storage")
    storage = _needs_memory("storage")
    share_memory_ = _needs_memory("share_memory_")
    as_subclass = _needs_memory("as_subclass")
    apply_ = _needs_memory("apply_")
    map_ = _needs_memory("map_")
    map2_ = _needs_memory("map2_")
    if hasattr(torch.Tensor, "const_data_ptr"):
        const_data_ptr = _needs_memory("const_data_ptr")

    narrow = _cuts_for_fsdp2("narrow")
    view = _cuts_for_fsdp2("view")
    new_zeros = _cuts_for_fsdp2("new_zeros")
    copy_ = _cuts_for_fsdp2("copy_")

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Support `type(parameter)(data)`, to which Accelerate adds `**parameter.__dict__`."""
        kwargs = {name: value for name, value in kwargs.items() if name not in OWN_ATTRIBUTES}
        with Placeholder._parameter_subclasses:
            return cls.real_class(*args, **kwargs)

    def detach(self) -> Any:
        """Detach, but keep the class if `nn.Parameter(data)` calls, as it requires.

        That happens only outside an `InitContext` block, where `nn.Parameter` is not patched.
        """
        with lock:
            if parameter_class_being_made() is None or not is_pending(self):
                return super().detach() if isinstance(self, Placeholder) else self.detach()
            return as_class(self, type(self), requires_grad=False)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return Placeholder._dispatch(op, types, args, kwargs or {}, None)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for watcher in TORCH_FUNCTION_HOOKS:
            if (result := watcher(func, types, args, kwargs or {})) is not NotImplemented:
                return result
        # Settle arguments here: once an operator is dispatched, their class can no longer change.
        # The lock keeps other threads from settling them while torch's C++ code has borrowed them.
        name = getattr(func, "__name__", "")
        with contextlib.nullcontext() if name in _WAITS else lock, torch_ops.no_subclass_function():
            if name in _QUERIES and len(types) == 1:
                return func(*args, **(kwargs or {}))
            if name.startswith(_BELOW_DISPATCH):
                for tensor in tensors_in(args):
                    settle(tensor, name)
                with torch_ops.no_dispatch():
                    return func(*args, **(kwargs or {}))
            tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
            lazy = [] if name in _QUERIES else _settle_all_but_lazy(tensors)
            if func is torch.chunk and (chunks := frames.chunks_that_fsdp_reads()):
                return chunks
            if name == "view_as" and is_pending(args[0]) and frames.is_making_dtensor_of_parts():
                sharding.note_from_local(args[0]._cell)
            if len(types) == 1 or all(
                t is torch.Tensor or issubclass(t, Placeholder) for t in types
            ):
                if integers := [tensor for tensor in tensors if lazy and tensor.dtype in _INDICES]:
                    call = functools.partial(func, *args, **(kwargs or {}))
                    return retrying(call, lazy, lambda: [settle(t, name) for t in integers])
                return func(*args, **(kwargs or {}))
        return NotImplemented

    @property
    def data(self) -> torch.Tensor:
        with lock:
            return super().data if isinstance(self, Placeholder) else self.data

    @data.setter
    def data(self, other: torch.Tensor) -> None:
        if self.requires_grad and not (other.is_floating_point() or other.is_complex()):
            raise RuntimeError(
                "data set to a tensor that requires gradients must be floating point"
            )
        become(self, other)

    def set_(self, source: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(source, torch.Tensor) and not args and not kwargs:
            become(self, source)
            return self
        return settle(self, "set_()").set_(*(() if source is None else (source,)), *args, **kwargs)

    @property
    def grad(self) -> torch.Tensor | None:
        if self._cell.is_replaced:
            raise NotMaterializedError(
                f"This parameter of shape {self._view.shape} is no longer part of its model: "
                "sharding replaced it, so it gets no gradient. Create the optimizer after "
                "sharding, from model.parameters()."
            )
        return super().grad

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        torch_tensor.stock_grad.__set__(self, value)

    @property
    def grad_dtype(self) -> torch.dtype | None:
        return super().grad_dtype

    @grad_dtype.setter
    def grad_dtype(self, dtype: torch.dtype | None) -> None:
        torch.Tensor.grad_dtype.__set__(self, dtype)  # type: ignore[union-attr]
        self._has_grad_dtype = True

    def data_ptr(self) -> int:
        with lock:
            is_lazy = is_pending(self) and self._cell.stays_lazy
            if is_lazy and hf.only_compares_addresses(frames.calling_module(1)):
                # These fake addresses are equal exactly when the real addresses would be. They are
                # negative, so they never match any real memory.
                return -((id(self._cell) << 64) + self._view.offset)
        return settle(self, "data_ptr()").data_ptr()

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        if not self._cell.stays_lazy:
            return copy.deepcopy(settle(self, "deepcopy"), memo)
        if isinstance(self, nn.Parameter):
            if self.real_class is torch.Tensor:
                return nn.Parameter(self.data.clone(), self.requires_grad)
            return self.real_class.__deepcopy__(self, memo)
        if not self.is_leaf:
            return torch.Tensor.__deepcopy__(self, memo)  # raises torch's own error
        if (cell := memo.get(id(self._cell))) is None:
            cell = memo[id(self._cell)] = copy.copy(self._cell)
            cell.misalignment = 0
        twin = make_placeholder(cell, self._view).requires_grad_(self.requires_grad)
        vars(twin).update(copy.deepcopy(attributes(self), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not (self._cell.stays_lazy and self._cell.fills_early_on_host):
            return settle(self, "__reduce_ex__()").__reduce_ex__(protocol)
        # The tensor must stay lazy until it is partitioned, so a filled copy is pickled.
        twin = torch_tensor.make_subclass(_class_when_filled(self), read(self), self.requires_grad)
        vars(twin).update(attributes(self))
        return twin.__reduce_ex__(protocol)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        cell = self._cell
        if not cell.stays_lazy:
            return repr(settle(self, "printing"))
        if cell.tape.is_open:
            return repr(torch_tensor.make_subclass(self.real_class, read(self), self.requires_grad))
        return f"Placeholder(shape={self._view.shape}, dtype={cell.dtype}, device='{cell.device}')"

    def __format__(self, spec: str) -> str:
        return repr(self) if self._view.shape and not spec else format(read(self), spec)


def is_query(func: Any) -> bool:
    """Return whether the torch function `func` reads only metadata."""
    return getattr(func, "__name__", "") in _QUERIES


def _settle_all_but_lazy(tensors: list[torch.Tensor]) -> list[Placeholder]:
    """Settle the placeholders that do not stay lazy, and return the other placeholders."""
    lazy = []
    for tensor in tensors:
        if isinstance(tensor, Placeholder):
            if tensor._cell.stays_lazy:
                lazy.append(tensor)
            else:
                settle(tensor, "a use outside its model")
    return lazy


def parameter_class_being_made() -> type | None:
    """Return the class that `nn.Parameter.__new__` is making, or None if that is not the caller.

    Call this directly from a `detach` method, since it counts stack frames.
    """
    if (arguments := frames.arguments_of_new_parameter(2)) is None:
        return None
    cls, data = arguments
    if not issubclass(type(data), cls) and cls is not nn.Parameter:
        fix = "do it under InitContext(lazy=True)" if is_pending(data) else "pass its .data"
        raise TypeError(f"torch cannot make a {cls.__name__} of a {type(data).__name__}: {fix}.")
    return cls


@functools.cache
def placeholder_class(real_class: type[torch.Tensor]) -> type[Placeholder]:
    """Return the placeholder class that subclasses `real_class`, and becomes it when settled."""
    if real_class is torch.Tensor:
        return Placeholder
    name = f"Lazy{real_class.__name__}"
    return type(name, (Placeholder, real_class), {"real_class": real_class})


def make_placeholder(cell: Cell, view: View, cls: type[Placeholder] = Placeholder) -> Placeholder:
    torch_tensor.before_set_data(_fill_assigned_data)
    tensor = torch_tensor.make_wrapper(cls, view, cell.dtype, cell.device)
    tensor._cell, tensor._view = cell, view
    return tensor


def as_class(data: Placeholder, cls: type[Placeholder], requires_grad: bool) -> Placeholder:
    """Return a new leaf tensor of class `cls`, with the same cell and view as `data`."""
    cell = data._cell
    if not cell.tape.is_open and cell.stays_lazy:
        cell.state = CellState.IN_MODEL  # a new parameter for a lazy model
    with torch_ops.no_torch_function():
        return make_placeholder(cell, data._view, cls).requires_grad_(requires_grad)  # type: ignore[return-value]


def is_pending(tensor: object) -> bool:
    """Return whether `tensor` is a placeholder whose values are yet to be computed."""
    return isinstance(tensor, Placeholder) and tensor._cell.state is not CellState.FILLED


def ref_of(tensor: Placeholder) -> Ref:
    """Return the current value of a pending placeholder, as a node and a view."""
    with lock:
        return tensor._cell.ref(tensor._view)


def read(tensor: Placeholder) -> torch.Tensor:
    """Return a host copy of the values, and leave `tensor` lazy."""
    return tensor._cell.read(tensor._view)


def attributes(tensor: torch.Tensor) -> dict[str, Any]:
    """Return the attributes that user code has set on a tensor."""
    internal = (*OWN_ATTRIBUTES, "_is_param")
    return {name: value for name, value in vars(tensor).items() if name not in internal}


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    """Return the tensors among `values`, including those in nested lists and tuples."""
    tensors = []
    for value in values:
        if isinstance(value, _SEQUENCES):
            tensors += tensors_in(value)
        elif isinstance(value, torch_tensor.TensorBase):  # quicker than through Tensor's metaclass
            tensors.append(value)
    return tensors


def real_view(tensor: Placeholder, why: str) -> torch.Tensor:
    """Return an ordinary tensor on the memory of `tensor`, which is filled now if necessary."""
    flat = tensor._cell.fill_now(why)
    shape, strides, offset = tensor._view
    with torch_ops.plain_torch():
        return flat.new_empty(0).set_(flat.untyped_storage(), offset, shape, strides)


def attach_memory(tensor: Placeholder, why: str) -> None:
    """Point a placeholder at its memory. Unlike `settle`, this is safe inside an operator."""
    real = real_view(tensor, why)
    with torch_ops.plain_torch():
        torch_tensor.set_data(tensor, real)


def settle(tensor: torch.Tensor, why: str) -> torch.Tensor:
    """Turn a placeholder into an ordinary tensor, in place, and return the same object.

    If that needs an early fill, `why` is the cause that the report names.
    """
    with lock:
        if isinstance(tensor, Placeholder):
            _replace(tensor, real_view(tensor, why))
    return tensor


def become(tensor: Placeholder, other: torch.Tensor) -> None:
    """Do `tensor.data = other` for a placeholder. It stays lazy if `other` is pending."""
    with lock:
        if other is tensor:
            return
        if not isinstance(tensor, Placeholder):  # another thread has just filled it
            tensor.data = other
            return
        if not is_pending(other):
            was_in_model = tensor._cell.state is CellState.IN_MODEL
            _replace(tensor, settle(other, "").detach(), keep_history=False)
            if was_in_model and torch_tensor.is_plain(tensor.data):
                note_early(tensor, ASSIGNED)
            return
        assert isinstance(other, Placeholder)
        if tensor._cell.state is CellState.IN_MODEL:
            other._cell.state = CellState.IN_MODEL
        with torch_ops.no_torch_function():
            if torch_tensor.can_set_data(tensor, other):
                torch_tensor.set_data(tensor, other)
            else:
                _swap(tensor, as_class(other, type(tensor), tensor.requires_grad))
        tensor._cell, tensor._view = other._cell, other._view


def _fill_assigned_data(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Give `other` memory before `real.data = other`, or torch would copy a null pointer."""
    if isinstance(other, Placeholder) and not isinstance(tensor, Placeholder):
        if not tensor.is_meta:
            attach_memory(other, "assignment to the .data of a real tensor")


def _class_when_filled(tensor: Placeholder) -> type[torch.Tensor]:
    is_parameter = tensor.real_class is torch.Tensor and isinstance(tensor, nn.Parameter)
    return nn.Parameter if is_parameter else tensor.real_class


def _replace(tensor: Placeholder, real: torch.Tensor, keep_history: bool = True) -> None:
    """Turn the object `tensor` into an ordinary tensor on the memory of `real`.

    With `keep_history`, a tensor that is no leaf of the autograd graph gets a `grad_fn` again.
    """
    cls = _class_when_filled(tensor)
    with torch_ops.no_torch_function(), torch_ops.no_dispatch(), torch.inference_mode(False):
        grad = None
        if keep_history and tensor.requires_grad and not _is_leaf(tensor):
            new = _with_history(tensor, real)
        else:
            grad = torch_tensor.stock_grad.__get__(tensor) if _is_leaf(tensor) else None
            new = torch_tensor.make_subclass(cls, real, tensor.requires_grad)
        _swap(tensor, new)
    # `new` is now the old tensor, which lives on as the base of any views that were taken of it.
    internal = {name: vars(tensor).pop(name, False) for name in OWN_ATTRIBUTES}
    vars(new).update(internal, successor=tensor)
    torch_tensor.forget_parameter_flag(tensor)
    if grad is not None and grad.shape == tensor.shape and tensor.grad_dtype in (grad.dtype, None):
        tensor.grad = settle(grad, "a backward pass").to(tensor.device)


def _swap(tensor: Placeholder, new: torch.Tensor) -> None:
    if tensor._has_grad_dtype and _is_leaf(tensor):
        new.grad_dtype = tensor.grad_dtype
    torch_tensor.swap(tensor, new)


def _is_leaf(tensor: torch.Tensor) -> bool:
    try:
        return tensor.is_leaf
    except RuntimeError:  # a view taken under no_grad, whose base has been written since
        return True


def _with_history(tensor: Placeholder, real: torch.Tensor) -> torch.Tensor:
    """Return the real tensor, with a `grad_fn`, for a placeholder that is not a leaf.

    A view of a parameter goes on passing gradients to the parameter. Any other result raises in the
    backward pass, since its autograd graph is lost.
    """
    base = torch_tensor.base_of(tensor)
    with torch.enable_grad():
        if isinstance(base, Placeholder) and base._cell is tensor._cell and base.is_leaf:
            return settle(vars(base).get("successor", base), "").as_strided(*tensor._view)
        return _NoHistory.apply(torch.zeros((), device="cpu", requires_grad=True), real)


class _NoHistory(torch.autograd.Function):
    """An identity function whose backward pass raises."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        return real.detach()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        raise RuntimeError(
            "A gradient reached a tensor that was computed from parameters before they had "
            "values, and cannot flow on to them. Compute it in forward(), or detach() it."
        )
