"""Build any PyTorch model lazily, shard it, and get exactly the weights of a plain build."""

from paraminit.errors import NoEffectWarning as NoEffectWarning
from paraminit.modules.hooks import HookRegistry as HookRegistry
from paraminit.modules.hooks import ModelHook as ModelHook
from paraminit.modules.surgery import replace_module_classes as replace_module_classes
from paraminit.precision.norms.apply import apply_fast_norms as apply_fast_norms
from paraminit.precision.norms.apply import (
    apply_low_precision_groupnorm as apply_low_precision_groupnorm,
)
from paraminit.precision.norms.apply import apply_low_precision_norms as apply_low_precision_norms
from paraminit.precision.norms.layers import LPGroupNorm as LPGroupNorm
from paraminit.precision.norms.layers import LPLayerNorm as LPLayerNorm
from paraminit.precision.norms.layers import LPRMSNorm as LPRMSNorm
from paraminit.precision.upcasting import LayerwiseUpcastingHook as LayerwiseUpcastingHook
from paraminit.precision.upcasting import apply_layerwise_upcasting as apply_layerwise_upcasting
from paraminit.precision.upcasting import (
    apply_layerwise_upcasting_hook as apply_layerwise_upcasting_hook,
)
