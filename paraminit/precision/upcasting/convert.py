"""Move weights to storage and back, one at a time."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from paraminit import tape
from paraminit.engines.dtensor import is_dtensor
from paraminit.modules._private import FSDP1_CHILD, children_of, parameters_of
from paraminit.precision.upcasting import _private, layer, sharded
from paraminit.precision.upcasting.channels import Channels
from paraminit.precision.upcasting.choice import Choice, Slot, is_weight
from paraminit.precision.upcasting.stored import Bytes, Format, StoredWeight


def check_unsharded(module: nn.Module, verb: str) -> None:
    """Refuse a module whose engine has already taken stock of its parameters."""
    for name, inner in module.named_modules():
        if FSDP1_CHILD in children_of(inner):
            raise ValueError(layer.FSDP1_REFUSAL)
        if _private.is_sharded_by_fsdp2(inner):
            call = "fully_shard"
        elif _private.is_in_zero3_engine(inner):
            call = "deepspeed.initialize"
        else:
            continue
        raise ValueError(
            f"Cannot {verb} layerwise upcasting after {call}, which now manages the parameters of "
            f"{name or type(inner).__name__}. {verb.capitalize()} it before {call}."
        )


def check_storable(choice: Choice) -> None:
    for slots in choice.ties:
        module, name = slots[0]
        parameter = getattr(module, name)
        if is_dtensor(parameter) and tape.is_pending(sharded.local(parameter)):
            raise ValueError(
                f"{type(module).__name__}.{name} is sharded and has no values yet. Apply layerwise "
                "upcasting to a lazy model before sharding it, or after paraminit.materialize."
            )


def store(slots: list[Slot], storage: torch.dtype, compute: torch.dtype, scaled: bool) -> Format:
    """Replace the parameter that `slots` share."""
    module, name = slots[0]
    parameter = getattr(module, name)
    channels = Channels.of(module, name, _private.full_shape(parameter))
    format = Format(channels, storage, parameter.dtype, scaled)
    with _gathered([parameter]):
        tensors = Bytes.encode(format, parameter, compute).tensors
    if is_dtensor(parameter):
        tensors[0] = sharded.replicate(tensors[0], parameter)
    parameters = [_frozen(tensor, parameter) for tensor in tensors]
    if _private.is_zero3(parameter):
        _private.partition_like(parameter, parameters)
    else:
        format.attributes = tape.attributes(parameter)
    for module, name in slots:
        layer.install(module, StoredWeight(name, format), parameters)
        _cast_biases(module, format.original, compute)
    return format


def restore(module: nn.Module) -> None:
    """Make the stored weights of `module` parameters again, the same under each tied name."""
    for weight in list(layer.stored_weights(module).values()):
        format, stored = weight.format, weight.bytes_in(module)
        if format.restored is None:
            with _gathered(stored.tensors):
                format.restored = _frozen(stored.decode(format.original), stored.codes)
            vars(format.restored).update(format.attributes)
            if _private.is_zero3(stored.codes):
                _private.partition_like(stored.codes, [format.restored])
        _cast_biases(module, stored.compute, format.original)
        layer.uninstall(module, weight.name, format.restored)


def _frozen(tensor: Tensor, like: Tensor) -> nn.Parameter:
    """A parameter of `like`'s class, unless that class may have a meaning of its own."""
    parameter = nn.Parameter(tensor, requires_grad=False)
    if (cls := tape.real_class(like)) in tape.PLAIN_PARAMETERS:
        tape.set_real_class(parameter, cls)
    return parameter


def _cast_biases(module: nn.Module, old: torch.dtype, new: torch.dtype) -> None:
    """Frozen biases are too small to be worth storing, but must have their weight's dtype."""
    for name, parameter in parameters_of(module).items():
        if parameter is None or parameter.requires_grad or is_weight(name, parameter):
            continue
        if parameter.dtype == old != new and not _private.is_zero3(parameter):
            if is_dtensor(parameter):
                torch.utils.swap_tensors(parameter, nn.Parameter(parameter.to(new), False))
            else:
                parameter.data = parameter.data.to(new)


def _gathered(parameters: list[Any]) -> contextlib.AbstractContextManager[Any]:
    if not _private.is_zero3(parameters[0]):
        return contextlib.nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(parameters)
