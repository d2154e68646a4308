"""Build any PyTorch model lazily, shard it, and get exactly the weights of a plain build."""

import importlib
from typing import TYPE_CHECKING

# Each name is imported on first use, so that `paraminit --help` does not wait for torch.
_HOMES = {
    "fingerprint": "engines.fingerprint",
    "shard": "engines.fsdp2",
    "ConfigError": "errors",
    "NoEffectWarning": "errors",
    "NotMaterializedError": "errors",
    "WeightsError": "errors",
    "RankMismatchError": "errors",
    "InitContext": "init.context",
    "shard_fsdp1": "init.fsdp1",
    "is_lazy": "init.laziness",
    "materialize": "init.materialize",
    "InitMeta": "init.meta",
    "ManagedParameter": "init.parameter",
    "unpatch": "init.patch",
    "verify": "init.verify",
    "HookRegistry": "modules.hooks",
    "ModelHook": "modules.hooks",
    "replace_module_classes": "modules.surgery",
    "apply_fast_norms": "precision.norms.apply",
    "apply_low_precision_groupnorm": "precision.norms.apply",
    "apply_low_precision_norms": "precision.norms.apply",
    "LPGroupNorm": "precision.norms.layers",
    "LPLayerNorm": "precision.norms.layers",
    "LPRMSNorm": "precision.norms.layers",
    "LayerwiseUpcastingHook": "precision.upcasting",
    "apply_layerwise_upcasting": "precision.upcasting",
    "apply_layerwise_upcasting_hook": "precision.upcasting",
    "Config": "recipe.config",
    "prepare": "recipe.prepare",
    "plan": "recipe.planning.plan",
    "apply_block_checkpointing": "recompute.apply",
    "checkpoint_policy": "recompute.apply",
}
__all__ = sorted(_HOMES)

if TYPE_CHECKING:
    from paraminit.engines.fingerprint import fingerprint as fingerprint
    from paraminit.engines.fsdp2 import shard as shard
    from paraminit.errors import ConfigError as ConfigError
    from paraminit.errors import NoEffectWarning as NoEffectWarning
    from paraminit.errors import NotMaterializedError as NotMaterializedError
    from paraminit.errors import RankMismatchError as RankMismatchError
    from paraminit.errors import WeightsError as WeightsError
    from paraminit.init.context import InitContext as InitContext
    from paraminit.init.fsdp1 import shard_fsdp1 as shard_fsdp1
    from paraminit.init.laziness import is_lazy as is_lazy
    from paraminit.init.materialize import materialize as materialize
    from paraminit.init.meta import InitMeta as InitMeta
    from paraminit.init.parameter import ManagedParameter as ManagedParameter
    from paraminit.init.patch import unpatch as unpatch
    from paraminit.init.verify import verify as verify
    from paraminit.modules.hooks import HookRegistry as HookRegistry
    from paraminit.modules.hooks import ModelHook as ModelHook
    from paraminit.modules.surgery import replace_module_classes as replace_module_classes
    from paraminit.precision.norms.apply import apply_fast_norms as apply_fast_norms
    from paraminit.precision.norms.apply import (
        apply_low_precision_groupnorm as apply_low_precision_groupnorm,
    )
    from paraminit.precision.norms.apply import (
        apply_low_precision_norms as apply_low_precision_norms,
    )
    from paraminit.precision.norms.layers import LPGroupNorm as LPGroupNorm
    from paraminit.precision.norms.layers import LPLayerNorm as LPLayerNorm
    from paraminit.precision.norms.layers import LPRMSNorm as LPRMSNorm
    from paraminit.precision.upcasting import LayerwiseUpcastingHook as LayerwiseUpcastingHook
    from paraminit.precision.upcasting import apply_layerwise_upcasting as apply_layerwise_upcasting
    from paraminit.precision.upcasting import (
        apply_layerwise_upcasting_hook as apply_layerwise_upcasting_hook,
    )
    from paraminit.recipe.config import Config as Config
    from paraminit.recipe.planning.plan import plan as plan
    from paraminit.recipe.prepare import prepare as prepare
    from paraminit.recompute.apply import apply_block_checkpointing as apply_block_checkpointing
    from paraminit.recompute.apply import checkpoint_policy as checkpoint_policy
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'paraminit' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"paraminit.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
