"""An mmengine hook for the norms of diffusion models. Importing this module registers it."""

import warnings
from typing import Any

from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.registry import HOOKS
from torch import nn

from paraminit.errors import NoEffectWarning
from paraminit.norms.apply import apply_fast_norms, apply_low_precision_norms

_TEXT_ENCODERS = ("text_encoder", "text_encoder_one", "text_encoder_two")


@HOOKS.register_module()
class FastNormHook(Hook):
    """Speeds up a model's norms before training. A fused norm is a fast and low-precision one.

    Args:
        fuse_text_encoder_ln: Fuse the LayerNorms of `text_encoder`, `text_encoder_one` and
            `text_encoder_two`.
        fuse_main_ln: Fuse the LayerNorms of `unet` (or else `transformer`) and `controlnet`.
        fuse_gn: Fuse the GroupNorms of `unet` and `controlnet`. If false, they only get the
            low-precision forward.
    """

    priority = "VERY_LOW"

    def __init__(
        self,
        *,
        fuse_text_encoder_ln: bool = False,
        fuse_main_ln: bool = True,
        fuse_gn: bool = False,
    ) -> None:
        self.fuse_text_encoder_ln = fuse_text_encoder_ln
        self.fuse_main_ln = fuse_main_ln
        self.fuse_gn = fuse_gn

    def before_train(self, runner: Any) -> None:
        model = runner.model
        while is_model_wrapper(model):
            model = model.module
        main = "unet" if _submodules(model, "unet") else "transformer"
        with_layer_norms = [main, "controlnet"] if self.fuse_main_ln else []
        if self.fuse_text_encoder_ln:
            with_layer_norms += _TEXT_ENCODERS
        changed = _convert_norms(runner, _submodules(model, *with_layer_norms), nn.LayerNorm, True)
        changed += _convert_norms(
            runner, _submodules(model, "unet", "controlnet"), nn.GroupNorm, self.fuse_gn
        )
        if not changed:
            warnings.warn(
                f"FastNormHook changed no norm of {type(model).__name__}. It looks in the "
                f"attributes unet, transformer, controlnet, {', '.join(_TEXT_ENCODERS)}.",
                NoEffectWarning,
                stacklevel=2,
            )


def _submodules(model: nn.Module, *names: str) -> nn.ModuleDict:
    """Return the attributes of `model` with these names that exist and are modules."""
    parts = {name: getattr(model, name, None) for name in names}
    return nn.ModuleDict({name: p for name, p in parts.items() if isinstance(p, nn.Module)})


def _convert_norms(runner: Any, parts: nn.ModuleDict, kind: type, fuse: bool) -> int:
    """Convert the norms of the class `kind` in `parts`, log a report, and return their number."""
    with warnings.catch_warnings():
        # It is usual for a model to have one kind of norm only.
        warnings.simplefilter("ignore", NoEffectWarning)
        report = apply_low_precision_norms(parts, kind)
        changed = len(report.kernels)
        if fuse:
            report = apply_fast_norms(parts, kind)
    runner.logger.info(f"FastNormHook, {kind.__name__}: {report}")
    return changed
