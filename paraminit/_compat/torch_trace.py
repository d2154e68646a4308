"""Fake tensors and the compiler."""

import importlib
from collections.abc import Callable
from typing import Any

from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch._subclasses.fake_tensor import unset_fake_temporarily as unset_fake_temporarily

NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)


def import_dynamo() -> None:
    """Its import keeps references to torch's functions, so it must not first happen while they
    are patched. Meta kernels and model libraries would trigger it there."""
    importlib.import_module("torch._dynamo")


def is_being_traced() -> bool:
    """Whether the compiler is recording the graph that it will split into forward and backward."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None


def with_side_effects(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` in a compiled checkpoint, and let it change what lies outside."""
    from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer

    return _disable_side_effect_safety_checks_for_current_subtracer(function, *args)
