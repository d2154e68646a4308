"""What layerwise upcasting needs of torch's and DeepSpeed's private parts."""

import sys
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

T = TypeVar("T", bound=Tensor)

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def make_wrapper(cls: type[T], size: torch.Size, **properties: Any) -> T:
    """A tensor with no memory. `properties` are its strides, offset, dtype and device."""
    return Tensor._make_wrapper_subclass(cls, size, **properties)


def mark_as_parameter(tensor: T) -> T:
    """Make `isinstance(tensor, nn.Parameter)` hold for a tensor subclass."""
    vars(tensor)["_is_param"] = True
    return tensor


def is_composite(operator: Any) -> bool:
    """Whether `operator` is made of others. Such operators reach a subclass in inference mode."""
    return operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def written(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    """The arguments that a call of `operator` changes."""
    if operator._schema.is_mutable:
        for index, argument in enumerate(operator._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                yield from tree_leaves(
                    args[index] if index < len(args) else kwargs.get(argument.name)
                )


def in_autocast_block() -> bool:
    """Inside `__torch_dispatch__`, `is_autocast_enabled` is always false. The depth still shows."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def replace_parameters(
    module: nn.Module, old: list[str], new: dict[str, nn.Parameter | None]
) -> None:
    """Put `new` where the `old` names stood, since their order is that of the state_dict."""
    entries = list(module._parameters.items())
    module._parameters.clear()
    for name, parameter in entries:
        if name == old[0]:
            module._parameters.update(new)
        elif name not in old:
            module._parameters[name] = parameter


def peek(module: nn.Module, name: str) -> Any:
    """A parameter, without the gather that ZeRO-3 starts when it is read as an attribute."""
    return module._parameters.get(name)


def is_sharded_by_fsdp2(module: nn.Module) -> bool:
    return vars(module).get("_is_fsdp_managed_module", False)


def is_fsdp1_claim(attribute: str) -> bool:
    """Whether the calling `__setattr__` was called by FSDP1, marking what it will flatten."""
    if attribute != "_is_fsdp_managed_module":
        return False
    return sys._getframe(2).f_globals.get("__name__") == "torch.distributed.fsdp._dynamo_utils"


def is_in_zero3_engine(module: nn.Module) -> bool:
    return type(module._parameters).__name__ == "ZeROOrderedDict"


def is_zero3(tensor: Any) -> bool:
    return hasattr(tensor, "ds_status")


def is_partitioned(tensor: Any) -> bool:
    """Whether ZeRO-3 holds the values of `tensor` elsewhere just now."""
    return is_zero3(tensor) and tensor.ds_status.name != "AVAILABLE"


def full_shape(parameter: Any) -> tuple[int, ...]:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def partition_like(parameter: Any, others: list[nn.Parameter]) -> None:
    """Hand `others` to the `zero.Init` that partitioned `parameter`."""
    parameter.convert_to_zero_parameters(param_list=others)
