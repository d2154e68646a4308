"""Make a twin: a copy of a model's modules with blank, whole tensors and no trace of an engine."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from paraminit import engines
from paraminit._compat import torch_module
from paraminit._compat.torch_ops import tree_map_only
from paraminit.engines.interface import WholeTensor
from paraminit.modules.matcher import unwrap
from paraminit.simulate.structure import copy_structure

Blank = Callable[[Tensor, torch.Size, torch.dtype], Tensor]
"""A function that makes a tensor of the given shape and dtype, to stand in for the given tensor."""


def make_twin(model: nn.Module, blank: Blank) -> nn.Module:
    """Copy `model` with whole tensors from `blank`. Only shapes, dtypes and flags are read.

    The twin has the model's ties, hooks and activation checkpointing. It lacks the wrappers and
    hooks of FSDP, DeepSpeed and torch.compile, and has the dtypes that FSDP's mixed precision would
    give.
    """
    return _Copier(model, blank).copy(model, None)


class _Copier:
    """Builds one twin. `memo` maps the id of each original object to its copy."""

    def __init__(self, model: nn.Module, blank: Blank) -> None:
        self.blank = blank
        self.wholes = engines.whole_parameters(model)
        self.parameters: dict[Any, nn.Parameter] = {}
        self.memo: dict[int, Any] = {}
        self.done: set[nn.Module] = set()
        # Create all modules empty first, so that references between them resolve in any order.
        for module in reversed(self.wholes):
            inner = unwrap("", module)[1]
            self.memo[id(module)] = self.memo.setdefault(id(inner), object.__new__(type(inner)))

    def copy(self, module: nn.Module, outer: torch.dtype | None) -> nn.Module:
        """Fill in and return the twin of `module`. `outer` is its parent's compute dtype."""
        twin, inner = self.memo[id(module)], unwrap("", module)[1]
        if inner in self.done:
            return twin
        self.done.add(inner)
        dtype = outer
        for unit in dict.fromkeys((module, inner)):
            dtype = engines.engine_of_wrapper(unit).compute_dtype(unit, dtype)
        parameters = {name: self._parameter(p, dtype) for name, p in self.wholes[inner].items()}
        for child in torch_module.children_of(inner).values():
            if child is not None:
                self.copy(child, dtype)
        left_out = {*parameters, torch_module.PARAMETER_TABLE, torch_module.COMPILED_CALL}
        state = vars(twin)
        for name, value in vars(inner).items():
            if name in left_out:
                continue
            # Most of `nn.Module`'s own dicts of hooks and buffers are empty, and need no walk.
            if name in torch_module.STOCK_ATTRIBUTES and not value:
                state[name] = type(value)()
            else:
                state[name] = copy_structure(value, self._leaf, self.memo)
        torch_module.set_parameters(twin, parameters)
        for table in torch_module.HOOK_TABLES:
            hooks = state[table]
            for key, hook in list(hooks.items()):
                if engines.is_engine_hook(hook):
                    del hooks[key]
        if checkpoint := torch_module.checkpoint_function(module):
            vars(twin)["forward"] = partial(checkpoint, twin.forward)
        if dtype not in (None, outer):
            twin.register_forward_pre_hook(partial(cast_inputs, dtype), with_kwargs=True)
        return twin

    def _parameter(
        self, whole: WholeTensor | None, dtype: torch.dtype | None
    ) -> nn.Parameter | None:
        """Return the twin's parameter for `whole`, which is the same object for all tied names."""
        if whole is None:
            return None
        if whole.identity not in self.parameters:
            like = whole.like
            dtype = dtype if dtype and like.is_floating_point() else like.dtype
            parameter = nn.Parameter(self.blank(like, whole.shape, dtype), like.requires_grad)
            self.parameters[whole.identity] = self.memo[id(like)] = parameter
        return self.parameters[whole.identity]

    def _leaf(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            shape = engines.whole_shape(value)
            return self.blank(value, shape, value.dtype).requires_grad_(value.requires_grad)
        if isinstance(value, torch.Generator):
            return value.clone_state()
        if isinstance(value, weakref.ref) and id(value()) in self.memo:
            return weakref.ref(self.memo[id(value())])
        return value


def cast_parameters(twin: nn.Module, dtype: torch.dtype | None) -> None:
    for parameter in twin.parameters():
        if dtype and parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)


def cast_inputs(dtype: torch.dtype, module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Cast the floating inputs to `dtype`. This is a forward pre-hook."""

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return tree_map_only(Tensor, cast, (args, kwargs))
