"""Change a module so that it has stored weights.

`weight` leaves the module's parameters, and `weight_scales` and `weight_codes` take its place, so
every engine sees ordinary frozen parameters. The module's class is swapped for a subclass, as
`fully_shard` and parametrizations do, which keeps `module.weight` and the state dict as they were.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

from paraminit._compat import frames, torch_module, zero
from paraminit.engines.fsdp1.engine import CANNOT_STORE
from paraminit.modules import stored
from paraminit.modules.classes import Overlay
from paraminit.modules.stored import STORED
from paraminit.upcasting import copies, state, view
from paraminit.upcasting.stored import StoredWeight

stored_weights = cast(Callable[[nn.Module], dict[str, StoredWeight]], stored.stored_weights)


def install(module: nn.Module, weight: StoredWeight, parameters: list[nn.Parameter]) -> None:
    """Replace the parameter `weight.name` with its codes and scales."""
    if not isinstance(module, StoredLayer):
        cls: type = type(module)
        module.__class__ = _stored_class(cls)
    named = dict(zip(weight.parameter_names, parameters, strict=True))
    torch_module.replace_parameters(module, [weight.name], {**named})
    vars(module).setdefault(STORED, {})[weight.name] = weight


def uninstall(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
    """Replace the codes and scales of `name` with `parameter`."""
    weights = stored_weights(module)
    torch_module.replace_parameters(module, weights.pop(name).parameter_names, {name: parameter})
    if not weights:
        del vars(module)[STORED]
        # If another library has subclassed our class, ours stays in place and does nothing.
        if type(module).__bases__[0] is StoredLayer:
            module.__class__ = type(module).__bases__[1]


@functools.cache
def _stored_class(cls: type) -> type[nn.Module]:
    """Return the subclass of `cls` that has `StoredLayer` in front."""
    # Keep the class's name, since libraries select layers by it.
    return type(cls)(cls.__name__, (StoredLayer, cls), {"__module__": __name__})  # type: ignore[misc]


def _new_stored(make: Callable[..., nn.Module], *args: Any) -> nn.Module:
    """Create a module with stored weights for pickle. Pickles name this function."""
    module = make(*args)
    cls: type = type(module)
    module.__class__ = _stored_class(cls)
    return module


def _with_stock_weights(
    module: nn.Module, named: Iterator[tuple[str, nn.Parameter]]
) -> Iterator[tuple[str, nn.Parameter]]:
    """Yield a module's gathered parameters, with each weight in place of its scales and codes."""
    weights = stored_weights(module).values()
    owners = {name: weight for weight in weights for name in weight.parameter_names}
    for name, parameter in named:
        if name not in owners:
            yield name, parameter
        elif name == owners[name].parameter_names[0]:
            weight_bytes = owners[name].bytes_in(module)
            copies.check_no_write_is_lost(weight_bytes.format)
            values = nn.Parameter(weight_bytes.decode(weight_bytes.compute), requires_grad=False)
            zero.mark_as_export_of(values, weight_bytes.codes)
            yield owners[name].name, values


def _as_in_state_dict(
    module: nn.Module, named: Iterator[tuple[str, nn.Parameter]], load: frames.StateDictLoad
) -> Iterator[tuple[str, Any]]:
    """Yield a module's parameters, with each weight in the form that the state dict has it.

    That is the stock weight, or its scales and codes. A rank that cannot tell yields both.
    """
    parameters: dict[str, Any] = dict(named)
    for weight in stored_weights(module).values():
        weight_bytes = weight.bytes_in(module)
        # Decoding may communicate, so all ranks do it, whichever form they yield. Of a sharded
        # state dict, torch only renames the keys, and any tensor will do.
        values = state.receiver(weight_bytes) if load.is_full else weight_bytes.codes
        if load.is_received:
            parameters[weight.name] = values
        elif not any(map(load.has_key, weight.parameter_names)):
            parameters[weight.name] = values
            for name in weight.parameter_names:
                del parameters[name]
    yield from parameters.items()


class StoredLayer(Overlay):
    """A mixin that presents scales and codes as the stock weight, in attributes and state dicts."""

    def __getattr__(self, name: str) -> Any:
        weights = self.__dict__.get(STORED, ())
        if name in weights:
            return view.read(weights[name].bytes_in(self), self)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in stored_weights(self):
            if frames.is_fsdp1_claim(name) and stored_weights(self):
                raise ValueError(CANNOT_STORE)
            super().__setattr__(name, value)
        elif value is not getattr(self, name):  # Tying tied weights again changes nothing.
            view.refuse_change(f"assigning to {type(self).__name__}.{name}")

    def __reduce_ex__(self, protocol: Any) -> Any:
        # pickle cannot find a class that was made at run time by its name.
        reduced: Any = super().__reduce_ex__(protocol)
        bases = type(self).__bases__
        if bases[0] is not StoredLayer:
            return reduced
        make, args, *rest = reduced
        return _new_stored, (make, *(bases[1] if a is type(self) else a for a in args)), *rest

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield the parameters, or the stock weights to callers that expect state dict keys.

        ZeRO-3's export and torch's `set_model_state_dict` call this method and not `state_dict`.
        """
        named = super().named_parameters(prefix, recurse, remove_duplicate)
        if recurse or torch.compiler.is_compiling():
            return named
        if frames.is_zero3_export():
            return _with_stock_weights(self, named)
        if load := frames.state_dict_load():
            return _as_in_state_dict(self, named, load)
        return named

    def extra_repr(self) -> str:
        dtypes = sorted({str(weight.format.storage) for weight in stored_weights(self).values()})
        return ", ".join(filter(None, [super().extra_repr(), *(f"storage={d}" for d in dtypes)]))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Apply `fn`. For `module.to(dtype)`, also change each weight's `original` dtype."""
        for weight in stored_weights(self).values():
            format, device = weight.format, weight.bytes_in(self).codes.device
            if fn(torch.empty(0, dtype=torch.uint8, device=device)).dtype != torch.uint8:
                view.refuse_change("Module.type")
            format.original = fn(torch.empty(0, dtype=format.original, device=device)).dtype
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        entries: dict[str, Any] = {}
        super()._save_to_state_dict(entries, prefix, keep_vars)
        owners = {
            prefix + name: weight
            for weight in stored_weights(self).values()
            for name in weight.parameter_names
        }
        for key, value in entries.items():
            if key not in owners:
                destination[key] = value
            elif key == prefix + owners[key].parameter_names[0]:
                state.save(owners[key].bytes_in(self), destination, prefix + owners[key].name)

    def _load_from_state_dict(  # type: ignore[override]
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        missing: list[str] = []
        loader = state.StateEncoder(list(stored_weights(self).values()), prefix, error_msgs)
        # As the last pre-hook, `translate` sees the keys as the module's other hooks left them.
        with self.register_load_state_dict_pre_hook(loader.translate):
            super()._load_from_state_dict(
                state_dict, prefix, local_metadata, strict, missing, unexpected_keys, error_msgs
            )
        missing_keys += loader.rename(missing)
