"""Show a model that FSDP1 has flattened as it was built, for the length of a `with` block.

The wrappers are taken out, and each flattened parameter is back under its own name as a handle. The
handle is an empty tensor whose engine knows its whole shape and this rank's shard, like a parameter
under ZeRO-3. So whatever is loaded into it goes straight into the flat shard.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from paraminit._compat import torch_dist
from paraminit._compat.torch_module import children_of, parameters_of, set_children, set_parameters
from paraminit.engines.fsdp1.wrapping import is_wrapper

_PART = "_paraminit_flat_part"


def part_behind(tensor: torch.Tensor) -> torch_dist.FlatPart | None:
    """Return the part of a flat shard that the handle `tensor` stands for, or None."""
    return vars(tensor).get(_PART)


@contextlib.contextmanager
def unflattened(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the model inside `model`, unflattened. It cannot run until the `with` block ends."""
    modules = list(model.modules())
    if not (wrappers := list(filter(is_wrapper, modules))):
        yield model
        return
    for wrapper in wrappers:
        torch_dist.point_parameters_at_flat_one(wrapper)
    with contextlib.ExitStack() as undo:
        for module in modules:
            parameters, children = parameters_of(module), children_of(module)
            undo.callback(set_parameters, module, parameters)
            undo.callback(set_children, module, children)
            originals = {k: p for k, p in parameters.items() if k != torch_dist.FLAT_PARAMETER}
            set_parameters(module, originals)
            set_children(module, {k: c if c is None else _inner(c) for k, c in children.items()})
        for part in (p for wrapper in wrappers for p in torch_dist.flat_parameter_parts(wrapper)):
            handle = nn.Parameter(part.values().new_empty(0), part.like.requires_grad)
            vars(handle)[_PART] = part
            for module, key in part.places:
                parameters_of(module)[key] = handle
                if key in vars(module):  # a view of the flat parameter, which hides the handle
                    undo.callback(vars(module).__setitem__, key, vars(module).pop(key))
        yield _inner(model)


def _inner(module: Any) -> nn.Module:
    return module.module if is_wrapper(module) else module
