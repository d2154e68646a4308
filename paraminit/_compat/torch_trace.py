"""Private API for fake tensors, the compiler and the attention kernels."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch._subclasses.fake_tensor import unset_fake_temporarily as unset_fake_temporarily

NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)


def import_dynamo() -> None:
    """Import dynamo. Call this before patching torch's functions.

    The import keeps references to those functions, so it must not first happen while they are
    patched. Meta kernels and model libraries would trigger it then.
    """
    importlib.import_module("torch._dynamo")


def asked_before_compiled_call() -> tuple[ModuleType, str, Callable[[], Any]]:
    """Return the module, name and function that dynamo calls as each compiled call begins."""
    from torch._dynamo import eval_frame

    name = "_is_skip_guard_eval_unsafe_stance"
    return eval_frame, name, getattr(eval_frame, name)


def never_compile(function: Callable[..., Any]) -> None:
    """Keep dynamo out of `function` and all that it calls, without a wrapper to slow it down."""
    from torch._C._dynamo import eval_frame

    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


def is_being_traced() -> bool:
    """Return whether the compiler is tracing the joint graph of forward and backward."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None


def with_side_effects(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` in compiled activation checkpointing, and let it change outside state."""
    from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer

    return _disable_side_effect_safety_checks_for_current_subtracer(function, *args)


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Act as `torch.compiler.disable`, but import dynamo only when `function` is called."""
    return _disable_dynamo(function)


@contextlib.contextmanager
def replaced_on_the_cpu(kernels: dict[Any, Callable[..., Any]]) -> Iterator[None]:
    """Replace the CPU kernels of composite operators inside the `with` block.

    The replacements also run where C++ code or autograd calls the operators.
    """
    with torch.library._scoped_library("aten", "IMPL") as library:
        for op, kernel in kernels.items():
            library.impl(op, kernel, "AutogradCPU")
        yield


def flash_attention(*arguments: Any, scale: float | None) -> torch.Tensor:
    """Run flash attention on the query, key, value, dropout probability and `is_causal`."""
    return torch.ops.aten._scaled_dot_product_flash_attention(*arguments, scale=scale)[0]


def efficient_attention(*arguments: Any, scale: float | None) -> torch.Tensor:
    """Run memory-efficient attention.

    The arguments are those of `flash_attention`, with two more after the value: a bias, and whether
    to keep what a backward pass needs.
    """
    return torch.ops.aten._scaled_dot_product_efficient_attention(*arguments, scale=scale)[0]


def math_attention(*arguments: Any, **options: Any) -> torch.Tensor:
    """Run the unfused kernel of `scaled_dot_product_attention`. The mask must be additive."""
    return torch.ops.aten._scaled_dot_product_attention_math(*arguments, **options)[0]
