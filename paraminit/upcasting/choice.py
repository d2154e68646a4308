"""Choose the weights to store, and record why the others are skipped."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrize

from paraminit._compat import hf
from paraminit._compat.torch_module import parameters_of
from paraminit.modules.holdings import join, walk
from paraminit.modules.matcher import Selector, flatten, matcher, plain_name
from paraminit.upcasting import layer
from paraminit.upcasting.stored import parameter_names

TRAINABLE = "trainable"

SkipRule = Callable[[str, nn.Module], str | None]
"""A function of a dotted name and its module. It returns the reason to skip that subtree, or None.
"""


class Holder(NamedTuple):
    """A module, and the name under which it has a parameter."""

    module: nn.Module
    name: str


@dataclass
class Choice:
    """The weights to store (`cast`, by key), and the reason for each that is `skipped`.

    A choice refers to no parameter, so each one is freed as soon as it has been replaced.
    """

    ties: list[list[Holder]] = field(default_factory=list)
    """For each weight to store, all the modules and names that share it."""
    cast: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)


def _compile(patterns: Any) -> list[re.Pattern[str]]:
    compiled = []
    for pattern in flatten(patterns or ()):
        if not isinstance(pattern, str | re.Pattern):
            raise TypeError(f"skip_modules_pattern takes regular expressions, not {pattern!r}.")
        try:
            compiled.append(re.compile(pattern))
        except re.error as error:
            raise ValueError(f"{pattern!r} is not a valid regular expression: {error}.") from None
    return compiled


def pattern_rule(patterns: Any, why: str = "matches", inside: str = "") -> SkipRule:
    """Return a rule that skips names matching a pattern, relative to the module named `inside`."""
    compiled = _compile(patterns)

    def rule(name: str, module: nn.Module) -> str | None:
        name = plain_name(name.removeprefix(inside).lstrip("."))
        return next((f"{why} {p.pattern!r}" for p in compiled if p.search(name)), None)

    return rule


def class_rule(classes: "Selector | None") -> SkipRule:
    matches = matcher(() if classes is None else classes)
    return lambda name, module: f"in a {type(module).__name__}" if matches(name, module) else None


def _own_rules(name: str, module: nn.Module) -> Iterator[SkipRule]:
    """Yield the skip rules that `module` itself declares for its subtree.

    These come from lists such as transformers' `_keep_in_fp32_modules`, and from PEFT's adapters.
    """

    def declared(attribute: str) -> list[str]:
        # Not `getattr(module, ...)`: wrappers such as PEFT's forward that to the model inside.
        names = vars(module).get(attribute, getattr(type(module), attribute, None))
        return sorted(names) if isinstance(names, list | tuple | set) else []

    for attribute in hf.PRECISE_LISTS:
        if patterns := declared(attribute):
            yield pattern_rule(patterns, "the model keeps precise", name)
    # A PEFT adapter that is frozen now becomes trainable when it is selected.
    if adapters := {join(name, adapter) for adapter in declared("adapter_layer_names")}:
        yield lambda name, module: "an adapter" if name in adapters else None


def with_reasons(
    model: nn.Module, rules: list[SkipRule]
) -> Iterator[tuple[str, nn.Module, str | None]]:
    """Yield every module under each of its names, with the reason to skip it there, or None."""
    inherited: dict[str, tuple[list[SkipRule], str | None]] = {"": (rules, None)}
    for name, module in walk(model, every_name=True):
        rules, reason = inherited[name.rpartition(".")[0]]
        reason = reason or next(filter(None, (rule(name, module) for rule in rules)), None)
        yield name, module, reason
        inherited[name] = [*rules, *_own_rules(name, module)], reason


def is_weight(name: str, parameter: nn.Parameter) -> bool:
    return parameter.is_floating_point() and "bias" not in name


def _obstacle(module: nn.Module, name: str, parameter: nn.Parameter, itemsize: int) -> str | None:
    """Return why this parameter cannot be stored, or None if it can."""
    if parameter.requires_grad:
        return TRAINABLE
    if nn.parameter.is_lazy(parameter):
        return "its shape is not known yet"
    if parameter.ndim == 0:
        return "a scalar"
    if parameter.itemsize <= itemsize:
        return "as small as the storage dtype"
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
        return "max_norm rewrites it in forward"
    if isinstance(module, torch.jit.ScriptModule):
        return "in TorchScript"
    if any(hasattr(module, taken) for taken in parameter_names(name)):
        return "the names of its scales and codes are taken"
    return None


def choose(
    modules: Iterable[tuple[str, nn.Module, str | None]],
    covers: Callable[[nn.Module], bool],
    itemsize: int,
) -> Choice:
    """Choose the weights to store, from the result of `with_reasons`.

    `covers` says which modules are eligible, and `itemsize` is that of the storage dtype. A tied
    weight is stored only if all of its names allow it, since half a tie saves nothing.
    """
    choice = Choice()
    holders: dict[int, dict[str, Holder]] = {}
    vetoes: dict[int, str] = {}
    for prefix, module, skip in modules:
        if covers(module):
            choice.skipped |= {join(prefix, name): why for name, why in _computed(module)}
        stored = [part for name in layer.stored_weights(module) for part in parameter_names(name)]
        for name, parameter in parameters_of(module).items():
            if parameter is None or name in stored:
                continue
            key = join(prefix, name)
            if not covers(module) or not is_weight(name, parameter):
                vetoes.setdefault(id(parameter), key)
            elif reason := skip or _obstacle(module, name, parameter, itemsize):
                vetoes.setdefault(id(parameter), key)
                choice.skipped[key] = reason
            else:
                holders.setdefault(id(parameter), {})[key] = Holder(module, name)
    for identity, tied in holders.items():
        if identity in vetoes:
            choice.skipped |= dict.fromkeys(tied, f"tied to {vetoes[identity]}")
        else:
            choice.ties.append(list(dict.fromkeys(tied.values())))
            choice.cast += tied
    return choice


def _computed(module: nn.Module) -> Iterator[tuple[str, str]]:
    """Yield the name of each weight that is computed and not a parameter, with the reason."""
    for name in layer.stored_weights(module):
        yield name, "already in storage"
    if parametrize.is_parametrized(module):
        for name in module.parametrizations:  # type: ignore[union-attr]
            yield name, "parametrized"
