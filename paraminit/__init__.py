"""Build any PyTorch model lazily, shard it, and get exactly the weights of a plain build."""

from paraminit.errors import NoEffectWarning as NoEffectWarning
from paraminit.modules.hooks import HookRegistry as HookRegistry
from paraminit.modules.hooks import ModelHook as ModelHook
