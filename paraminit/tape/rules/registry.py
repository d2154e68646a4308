"""The table of operator rules."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from paraminit.tape.rules.operation import Operation

Rule = Callable[[Operation], Any]
R = TypeVar("R", bound=Rule)
RULES: dict[Any, Rule] = {}
# For the operators of other libraries, by name, since those may not be imported yet.
CUSTOM_RULES: dict[str, Rule] = {}
# Operators that only move or repeat values, and so give the same bits on every device.
DEVICE_NEUTRAL: set[Any] = set()


def overload(name: str) -> Any:
    packet, _, variant = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), variant or "default")


def rule(names: str, *, device_neutral: bool = False) -> Callable[[R], R]:
    """Register a rule for some aten operators. It returns NotImplemented to replay them whole."""

    def register(function: R) -> R:
        for op in map(overload, names.split()):
            RULES[op] = function
            if device_neutral:
                DEVICE_NEUTRAL.add(op)
        return function

    return register


def custom_rule(name: str) -> Callable[[R], R]:
    """Register a rule that holds on every device. It raises `CannotDefer` to run the call now."""

    def register(function: R) -> R:
        CUSTOM_RULES[name] = function
        return function

    return register
