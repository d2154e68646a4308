"""Move weights to storage and back, one at a time."""

import torch
from torch import Tensor, nn

from paraminit import engines, tape
from paraminit._compat import old_fsdp2
from paraminit._compat.torch_module import parameters_of
from paraminit.ranks.dtensor import is_dtensor
from paraminit.upcasting import copies, layer, sharded
from paraminit.upcasting.channels import Channels
from paraminit.upcasting.choice import Choice, Holder, is_weight
from paraminit.upcasting.stored import Bytes, Format, StoredWeight


def check_unsharded(module: nn.Module, verb: str) -> None:
    """Raise if an engine already manages the parameters of `module` or of a submodule."""
    for name, inner in module.named_modules():
        engines.engine_of_wrapper(inner).check_storable(inner)
        calls = (engine.managing_call(inner) for engine in engines.ENGINES)
        if (call := next(filter(None, calls), None)) is None:
            continue
        raise ValueError(
            f"Cannot {verb} layerwise upcasting after {call}, which now manages the parameters of "
            f"{name or type(inner).__name__}. {verb.capitalize()} it before {call}."
        )


def check_storable(choice: Choice) -> None:
    """Raise if a chosen weight is both sharded and still lazy."""
    for holders in choice.ties:
        module, name = holders[0]
        parameter = getattr(module, name)
        if is_dtensor(parameter) and tape.is_pending(sharded.to_local(parameter)):
            raise ValueError(
                f"{type(module).__name__}.{name} is sharded and has no values yet. Apply layerwise "
                "upcasting to a lazy model before sharding it, or after paraminit.materialize."
            )


def store(
    holders: list[Holder], storage: torch.dtype, compute: torch.dtype, scaled: bool
) -> Format:
    """Replace the parameter that `holders` share with scales and codes, and return their format.

    If the parameter is sharded, all of its ranks must call this.
    """
    old_fsdp2.allow_integer_parameters()
    module, name = holders[0]
    parameter = getattr(module, name)
    channels = Channels.of(module, name, tuple(engines.whole_shape(parameter)))
    format = Format(channels, storage, parameter.dtype, scaled)
    engine = engines.owner_of(parameter)
    with engine.gathered([parameter]):
        tensors = Bytes.encode(format, parameter, compute).tensors
    if is_dtensor(parameter):
        tensors[0] = sharded.replicate(tensors[0], parameter)
    parameters = [_frozen(tensor, parameter) for tensor in tensors]
    if not engine.adopt(parameters, parameter):
        format.attributes = tape.attributes(parameter)
    for module, name in holders:
        layer.install(module, StoredWeight(name, format), parameters)
        _cast_biases(module, format.original, compute)
    return format


def restore(module: nn.Module) -> None:
    """Turn the stored weights of `module` back into parameters. Tied weights stay tied."""
    for weight in list(layer.stored_weights(module).values()):
        format, stored = weight.format, weight.bytes_in(module)
        if format.restored is None:
            copies.check_no_write_is_lost(format)
            engine = engines.owner_of(stored.codes)
            with engine.gathered(stored.tensors):
                format.restored = _frozen(stored.decode(format.original), stored.codes)
            vars(format.restored).update(format.attributes)
            engine.adopt([format.restored], stored.codes)
        _cast_biases(module, stored.compute, format.original)
        layer.uninstall(module, weight.name, format.restored)


def _frozen(tensor: Tensor, like: Tensor) -> nn.Parameter:
    """Return a frozen parameter of `like`'s class, unless that class may have special behavior."""
    parameter = nn.Parameter(tensor, requires_grad=False)
    if (cls := tape.real_class(like)) in tape.PLAIN_PARAMETERS:
        tape.set_real_class(parameter, cls)
    return parameter


def _cast_biases(module: nn.Module, old: torch.dtype, new: torch.dtype) -> None:
    """Cast the frozen biases, which are too small to store but must match their weight's dtype."""
    for name, parameter in parameters_of(module).items():
        if parameter is None or parameter.requires_grad or is_weight(name, parameter):
            continue
        if parameter.dtype == old != new:
            if is_dtensor(parameter):
                torch.utils.swap_tensors(parameter, nn.Parameter(parameter.to(new), False))
            elif engines.owner_of(parameter) is engines.NONE:
                parameter.data = parameter.data.to(new)
