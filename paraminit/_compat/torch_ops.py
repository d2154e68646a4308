"""Operators, their schemas, and the guards and modes around their dispatch."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

Op = Any
no_torch_function = torch._C.DisableTorchFunction
no_subclass_function = torch._C.DisableTorchFunctionSubclass
no_dispatch = torch._C._DisableTorchDispatch
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# Composite operators that take other steps under a dispatch mode or on a subclass. The first three
# compute vectors too, in case of a gradient, by a method that rounds differently. The next two lose
# track of `out`, and the last sums in another order. `make databases` finds such operators.
MODE_DEPENDENT = frozenset(
    getattr(getattr(torch.ops.aten, packet), overload)
    for packet, overloads in {
        "linalg_svdvals": "default",
        "linalg_eigvalsh": "default",
        "linalg_eigvals": "default",
        "linalg_matrix_rank": "out out_tol_tensor atol_rtol_tensor_out atol_rtol_float_out",
        "matmul": "out",
        "cross_entropy_loss": "default",
    }.items()
    for overload in overloads.split()
)
# These operators differ from plain code even when there is a gradient to record. The rest of
# `MODE_DEPENDENT` differ only when there is none.
_MODE_DEPENDENT_WITH_GRADIENT = frozenset({torch.ops.aten.cross_entropy_loss.default})
GROUPED_MM = torch.ops.aten._grouped_mm.default


class DispatchMode(TorchDispatchMode):
    """A `TorchDispatchMode` without torch's guard against dynamo around each operator."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # guarding each operator against dynamo would cost more than recording it


class plain_torch:
    """A context manager that turns off modes, subclasses, autocast and autograd."""

    def __enter__(self) -> None:
        self._had_grad = torch.is_grad_enabled()
        self._guards: list[Any] = []
        if torch.is_inference_mode_enabled():
            self._enter(torch.inference_mode(False))
        # Some guards take effect when they are created, so these three are created only now.
        # Otherwise leaving `inference_mode(False)` would restore a state in which they still apply.
        self._enter(no_torch_function())
        self._enter(no_dispatch())
        self._enter(torch._C._DisableAutocast())
        torch._C._set_grad_enabled(False)

    def _enter(self, guard: Any) -> None:
        guard.__enter__()
        self._guards.append(guard)

    def __exit__(self, *error: Any) -> None:
        while self._guards:
            self._guards.pop().__exit__(*error)
        torch._C._set_grad_enabled(self._had_grad)


def no_dispatch_modes() -> AbstractContextManager[Any]:
    """Return a context manager in which tensors are real, even in a lazy or a fake mode."""
    return _disable_current_modes()


def in_fake_mode() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def in_func_transform() -> bool:
    """Return whether `vmap`, `grad` or another of `torch.func`'s transforms is running."""
    return torch._C._are_functorch_transforms_active()


def in_autocast_block() -> bool:
    """Return whether a `with torch.autocast(...)` block is open.

    Inside `__torch_dispatch__`, `is_autocast_enabled` is always false, so this reads the nesting
    depth.
    """
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def schema(op: Op) -> torch.FunctionSchema:
    return op._schema


def tensors_in_tree(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def named_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return all arguments of an operator call by name, defaults included."""
    schema = op._schema.arguments
    defaults = {arg.name: arg.default_value for arg in schema}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def written_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the tensors that an operator call changes in place."""
    if not (names := written_names(op)):
        return []
    arguments = named_arguments(op, args, kwargs)
    return tensors_in_tree([arguments[name] for name in names])


@functools.cache
def written_names(op: Any) -> list[str]:
    """Return the names of the arguments that `op` changes in place."""
    return [arg.name for arg in op._schema.arguments if arg.alias_info and arg.alias_info.is_write]


@functools.cache
def integer_arguments(op: Op) -> frozenset[str]:
    """Return the names of the arguments typed as integers or lists of them, and not as scalars."""
    return frozenset(
        arg.name for arg in op._schema.arguments if "int" in str(arg.real_type).lower()
    )


def out_variant(op: Op) -> Op | None:
    """Return the overload of `op` that takes the same arguments and `out`, or None."""
    wanted = [(arg.name, arg.type) for arg in op._schema.arguments]
    for name in op.overloadpacket.overloads():
        variant = getattr(op.overloadpacket, name)
        arguments = [(arg.name, arg.type) for arg in variant._schema.arguments]
        if arguments[:-1] == wanted and arguments[-1][0] == "out":
            return variant
    return None


@functools.cache
def keep_in_one_piece(op: Op, wanted: Callable[[list[Tensor]], bool]) -> object:
    """Have a composite operator reach `__torch_dispatch__` undecomposed if `wanted(tensors)`.

    Autograd decomposes such an operator, so the new kernel skips autograd when there is no gradient
    to record. The kernel sits on a dispatch key that only modes and subclasses switch on. It stays
    registered while the returned library lives, and the cache keeps that library alive.
    """
    key = "PythonTLSSnapshot"
    stock = torch.library.get_kernel(op, key)

    def kernel(keys: torch._C.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        with no_torch_function():
            tensors = tensors_in_tree((args, kwargs))
            needs_graph = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
            transformed = in_func_transform() or torch.autograd.forward_ad._current_level >= 0
        if transformed or not wanted(tensors):
            return stock.call_boxed(keys, *args, **kwargs)
        without_autograd = keys.remove(torch._C.DispatchKey.AutogradFunctionality)
        result = stock.call_boxed(keys if needs_graph else without_autograd, *args, **kwargs)
        if needs_graph and op in _MODE_DEPENDENT_WITH_GRADIENT:
            with torch.no_grad():
                result.data.copy_(stock.call_boxed(without_autograd, *args, **kwargs))
        return result

    library = torch.library.Library("aten", "IMPL")
    library.impl(op, kernel, key, with_keyset=True)
    return library


def is_about_missing_memory(error: RuntimeError) -> bool:
    """Return whether `error` says that C++ code asked for the data of a tensor that has none."""
    return "data is not allocated" in str(error) or "Cannot access data pointer" in str(error)


def script_as(function: Callable[..., Any], operator: str) -> None:
    """Have TorchScript compile calls of `function` as `operator`, the builtin that it replaces."""
    torch.jit._builtins._register_builtin(function, operator)


def has_composite_kernel(operator: Any) -> bool:
    """Return whether `operator` is made of other operators.

    In inference mode such an operator reaches a subclass undecomposed.
    """
    return operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def is_composite(op: Op) -> bool:
    """Return whether autograd would have decomposed the operator, were it not switched off."""
    return bool(op.has_kernel_for_dispatch_key(COMPOSITE)) and not op.has_kernel_for_dispatch_key(
        torch._C.DispatchKey.CPU
    )


def decompose(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the composite kernel of `op`, which calls the operators that `op` is made of."""
    return op._op_dk(COMPOSITE, *args, **kwargs)


def empty_like(meta: torch.Tensor, memory_format: torch.memory_format | None) -> torch.Tensor:
    """Return `empty_like(meta)` with the strides that the CPU kernel would choose.

    The meta kernel is written in Python, and breaks ties between strides differently.
    """
    key = torch._C.DispatchKey.CompositeExplicitAutograd
    return torch.ops.aten.empty_like.default._op_dk(key, meta, memory_format=memory_format)


def layer_norm_backward(
    grad: torch.Tensor, x: torch.Tensor, rstd: torch.Tensor, weight: torch.Tensor, for_weight: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the gradients for `x` and `weight` of a LayerNorm whose rows had a mean of zero."""
    mean, wanted = torch.zeros_like(rstd), [True, for_weight, False]
    return torch.ops.aten.native_layer_norm_backward.default(
        grad, x, weight.shape, mean, rstd, weight, None, wanted
    )[:2]
