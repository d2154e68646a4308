"""What happens to the modules of a block when it ends: the cast, the move and the patch."""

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
    """Modules that `settings_of` does not know, such as copies, go by their parent's settings."""
    roots = _with_tensors(roots)
    settings: dict[int, Settings] = {}
    modules: dict[int, tuple[str, nn.Module]] = {}
    for name, module in (named for root in roots for named in walk(root)):
        modules.setdefault(id(module), (name, module))
        chosen = settings[id(module)] = settings_of(module) or settings.get(id(module), default)
        for child in children_of(module).values():
            settings.setdefault(id(child), chosen)
    holdings = list(registered(modules.values()))
    for held in holdings:
        tape.keep_lazy(local(held.tensor))
    for state in filter(None, (bnb.state_of(module) for _, module in modules.values())):
        for tensor in (*bnb.scales_in(state), *bnb.tables_in(state)):
            tape.keep_lazy(tensor)
    kept = _kept_in_float32(roots, settings)
    if builder and default.dtype:
        kept = kept.union(*(builder.not_to_cast(root, default.dtype) for root in roots))
    if not builder or builder.holds_two_dtypes:  # else none can be kept
        casts = {id(h.tensor): settings[id(h.module)].dtype for h in holdings}
        warn_of_rounding(roots, {key: to for key, to in casts.items() if to and key not in kept})
    parameters_seen: set[int] = set()
    for held in holdings:
        if held.kind is TensorKind.PARAMETER and id(held.tensor) not in parameters_seen:
            parameters_seen.add(id(held.tensor))
            _adopt_parameter(
                held, None if id(held.tensor) in kept else settings[id(held.module)].dtype
            )
    moves = ((held, device) for held in holdings if (device := settings[id(held.module)].device))
    bind(moves, unregistered(modules.values()))
    for held in unregistered(modules.values()):
        if isinstance(held.tensor, nn.Parameter):
            manage(held.tensor)
    lazy = _with_lazy_tensors([module for _, module in modules.values()])
    for _, module in modules.values():
        if isinstance(module, torch.jit.ScriptModule):
            continue  # it takes neither hooks nor new methods
        record = patch(module)
        parameters = parameters_of(module)
        record.originals = {key: p for key, p in parameters.items() if p is not None}
        record.managed, record.tape = tuple(record.originals), recording
        record.deepspeed, record.dtype = builder and builder.config, settings[id(module)].dtype
        record.device = settings[id(module)].device
        record.kept = tuple(key for key, p in record.originals.items() if id(p) in kept)
        record.patch_resizing()
        if id(module) in lazy:
            guard(module)


def _with_tensors(roots: list[nn.Module]) -> list[nn.Module]:
    """The others, such as a function that a library wraps in a module, are left as they are."""
    found = []
    for root in roots:
        if any(registered(walk(root))) or any(unregistered(walk(root))):
            found.append(root)
        else:
            for _, module in walk(root):
                drop_notes(module)
    return found


def _with_lazy_tensors(modules: list[nn.Module]) -> set[int]:
    """The ids of those that hold one, themselves or through a child."""
    parents = collections.defaultdict(list)
    for module in modules:
        for child in children_of(module).values():
            parents[id(child)].append(module)
    found: set[int] = set()
    todo = [held.module for held in registered(("", m) for m in modules) if is_lazy(held.tensor)]
    while todo:
        if id(module := todo.pop()) not in found:
            found.add(id(module))
            todo += parents[id(module)]
    return found


def _adopt_parameter(held: Holding, dtype: torch.dtype | None) -> None:
    parameter = held.tensor
    if is_dtensor(parameter):
        if dtype is not None and parameter.is_floating_point() and parameter.dtype != dtype:
            raise ValueError(
                f"{held.name} was sharded inside the block, before its cast to {dtype}. "
                "Use lazy=True, and shard after the block."
            )
        return
    manage(parameter)
    if bnb.is_4_bit(parameter):  # its dtype is only that in which the packed codes are stored
        return
    if dtype not in (None, parameter.dtype) and parameter.is_floating_point():
        with torch.no_grad():
            parameter.data = parameter.to(dtype)


def _kept_in_float32(roots: list[nn.Module], settings: dict[int, Settings]) -> set[int]:
    """The parameters that a `keep_fp32` covers, by their own name or through a module above."""
    kept: set[int] = set()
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
        kept.update(id(h.tensor) for h in covered if settings[id(h.module)].keep_fp32 is matches)
    return kept
