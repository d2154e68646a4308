"""Fake tensors and the compiler."""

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
    """Its import keeps references to torch's functions, so it must not first happen while they
    are patched. Meta kernels and model libraries would trigger it there."""
    importlib.import_module("torch._dynamo")


def asked_before_compiled_call() -> tuple[ModuleType, str, Callable[[], Any]]:
    """A function that dynamo calls as a compiled function begins, with its module and name."""
    from torch._dynamo import eval_frame

    name = "_is_skip_guard_eval_unsafe_stance"
    return eval_frame, name, getattr(eval_frame, name)


def never_compile(function: Callable[..., Any]) -> None:
    """Keep dynamo out of `function` and all that it calls. No wrapper is added to slow it."""
    from torch._C._dynamo import eval_frame

    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


def is_being_traced() -> bool:
    """Whether the compiler is recording the graph that it will split into forward and backward."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None


def with_side_effects(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` in a compiled checkpoint, and let it change what lies outside."""
    from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer

    return _disable_side_effect_safety_checks_for_current_subtracer(function, *args)


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, but dynamo is imported only when the function is called."""
    return _disable_dynamo(function)


@contextlib.contextmanager
def replaced_on_the_cpu(kernels: dict[Any, Callable[..., Any]]) -> Iterator[None]:
    """Run other code for composite operators on the CPU, also where C++ or autograd calls them."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for op, kernel in kernels.items():
            library.impl(op, kernel, "AutogradCPU")
        yield


def flash_attention(*arguments: Any, scale: float | None) -> torch.Tensor:
    """Takes the query, key, value, dropout probability and whether it is causal."""
    return torch.ops.aten._scaled_dot_product_flash_attention(*arguments, scale=scale)[0]


def efficient_attention(*arguments: Any, scale: float | None) -> torch.Tensor:
    """Also takes a bias, and whether to keep what a backward pass needs, after the value."""
    return torch.ops.aten._scaled_dot_product_efficient_attention(*arguments, scale=scale)[0]


def math_attention(*arguments: Any, **options: Any) -> torch.Tensor:
    """Takes what `scaled_dot_product_attention` does, with a mask that is added."""
    return torch.ops.aten._scaled_dot_product_attention_math(*arguments, **options)[0]
