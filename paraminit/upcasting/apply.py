"""The two public functions that move weights to low-precision storage."""

import re
import warnings
from collections.abc import Iterable

import torch
from torch import nn

from paraminit.errors import NoEffectWarning
from paraminit.modules.hooks import HookRegistry
from paraminit.modules.matcher import Selector
from paraminit.upcasting.choice import TRAINABLE, choose, class_rule, pattern_rule, with_reasons
from paraminit.upcasting.hook import NAME, LayerwiseUpcastingHook, Scaling
from paraminit.upcasting.kinds import is_covered
from paraminit.upcasting.report import UpcastingReport

Patterns = str | re.Pattern[str] | Iterable[str | re.Pattern[str]] | None


def apply_layerwise_upcasting(
    module: nn.Module,
    storage_dtype: torch.dtype,
    compute_dtype: torch.dtype,
    skip_modules_pattern: Patterns = ("pos_embed", "patch_embed", "norm"),
    skip_modules_classes: "Selector | None" = None,
    non_blocking: bool = False,
    *,
    scaling: Scaling = "channel",
) -> UpcastingReport:
    """Keep the frozen weights of `module`'s layers in `storage_dtype`, and compute in
    `compute_dtype`. It works in place, on a real or lazy model, before it is sharded.

    Linear, convolution, embedding and `MultiheadAttention` layers are covered, and transformers'
    `Conv1D`. `HookRegistry(module).remove("layerwise_upcasting", recurse=True)` undoes it.

    Args:
        storage_dtype: `float8_e4m3fn`, `float8_e5m2`, `float16` or `bfloat16`.
        compute_dtype: A larger dtype, which `layer.weight` and the state_dict show.
        skip_modules_pattern: Regular expressions, searched in each dotted name. A module that
            matches is skipped with its subtree, as are the modules that the model keeps precise.
        skip_modules_classes: Classes to skip, with their subtrees.
        non_blocking: Passed on when a layer's input is cast to `compute_dtype`.
        scaling: `"channel"` for a power of two per output channel, `None` for the plain cast.
    """
    hook = LayerwiseUpcastingHook(storage_dtype, compute_dtype, non_blocking, scaling=scaling)
    rules = [pattern_rule(skip_modules_pattern), class_rule(skip_modules_classes)]
    choice = choose(with_reasons(_checked(module), rules), is_covered, storage_dtype.itemsize)
    report = hook._store(module, choice)
    for holders in choice.ties:
        for holder in holders:
            _register(holder.module, hook)
    _warn_if_idle(module, report)
    return report


def apply_layerwise_upcasting_hook(
    module: nn.Module,
    storage_dtype: torch.dtype,
    compute_dtype: torch.dtype,
    non_blocking: bool = False,
    *,
    scaling: Scaling = "channel",
) -> UpcastingReport:
    """Put one `LayerwiseUpcastingHook` on a module of any type, for all the frozen weights in it
    and its submodules. The arguments are those of `apply_layerwise_upcasting`."""
    hook = LayerwiseUpcastingHook(storage_dtype, compute_dtype, non_blocking, scaling=scaling)
    report = hook._store(module, hook._choose_all(_checked(module)))
    if report.cast:
        _register(module, hook)
    _warn_if_idle(module, report)
    return report


def _checked(module: nn.Module) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise TypeError(f"Layerwise upcasting takes an nn.Module, not {type(module).__name__}.")
    return module


def _register(module: nn.Module, hook: LayerwiseUpcastingHook) -> None:
    """Register `hook` for weights that are already stored, without storing any others."""
    if NAME not in (registry := HookRegistry(module)):
        hook._stores_on_registration = False
        registry.register(NAME, hook)
        del hook._stores_on_registration


def _warn_if_idle(module: nn.Module, report: UpcastingReport) -> None:
    """Warn, with the reason, if no weight was stored."""
    if report.cast:
        return
    reasons = list(dict.fromkeys(report.skipped.values()))
    if TRAINABLE in reasons:
        why = "trainable weights are left alone. Freeze them first, with requires_grad_(False)"
    elif reasons:
        why = f"every weight was skipped ({'; '.join(reasons[:4])})"
    else:
        why = "it has no weight of a covered layer"
    message = f"Layerwise upcasting changed nothing in {type(module).__name__}: {why}."
    warnings.warn(message, NoEffectWarning, stacklevel=3)
