"""Where a module keeps its members. tests/modules/test_private.py notices when that moves.

The public iterators skip what is None or held twice, and subclasses override them.
"""

from typing import Any

import torch
from torch import nn

FSDP1_CHILD = "_fsdp_wrapped_module"
# The names under which FSDP1, checkpoint_wrapper and torch.compile hold what they wrap.
WRAPPED_CHILDREN = (FSDP1_CHILD, "_checkpoint_wrapped_module", "_orig_mod")


def children_of(module: nn.Module) -> dict[str, Any]:
    return vars(module).get("_modules", {})


def parameters_of(module: nn.Module) -> dict[str, Any]:
    return vars(module).get("_parameters", {})


def buffers_of(module: nn.Module) -> dict[str, torch.Tensor | None]:
    return vars(module).get("_buffers", {})
