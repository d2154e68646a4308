"""The tape's use of torch's private API. tests/tape/test_private.py notices when it moves."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from paraminit.tape.callsite import library_frames
from paraminit.tape.geometry import View

T = TypeVar("T", bound=torch.Tensor)
Op = Any
TensorBase: Any = torch._C.TensorBase

no_torch_function = torch._C.DisableTorchFunction
no_subclass_function = torch._C.DisableTorchFunctionSubclass
no_dispatch = torch._C._DisableTorchDispatch
make_subclass = torch._C.TensorBase._make_subclass
MAKE_SUBCLASS = "_make_subclass"
_data = torch._C.TensorBase.__dict__["data"]
stock_grad = torch._C.TensorBase.__dict__["grad"]
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # guarding each operator against dynamo would cost more than recording it


def import_dynamo() -> None:
    """Its import keeps references to torch's functions, so it must not first happen while they
    are patched. Meta kernels and model libraries would trigger it there."""
    importlib.import_module("torch._dynamo")


class plain_torch:
    """A block in which operators do what they say: no modes, subclasses, autocast or autograd."""

    def __enter__(self) -> None:
        self._guards: list[Any] = [no_torch_function(), no_dispatch(), torch._C._DisableAutocast()]
        if torch.is_inference_mode_enabled():
            self._guards.insert(0, torch.inference_mode(False))
        self._had_grad = torch.is_grad_enabled()
        for guard in self._guards:
            guard.__enter__()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *error: Any) -> None:
        while self._guards:
            self._guards.pop().__exit__(*error)
        torch._C._set_grad_enabled(self._had_grad)


def make_wrapper(cls: type[T], view: View, dtype: torch.dtype, device: torch.device) -> T:
    """A tensor with metadata and no memory."""
    tensor = torch.Tensor._make_wrapper_subclass(cls, *view, dtype=dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def true_view(tensor: torch.Tensor) -> View:
    """The geometry that torch holds, past any override."""
    return View(tuple(TensorBase.size(tensor)), tensor.stride(), int(tensor.storage_offset()))


def set_data(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """`tensor.data = other`, past any override."""
    with no_torch_function():
        _data.__set__(tensor, other)


def can_set_data(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    return bool(torch._has_compatible_shallow_copy_type(tensor, other))


@functools.cache
def before_set_data(callback: Callable[[torch.Tensor, torch.Tensor], None]) -> object:
    """Have `callback(tensor, other)` run before `tensor.data = other`, if either is a subclass.

    torch copies the storage pointer there without asking `other`, so a real tensor would be left
    pointing at nothing. Its one question on the way is this operator.
    """
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(tensor: torch.Tensor, other: torch.Tensor) -> Any:
        callback(tensor, other)
        return op._op_dk(_COMPOSITE, tensor, other)

    library = torch.library.Library("aten", "IMPL")
    library.impl(op, kernel, "PythonTLSSnapshot")
    return library


def swap(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Exchange what two tensor objects are. Attributes and hooks stay with `tensor`.

    `torch.utils.swap_tensors` refuses tensors that have views or weak references.
    """
    hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    torch._C._swap_tensor_impl(tensor, other)
    if tensor.requires_grad and tensor.is_leaf:
        # The setters attach the hooks to the new tensor's autograd state.
        if hooks[0]:
            tensor._backward_hooks = hooks[0]
        if hooks[1]:
            tensor._post_accumulate_grad_hooks = hooks[1]


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def forget_parameter_flag(tensor: torch.Tensor) -> None:
    """Drop the mark by which `nn.Parameter` lets other subclasses pass for parameters."""
    vars(tensor).pop("_is_param", None)


def storage_id(tensor: torch.Tensor) -> int:
    return int(torch._C._storage_id(tensor))  # type: ignore[attr-defined]


def has_own_dispatch(cls: type[torch.Tensor]) -> bool:
    return cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def has_own_hooks(cls: type[torch.Tensor]) -> bool:
    return (
        has_own_dispatch(cls) or cls.__torch_function__ is not torch.nn.Parameter.__torch_function__
    )


def schema(op: Op) -> torch.FunctionSchema:
    return op._schema


def is_composite(op: Op) -> bool:
    """Whether autograd would have decomposed the operator, were it not switched off."""
    return bool(op.has_kernel_for_dispatch_key(_COMPOSITE)) and not op.has_kernel_for_dispatch_key(
        torch._C.DispatchKey.CPU
    )


def decompose(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def empty_like(meta: torch.Tensor, memory_format: torch.memory_format | None) -> torch.Tensor:
    """With the CPU's strides: the meta kernel is Python's, and breaks ties in its own way."""
    key = torch._C.DispatchKey.CompositeExplicitAutograd
    return torch.ops.aten.empty_like.default._op_dk(key, meta, memory_format=memory_format)


def own_part_of_distributed_tensor() -> torch.Tensor | None:
    """Inside `distribute_tensor`'s scatter or broadcast: this rank's own copy of its part."""
    for frame in library_frames():
        if frame.f_globals["__name__"] == "torch.distributed.tensor._collective_utils":
            names = frame.f_locals
            if frame.f_code.co_name == "mesh_broadcast":
                return names["tensor"]
            if frame.f_code.co_name == "mesh_scatter":
                return names["scatter_list"][names["mesh"].get_local_rank(names["mesh_dim"])]
    return None


def chunks_that_fsdp_reads() -> list[Any] | None:
    """For `torch.chunk`, if FSDP2 is cutting a parameter: its result, with only what FSDP2 reads.

    That is this rank's chunk, and the shape of the first. A placeholder for each of a thousand
    ranks would be most of the start-up. Were FSDP2 to read another, it would fail on a None.
    """
    helper = sys._getframe(2)
    if helper.f_code.co_name != "_chunk_with_empty" or (caller := helper.f_back) is None:
        return None
    names = helper.f_locals
    tensor, count, dim = names["tensor"], names["num_chunks"], names["dim"]
    if caller.f_code.co_name == "_init_sharded_param":
        rank, reads_values = caller.f_locals.get("shard_rank"), True
    elif caller.f_code.co_name == "_init_sharded_post_forward_param_metadata":
        rank, reads_values = getattr(caller.f_locals.get("mesh_info"), "shard_mesh_rank", 0), False
    else:
        return None
    shape = list(tensor.shape)
    size, step = shape[dim], -(-shape[dim] // count)
    if rank is None or not size:
        return None
    chunks: list[Any] = [None] * count
    for index in {0, rank}:
        shape[dim] = rows = min(step, size - index * step)
        if rows > 0 and reads_values and index == rank:
            chunks[index] = tensor.narrow(dim, index * step, rows)
        else:
            chunks[index] = torch.empty(shape if rows > 0 else 0, device="meta")
    return chunks


def finished_work() -> object:
    """What a collective operator returns when there is nothing to wait for."""
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result([])
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]
