"""Frozen weights stored in a small dtype, and upcast for each operation that reads them."""

from paraminit.precision.upcasting.apply import (
    apply_layerwise_upcasting,
    apply_layerwise_upcasting_hook,
)
from paraminit.precision.upcasting.hook import LayerwiseUpcastingHook
from paraminit.precision.upcasting.report import UpcastingReport

__all__ = [
    "LayerwiseUpcastingHook",
    "UpcastingReport",
    "apply_layerwise_upcasting",
    "apply_layerwise_upcasting_hook",
]
