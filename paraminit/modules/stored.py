"""Weights that a module holds encoded, as several parameters under one state_dict key."""

from typing import Protocol

import torch
from torch import nn

from paraminit.base.source import Source

STORED = "_paraminit_stored"


class Encoding(Protocol):
    @property
    def shape(self) -> torch.Size: ...

    @property
    def parameter_names(self) -> list[str]: ...

    def encode(self, source: Source) -> dict[str, Source]:
        """Sources for the module's parameters, by name, from a source of the weight's values."""

    def accept_writes(self) -> None:
        """The weight has been loaded, so writes to its copies in a state_dict are not lost."""


def stored_weights(module: nn.Module) -> dict[str, Encoding]:
    return vars(module).get(STORED, {})
