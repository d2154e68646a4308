"""Adopt the modules of an `InitContext` block when it ends: cast, bind and patch them."""

import collections
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from paraminit import tape
from paraminit._compat import bnb
from paraminit._compat.torch_module import children_of, parameters_of
from paraminit.context.keep_fp32 import warn_of_rounding
from paraminit.engines.interface import Builder
from paraminit.errors import NoEffectWarning
from paraminit.managed.binding import bind
from paraminit.managed.laziness import guard, is_lazy
from paraminit.managed.notes import drop_notes
from paraminit.managed.parameter import manage
from paraminit.managed.record import patch
from paraminit.modules.holdings import Holding, TensorKind, registered, unregistered, walk
from paraminit.modules.selector import Matcher
from paraminit.ranks.dtensor import is_dtensor, local


class Settings(NamedTuple):
    """The arguments of `InitContext` that can differ between nested blocks."""

    device: torch.device | None
    dtype: torch.dtype | None
    keep_fp32: Matcher | None


def adopt(
    roots: list[nn.Module],
    settings_of: Callable[[nn.Module], Settings | None],
    default: Settings,
    recording: tape.Tape,
    builder: Builder | None = None,
) -> None:
    """Keep the tensors under `roots` lazy, cast and bind them, and patch their modules.

    A module for which `settings_of` returns None, such as a copy, takes its parent's settings, or
    `default` if it is a root. `builder` is the engine of `InitContext(deepspeed=)`, if any.
    """
    roots = _with_tensors(roots)
    settings: dict[int, Settings] = {}
    modules: dict[int, tuple[str, nn.Module]] = {}
    for root in roots:
        for name, module in walk(root):
            modules.setdefault(id(module), (name, module))
            chosen = settings[id(module)] = settings_of(module) or settings.get(id(module), default)
            for child in children_of(module).values():
                settings.setdefault(id(child), chosen)
    holdings = list(registered(modules.values()))
    for holding in holdings:
        tape.keep_lazy(local(holding.tensor))
    for state in filter(None, (bnb.state_of(module) for _, module in modules.values())):
        for tensor in (*bnb.scales_in(state), *bnb.tables_in(state)):
            tape.keep_lazy(tensor)
    uncast = _kept_in_float32(roots, settings)
    if builder and default.dtype:
        uncast = uncast.union(*(builder.not_to_cast(root, default.dtype) for root in roots))
    if (
        not builder or builder.supports_two_dtypes
    ):  # otherwise the engine cannot keep any in float32
        casts = {id(h.tensor): settings[id(h.module)].dtype for h in holdings}
        warn_of_rounding(roots, {key: to for key, to in casts.items() if to and key not in uncast})
    parameters_seen: set[int] = set()
    for holding in holdings:
        if holding.kind is TensorKind.PARAMETER and id(holding.tensor) not in parameters_seen:
            parameters_seen.add(id(holding.tensor))
            dtype = None if id(holding.tensor) in uncast else settings[id(holding.module)].dtype
            _adopt_parameter(holding, dtype)
    moves = (
        (holding, device) for holding in holdings if (device := settings[id(holding.module)].device)
    )
    bind(moves, unregistered(modules.values()))
    for holding in unregistered(modules.values()):
        if isinstance(holding.tensor, nn.Parameter):
            manage(holding.tensor)
    lazy = _with_lazy_tensors([module for _, module in modules.values()])
    for _, module in modules.values():
        if isinstance(module, torch.jit.ScriptModule):
            continue  # a scripted module accepts neither hooks nor new methods
        record = patch(module)
        parameters = parameters_of(module)
        record.originals = {key: p for key, p in parameters.items() if p is not None}
        record.managed, record.tape = tuple(record.originals), recording
        record.deepspeed, record.dtype = builder and builder.config, settings[id(module)].dtype
        record.device = settings[id(module)].device
        record.kept = tuple(key for key, p in record.originals.items() if id(p) in uncast)
        record.patch_resizing()
        if id(module) in lazy:
            guard(module)


def _with_tensors(roots: list[nn.Module]) -> list[nn.Module]:
    """Return the roots that have tensors, and drop the notes on the other roots.

    The other roots, such as a function that a library wraps in a module, are not adopted.
    """
    adopted = []
    for root in roots:
        if any(registered(walk(root))) or any(unregistered(walk(root))):
            adopted.append(root)
        else:
            for _, module in walk(root):
                drop_notes(module)
    return adopted


def _with_lazy_tensors(modules: list[nn.Module]) -> set[int]:
    """Return the ids of the modules that have a lazy tensor, themselves or in a descendant."""
    parents = collections.defaultdict(list)
    for module in modules:
        for child in children_of(module).values():
            parents[id(child)].append(module)
    lazy_ids: set[int] = set()
    stack = [
        holding.module
        for holding in registered(("", m) for m in modules)
        if is_lazy(holding.tensor)
    ]
    while stack:
        if id(module := stack.pop()) not in lazy_ids:
            lazy_ids.add(id(module))
            stack += parents[id(module)]
    return lazy_ids


def _adopt_parameter(holding: Holding, dtype: torch.dtype | None) -> None:
    """Make a parameter a managed parameter, and cast it to `dtype` if that is given."""
    parameter = holding.tensor
    if is_dtensor(parameter):
        if dtype is not None and parameter.is_floating_point() and parameter.dtype != dtype:
            raise ValueError(
                f"{holding.name} was sharded inside the block, before its cast to {dtype}. "
                "Use lazy=True, and shard after the block."
            )
        return
    manage(parameter)
    if bnb.is_4_bit(parameter):  # its dtype is only the container of the packed codes
        return
    if dtype not in (None, parameter.dtype) and parameter.is_floating_point():
        with torch.no_grad():
            parameter.data = parameter.to(dtype)


def _kept_in_float32(roots: list[nn.Module], settings: dict[int, Settings]) -> set[int]:
    """Return the ids of the parameters that a `keep_fp32` matches, by name or by an ancestor."""
    uncast: set[int] = set()
    matchers = {chosen.keep_fp32 for chosen in settings.values() if chosen.keep_fp32}
    for matches in matchers:
        covered: list[Holding] = []
        for name, module in (named for root in roots for named in walk(root, every_name=True)):
            if matches(name, module):
                covered += registered(walk(module))
            else:
                covered += [h for h in registered([(name, module)]) if matches(h.name, module)]
        if not covered:
            message = "keep_fp32= matches no parameter or module, so every parameter is cast."
            warnings.warn(message, NoEffectWarning, stacklevel=2)
        uncast.update(id(h.tensor) for h in covered if settings[id(h.module)].keep_fp32 is matches)
    return uncast
