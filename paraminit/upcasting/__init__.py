"""Frozen weights stored in a small dtype, and upcast for each operation that reads them."""

from paraminit.upcasting.apply import apply_layerwise_upcasting, apply_layerwise_upcasting_hook
from paraminit.upcasting.hook import LayerwiseUpcastingHook
from paraminit.upcasting.report import UpcastingReport

__all__ = [
    "LayerwiseUpcastingHook",
    "UpcastingReport",
    "apply_layerwise_upcasting",
    "apply_layerwise_upcasting_hook",
]
