"""Sum the gradients of whole parameters that see only one rank's heads, such as `q_norm`.

transformers' style for them all-reduces `parameter.grad` after each backward pass. When gradients
accumulate, that adds up the earlier microbatches again. Here each new gradient is all-reduced
before it is accumulated.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from paraminit import engines
from paraminit._compat import hf
from paraminit._compat.torch_trace import untraced


def sum_each_gradient_once(module: nn.Module, unit: nn.Module | None = None) -> None:
    """Replace transformers' hooks in a sharded model. `unit` is the FSDP2 unit around `module`."""
    unit = module if engines.engine_of_wrapper(module) is not engines.NONE else unit
    if (mesh := hf.remove_gradient_all_reduce(module)) is not None:
        summed = _Summed(module, mesh.get_group())
        module.register_forward_pre_hook(summed.attach_unless_compiling)
        if unit is not None:  # in a compiled block, only the block's own hooks run eagerly
            unit.register_forward_pre_hook(summed.attach)
    for child in module.children():
        sum_each_gradient_once(child, unit)


class _Summed:
    """Puts an all-reduce hook on each of a module's own parameters.

    It does so before each forward pass, since FSDP2 exposes the gathered parameters only then.
    """

    def __init__(self, module: nn.Module, group: dist.ProcessGroup) -> None:
        self._module, self._group = module, group
        self._hooked: dict[str, tuple[nn.Parameter, Any]] = {}

    @untraced
    def attach(self, *_: object) -> None:
        """Hook each trainable parameter that is not hooked yet."""
        for name, parameter in self._module.named_parameters(recurse=False):
            earlier, handle = self._hooked.get(name, (None, None))
            if parameter.requires_grad and parameter is not earlier:
                if handle is not None:
                    handle.remove()
                handle = parameter.register_hook(partial(_all_reduced, self._group))
                self._hooked[name] = parameter, handle

    def attach_unless_compiling(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self.attach()


def _all_reduced(group: dist.ProcessGroup, gradient: torch.Tensor) -> torch.Tensor:
    total = gradient.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total
