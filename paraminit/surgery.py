"""Replace modules by class, all at once or not at all."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.optim import Optimizer

from paraminit import engines
from paraminit._compat.torch_module import HOOK_TABLES, children_of
from paraminit.errors import NoEffectWarning
from paraminit.managed.laziness import refuse_to_run
from paraminit.modules.optimizers import as_optimizers, repair_optimizers

Policy: TypeAlias = Callable[[Any, int], nn.Module | None]
Replacements: TypeAlias = dict[nn.Module, nn.Module]


def replace_module_classes(
    model: nn.Module,
    policies: Mapping[type[nn.Module], Policy],
    optimizers: Optimizer | Iterable[Optimizer] | None = None,
) -> Replacements:
    """Replace submodules of `model` in place, and return a dict from each old one to its new one.

    `policies` maps a class to a function of `(module, index)` that returns a replacement, or `None`
    to keep the module. `index` counts the modules offered before under this class. A shared module
    is offered once and stays shared. `optimizers` are pointed at the new parameters. If a policy
    raises, nothing has changed.
    """
    optimizers = as_optimizers(optimizers)
    for cls, policy in policies.items():
        if not (isinstance(cls, type) and callable(policy)):
            raise TypeError(f"policies maps classes to functions, not {cls!r} to {policy!r}.")
    generator_state = torch.get_rng_state()
    try:
        replacements = _plan(model, policies)
        _check(model, replacements)
    except BaseException:
        torch.set_rng_state(generator_state)
        raise
    if not replacements:
        names = ", ".join(cls.__name__ for cls in policies)
        message = f"No module of {type(model).__name__} was replaced by the policies for [{names}]."
        warnings.warn(message, NoEffectWarning, stacklevel=2)
        return {}
    with repair_optimizers(optimizers, model, replacements):
        _carry_modes(model, replacements)
        _install(model, replacements, set(), frozenset())
    return replacements


def _plan(model: nn.Module, policies: Mapping[type[nn.Module], Policy]) -> Replacements:
    """Ask the policies, and return the replacements without installing any.

    The search is depth-first, and does not enter a module that is replaced.
    """
    replacements: Replacements = {}
    offered: Counter[type] = Counter()
    seen, stack = set(), [model]
    while stack:
        module = stack.pop()
        if module in seen:
            continue
        seen.add(module)
        for cls, policy in policies.items():
            if not isinstance(module, cls):
                continue
            new = policy(module, offered[cls])
            offered[cls] += 1
            if new is None or new is module:
                continue
            if not isinstance(new, nn.Module):
                raise TypeError(
                    f"The policy for {cls.__name__} returned a {type(new).__name__}. "
                    "Return an nn.Module, or None to keep the module."
                )
            replacements[module] = new
            break
        else:
            stack += reversed(list(module.children()))
    return replacements


def _check(model: nn.Module, replacements: Replacements) -> None:
    """Raise if a replacement is not possible, and warn of hooks that would be lost."""
    if model in replacements:
        raise ValueError(
            f"A policy replaced the {type(model).__name__} that is the model itself, which cannot "
            "be done in place. Return None for it, or put it in a container: nn.Sequential(model)."
        )
    wrappers = (m for m in model.modules() if engines.engine_of_wrapper(m) is not engines.NONE)
    managed = {inner for wrapper in wrappers for inner in wrapper.modules()}
    hooked = []
    for name, old in model.named_modules():
        if (new := replacements.get(old)) is None:
            continue
        parameters = [*old.parameters(), *new.parameters()]
        is_split = any(engines.owner_of(p) is not engines.NONE for p in old.parameters())
        if is_split or (parameters and old in managed):
            raise ValueError(
                f"{name} is already sharded or replicated, and its replacement's parameters would "
                "not be. Replace modules before FSDP, tensor parallelism, DDP or ZeRO-3."
            )
        if old not in new.modules() and set(_user_hooks(old)) - set(_user_hooks(new)):
            hooked.append(name)
    if hooked:
        warnings.warn(
            f"The hooks on {', '.join(hooked)} stay on the replaced modules and will no longer "
            "run. Register them on the replacements.",
            stacklevel=3,
        )


def _user_hooks(module: nn.Module) -> Iterator[str]:
    """Yield the names of the hooks on `module`, except paraminit's guard of a lazy module."""
    for table in HOOK_TABLES:
        for hook in vars(module)[table].values():
            if hook is not refuse_to_run:
                yield getattr(hook, "__qualname__", type(hook).__qualname__)


def _carry_modes(model: nn.Module, replacements: Replacements) -> None:
    """Put new modules in eval mode where the old ones were. Reused modules keep their mode."""
    existing = set(model.modules())
    for old, new in replacements.items():
        for module in new.modules():
            if not old.training and module not in existing:
                module.training = False


def _install(
    parent: nn.Module,
    replacements: Replacements,
    seen: set[nn.Module],
    wrapped: frozenset[nn.Module],
) -> None:
    """Put each replacement wherever its old module is registered below `parent`.

    A replacement may wrap its old module, which must then stay. `wrapped` has the old modules whose
    replacements enclose `parent`.
    """
    if parent in seen:
        return
    seen.add(parent)
    # `named_children` would hide the second name of a module that one parent registers twice.
    for name, child in list(children_of(parent).items()):
        if child in replacements and child not in wrapped:
            children_of(parent)[name] = replacements[child]
            _install(replacements[child], replacements, seen, wrapped | {child})
        elif child is not None:
            _install(child, replacements, seen, wrapped)
