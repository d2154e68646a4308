"""Fake tensors and the compiler."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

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
