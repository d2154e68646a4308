"""Find a model's norms and change them in place."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from paraminit.errors import NoEffectWarning
from paraminit.modules.matcher import Selector, find_modules
from paraminit.modules.optimizers import as_optimizers
from paraminit.norms import apex, check, layers
from paraminit.norms.kernels import APEX, BLOCKED, TORCH, Kernels
from paraminit.norms.reclass import derive, original_class, set_forward

_LOW_PRECISION: dict[type, type] = {
    nn.GroupNorm: layers.LPGroupNorm,
    nn.LayerNorm: layers.LPLayerNorm,
    nn.RMSNorm: layers.LPRMSNorm,
}
_FAST: dict[type, type] = {
    nn.GroupNorm: layers.FastGroupNorm,
    nn.LayerNorm: layers.FastLayerNorm,
    nn.RMSNorm: layers.FastRMSNorm,
}
# The names of autocast precisions in Composer, Lightning and Accelerate.
_AUTOCAST_NAMES = {"amp_fp16", "amp_bf16", "16-mixed", "bf16-mixed", "fp16", "bf16"}
_HAND_WRITTEN = re.compile(r"(rms|layer)\w*norm$|rms_?norm", re.IGNORECASE)
_EPS_ATTRIBUTES = ("variance_epsilon", "eps", "epsilon")


@dataclass(frozen=True)
class NormReport:
    """The norms that a call changed or skipped, by dotted name."""

    kernels: dict[str, str] = field(default_factory=dict)
    """For each norm that was changed, its kernel on the device where its weights are now."""
    skipped: dict[str, str] = field(default_factory=dict)
    """For each norm that was selected and left alone, the reason."""

    def __str__(self) -> str:
        counts = Counter(self.kernels.values())
        kernels = "".join(f", {count} on the {kernel} kernel" for kernel, count in counts.items())
        reasons: dict[str, list[str]] = {}
        for name, reason in self.skipped.items():
            reasons.setdefault(reason, []).append(name or "the model")
        lines = [f"Norms changed: {len(self.kernels)}{kernels}."]
        for reason, (name, *others) in reasons.items():
            more = f" and {len(others)} more" if others else ""
            lines.append(f"Skipped {name}{more}: {reason}.")
        return "\n".join(lines)


class _Change(NamedTuple):
    """A planned change to a norm: the class to put in front, and the attributes to set."""

    front: type
    settings: dict[str, Any]


class _Skip(Exception):
    """Raised with the reason to leave a layer unchanged."""


def apply_low_precision_norms(
    model: nn.Module,
    classes: Selector = (nn.GroupNorm, nn.LayerNorm, nn.RMSNorm),
    optimizers: Optimizer | Iterable[Optimizer] | None = None,
    *,
    precision: Any = None,
) -> NormReport:
    """Make the norms that `classes` selects run in autocast's dtype instead of fp32.

    Modules and parameters stay the same objects, so `optimizers` stay valid as they are.
    `precision` is the trainer's, if it is known: a dtype, or a name such as `"amp_bf16"`. Unless
    it means fp16 or bf16 autocast, the model is left alone with a `NoEffectWarning`.
    """
    as_optimizers(optimizers)
    if not _check_precision(precision):
        return NormReport()
    return _apply(model, classes, _plan_low_precision)


def apply_low_precision_groupnorm(
    model: nn.Module,
    precision: Any = None,
    optimizers: Optimizer | Iterable[Optimizer] | None = None,
) -> NormReport:
    """Run `apply_low_precision_norms` on GroupNorms only."""
    as_optimizers(optimizers)
    if not _check_precision(precision):
        return NormReport()
    return _apply(model, nn.GroupNorm, _plan_low_precision)


def apply_fast_norms(model: nn.Module, classes: "Selector | None" = None) -> NormReport:
    """Give the norms that `classes` selects the fastest kernel at hand for each device.

    By default these are GroupNorm, LayerNorm, RMSNorm and hand-written RMSNorms. A layer is changed
    only if its outputs and gradients on stand-in tensors stay the same, up to rounding.
    """
    return _apply(model, _looks_like_a_norm if classes is None else classes, _plan_fast)


def _check_precision(precision: Any) -> bool:
    """Return whether `precision` is unknown or means 16-bit autocast. Warn if it is neither."""
    name = getattr(precision, "value", precision)
    if name in (None, torch.float16, torch.bfloat16) or str(name).lower() in _AUTOCAST_NAMES:
        return True
    warnings.warn(
        f"Low-precision norms act only under fp16 or bf16 autocast, and the precision is {name!r}. "
        "The model was left as it was.",
        NoEffectWarning,
        stacklevel=3,
    )
    return False


def _apply(model: nn.Module, classes: Selector, plan: Callable[[Any], _Change]) -> NormReport:
    """Plan a change for every selected norm, and only then make the changes."""
    report, changes = NormReport(), {}
    for name, layer in find_modules(model, classes).items():
        try:
            changes[name] = layer, plan(layer)
        except (_Skip, check.Mismatch) as reason:
            report.skipped[name] = str(reason)
    for name, (layer, change) in changes.items():
        set_forward(layer, change.front)
        vars(layer).update(change.settings)
        report.kernels[name] = (
            vars(layer).get("_kernels", {}).get(_device(layer, model).type, TORCH)
        )
    if not changes:
        why = str(report).partition("\n")[2] or "It has none of those selected."
        message = f"No norm of {type(model).__name__} was changed. {why}"
        warnings.warn(message, NoEffectWarning, stacklevel=3)
    return report


def _device(*modules: nn.Module) -> torch.device:
    devices = (p.device for module in modules for p in module.parameters())
    return next(devices, torch.device("cpu"))


def _looks_like_a_norm(module: nn.Module) -> bool:
    if isinstance(module, tuple(_FAST)):
        return True
    leaf = next(module.children(), None) is None
    return leaf and _HAND_WRITTEN.search(original_class(module).__name__) is not None


def _stock_class(layer: nn.Module) -> type | None:
    """Return the torch norm class whose forward `layer` runs, or None for another kind of layer.

    Raise `_Skip` if the forward has been patched or overridden.
    """
    if "forward" in vars(layer):
        raise _Skip("another library has patched its forward; change the norms before that")
    for stock in _FAST:
        if isinstance(layer, stock):
            known: tuple[Any, ...] = (stock, _LOW_PRECISION[stock], _FAST[stock])
            if type(layer).forward not in [cls.forward for cls in known]:
                raise _Skip(f"{original_class(layer).__name__} has a forward of its own")
            return stock
    return None


def _plan_low_precision(layer: nn.Module) -> _Change:
    if (stock := _stock_class(layer)) is None:
        raise _Skip(f"{original_class(layer).__name__} is no GroupNorm, LayerNorm or RMSNorm")
    return _Change(_LOW_PRECISION[stock], {})


def _plan_fast(layer: nn.Module) -> _Change:
    stock = _stock_class(layer)
    kernels: Kernels = {"cpu": BLOCKED} if stock in (nn.RMSNorm, None) else {}
    if stock is None:
        change = _plan_hand_written(layer, kernels)
    else:
        low_precision = isinstance(layer, _LOW_PRECISION[stock])
        change = _Change((_LOW_PRECISION if low_precision else _FAST)[stock], {"_kernels": kernels})
        _compare(layer, change, torch.device("cpu"))
    return _with_apex(layer, change) if apex.serves(layer) else change


def _plan_hand_written(layer: nn.Module, kernels: Kernels) -> _Change:
    """Find a hand-written norm's formula by trying the candidates, not from its name or source."""
    tensors = [name for name, _ in (*layer.named_parameters(), *layer.named_buffers())]
    tensors += [name for name, value in vars(layer).items() if isinstance(value, torch.Tensor)]
    if set(tensors) - {"weight"} or next(layer.children(), None) is not None:
        raise _Skip(f"{original_class(layer).__name__} holds more than an RMSNorm's one weight")
    names = [name for name in _EPS_ATTRIBUTES if isinstance(getattr(layer, name, None), float)]
    if not names:
        raise _Skip(f"{original_class(layer).__name__} has none of {', '.join(_EPS_ATTRIBUTES)}")
    dtypes, mismatches = check.output_dtypes(layer), []
    for adds_one in (False, True):
        formula = layers.RMSFormula(names[0], adds_one, dtypes)
        change = _Change(layers.Fast, {"_kernels": kernels, "_formula": formula})
        try:
            _compare(layer, change, torch.device("cpu"))
        except check.Mismatch as mismatch:
            mismatches.append(mismatch)
        else:
            return change
    raise mismatches[0]


def _with_apex(layer: nn.Module, change: _Change) -> _Change:
    """Return `change` with apex's kernel added, if that kernel passes the check on its device."""
    kernels = {**change.settings["_kernels"], apex.DEVICE_TYPE: APEX}
    candidate = _Change(change.front, {**change.settings, "_kernels": kernels})
    device = _device(layer)
    if device.type != apex.DEVICE_TYPE:
        device = torch.device(apex.DEVICE_TYPE)
    try:
        _compare(layer, candidate, device)
    except check.Mismatch as mismatch:
        what = original_class(layer).__name__
        warnings.warn(f"apex is not used for {what}: {mismatch}.", stacklevel=5)
        return change
    return candidate


def _compare(layer: nn.Module, change: _Change, device: torch.device) -> None:
    check.compare(layer, derive(original_class(layer), change.front), change.settings, device)
