"""The interface to weights in low-precision storage, for code outside upcasting/.

A stored weight is encoded in several parameters, but has one key in the state dict.
"""

from typing import Protocol

import torch
from torch import nn

from paraminit.base.source import Source

STORED = "_paraminit_stored"


class Encoding(Protocol):
    """How one stored weight maps to the parameters that encode it."""

    @property
    def shape(self) -> torch.Size: ...

    @property
    def parameter_names(self) -> list[str]: ...

    def encode(self, source: Source) -> dict[str, Source]:
        """Return a source for each of those parameters, by name, given the weight's source."""

    def accept_writes(self) -> None:
        """Record that the weight was loaded.

        Earlier writes to decoded copies of the weight are then not reported as lost
        (upcasting/copies.py).
        """


def stored_weights(module: nn.Module) -> dict[str, Encoding]:
    """Return the encodings of the module's own stored weights, by key."""
    return vars(module).get(STORED, {})
