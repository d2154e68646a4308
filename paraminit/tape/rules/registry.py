"""The table of operator rules."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from paraminit.tape.rules.operation import Operation

Rule = Callable[[Operation], Any]
R = TypeVar("R", bound=Rule)
RULES: dict[Any, Rule] = {}
# Rules for other libraries' operators. The keys are names, as a library may not be imported yet.
CUSTOM_RULES: dict[str, Rule] = {}
# Operators that only move or repeat values, and so give the same bits on every device.
DEVICE_NEUTRAL: set[Any] = set()


def overload(name: str) -> Any:
    """Return the aten operator with a name such as "add.Tensor" or "clone"."""
    packet, _, variant = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), variant or "default")


def rule(names: str, *, device_neutral: bool = False) -> Callable[[R], R]:
    """Register a rule for the aten operators in `names`, which are separated by spaces.

    The rule may return NotImplemented, to have a call replayed on whole tensors.
    """

    def register(function: R) -> R:
        for op in map(overload, names.split()):
            RULES[op] = function
            if device_neutral:
                DEVICE_NEUTRAL.add(op)
        return function

    return register


def custom_rule(name: str) -> Callable[[R], R]:
    """Register a rule for another library's operator. The rule is used on every device.

    The rule may raise `CannotDefer`, to have a call run at once.
    """

    def register(function: R) -> R:
        CUSTOM_RULES[name] = function
        return function

    return register
