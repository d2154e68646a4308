"""Every use in this folder of what torch and DeepSpeed keep private."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
)
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch._subclasses.fake_tensor import unset_fake_temporarily as unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

from paraminit.modules._private import FSDP1_CHILD

NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
GROUPED_MM = torch.ops.aten._grouped_mm.default
COMPILED_CALL = "_compiled_call_impl"


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def storages(tensors: Iterable[Tensor]) -> Iterator[torch.UntypedStorage]:
    """The memory behind `tensors`. A storage keeps its Python identity for as long as it lives."""
    for tensor in tensors:
        if is_traceable_wrapper_subclass(tensor):
            parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
            yield from storages(part for part in parts if isinstance(part, Tensor))
        elif tensor.layout == torch.strided:
            yield tensor.untyped_storage()


def version(tensor: Tensor) -> int:
    """How often `tensor` has been written in place."""
    return 0 if tensor.is_inference() else tensor._version


def is_plain(tensor: Tensor) -> bool:
    """Whether shape, strides and storage say all there is to say about `tensor`."""
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return dense and type(tensor) in (Tensor, FakeTensor)


def is_weight(tensor: Tensor) -> bool:
    """Whether `tensor` is a parameter, or a view of one."""
    return isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)


def named_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """All arguments of a call of an operator, with its defaults."""
    schema = op._schema.arguments
    defaults = {arg.name: arg.default_value for arg in schema}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def written_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a call of an operator changes in place."""
    if not (names := _written_names(op)):
        return []
    arguments = named_arguments(op, args, kwargs)
    return tensors_in([arguments[name] for name in names])


@cache
def _written_names(op: Any) -> list[str]:
    return [arg.name for arg in op._schema.arguments if arg.alias_info and arg.alias_info.is_write]


def is_being_traced() -> bool:
    """Whether the compiler is recording the graph that it will split into forward and backward."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None


def with_side_effects(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` in a compiled checkpoint, and let it change what lies outside."""
    from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer

    return _disable_side_effect_safety_checks_for_current_subtracer(function, *args)


class Whole(NamedTuple):
    """A parameter as the forward pass sees it. Tied ones have the same `identity`."""

    identity: Any
    shape: torch.Size
    like: Tensor
    """A tensor with its dtype, device and `requires_grad`."""


def whole_parameters(model: nn.Module) -> dict[nn.Module, dict[str, Whole | None]]:
    """Each module's parameters by name, also where ZeRO-3 or FSDP1 has taken them apart."""
    found: dict[nn.Module, dict[str, Whole | None]] = {}
    for module in model.modules():
        # ZeRO-3's dict gathers the parameter that is looked up in it.
        found[module] = {
            name: None if p is None else Whole(id(p), getattr(p, "ds_shape", p.shape), p)
            for name, p in dict.items(module._parameters)
            if name != "_flat_param"
        }
    for module in found:
        flat = getattr(vars(module).get("_handle"), "flat_param", None)
        if flat is None:
            continue
        for index, (name, owner, _) in enumerate(flat._param_infos):
            like = flat if flat._params is None else flat._params[index]
            found[owner][name] = Whole((id(flat), index), flat._shapes[index], like)
        for name, owner, _, first_name, first_owner, _ in flat._shared_param_infos:
            found[owner][name] = found[first_owner][first_name]
    return found


def gathered_dtype(module: nn.Module, inherited: torch.dtype | None) -> torch.dtype | None:
    """The dtype to which FSDP's mixed precision casts the parameters in `module`, if any."""
    if hasattr(type(module), "_get_fsdp_state"):
        return module._get_fsdp_state()._mp_policy.param_dtype  # type: ignore[operator]
    if FSDP1_CHILD in module._modules:
        return module.mixed_precision.param_dtype  # type: ignore[union-attr, return-value]
    return inherited


def set_parameters(module: nn.Module, parameters: dict[str, Any]) -> None:
    vars(module)["_parameters"] = parameters
