"""The report that layerwise upcasting returns."""

from collections import Counter
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class UpcastingReport:
    """The weights that were stored or skipped, and the memory that this saved."""

    storage_dtype: torch.dtype
    compute_dtype: torch.dtype
    cast: tuple[str, ...]
    """The state_dict keys of the weights that are now in storage."""
    skipped: dict[str, str]
    """The keys of the weights that were left as they were, each with the reason."""
    bytes_before: int
    """The size of the cast weights as they were, over all ranks. Tied weights count once."""
    bytes_after: int
    """The size of their codes and scales."""

    @property
    def bytes_saved(self) -> int:
        return self.bytes_before - self.bytes_after

    def __str__(self) -> str:
        lines = [
            f"{len(self.cast)} weights stored as {self.storage_dtype} and upcast to "
            f"{self.compute_dtype}: {self.bytes_saved:,} of {self.bytes_before:,} bytes saved"
        ]
        first = {reason: name for name, reason in reversed(self.skipped.items())}
        for reason, count in Counter(self.skipped.values()).items():
            more = ", ..." if count > 1 else ""
            lines.append(f"{count} skipped, {reason} ({first[reason]}{more})")
        return "\n".join(lines)
