"""Engines say which part of each tensor this rank holds. This is their table."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

import torch
from torch import nn

from paraminit._compat.torch_module import parameter_items
from paraminit.engines.deepspeed.engine import DeepSpeed
from paraminit.engines.fsdp1.engine import Fsdp1
from paraminit.engines.fsdp2.engine import Fsdp2
from paraminit.engines.interface import Cut, Engine, WholeTensor
from paraminit.engines.replicated import Ddp, NoEngine
from paraminit.modules.matcher import unwrap
from paraminit.weights.affine import Regions

NONE = NoEngine()
ENGINES: list[Engine] = [Fsdp2(), Fsdp1(), Ddp(), DeepSpeed(), NONE]


def named(name: str) -> Engine:
    return next(engine for engine in ENGINES if engine.name == name)


def owner_of(tensor: torch.Tensor) -> Engine:
    """The engine that has split `tensor`, or `NONE`."""
    return next((engine for engine in ENGINES if engine.owns(tensor)), NONE)


def maker_of(module: nn.Module) -> Engine:
    """The engine whose wrapper `module` is, or `NONE`."""
    return next((engine for engine in ENGINES if engine.is_wrapper(module)), NONE)


def whole_shape(tensor: torch.Tensor) -> torch.Size:
    return owner_of(tensor).whole_shape(tensor)


def whole_tensor(tensor: torch.Tensor) -> WholeTensor:
    local_shard = functools.partial(owner_of(tensor).local_shard, tensor)
    return WholeTensor(id(tensor), whole_shape(tensor), tensor, local_shard)


def whole_parameters(model: nn.Module) -> dict[nn.Module, dict[str, WholeTensor | None]]:
    """Each module's parameters by key, also where an engine has taken them off it."""
    added = {key for engine in ENGINES for key in engine.added_parameters}
    found = {
        module: {
            key: None if p is None else whole_tensor(p)
            for key, p in parameter_items(module)
            if key not in added
        }
        for module in model.modules()
    }
    for wrapper in found:
        for module, key, parameter in maker_of(wrapper).taken_by(wrapper):
            found[module][key] = parameter
    return found


class Unmodified:
    """The model with the names, shapes and modules that it had before an engine changed them.

    Making one communicates nothing, and raises for a layout that is not known. Inside `shown()`,
    the model itself has those names. Each tensor that is split there is an empty handle, which
    `whole_tensor` and `owner_of` know, also after the block. The model cannot run in the block.
    """

    def __init__(self, model: nn.Module) -> None:
        self._tables = [table for engine in ENGINES for table in engine.unmodified(model)]

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for module, attribute, entries in self._tables:
                undo.callback(vars(module).__setitem__, attribute, vars(module)[attribute])
                vars(module)[attribute] = entries
            yield


def cuts_of(tensor: torch.Tensor) -> list[Cut]:
    """The live tensors behind a tensor of the unmodified model. Most are their own."""
    cuts = owner_of(tensor).cuts(tensor)
    return [Cut(tensor, Regions.everything(whole_shape(tensor)))] if cuts is None else cuts


def declared_replicas(model: nn.Module) -> dict[Hashable, list[tuple[int, ...]]]:
    """By a tensor's `identity`, each set of ranks that an engine or a mesh keeps it equal on."""
    found = defaultdict(list)
    for engine in ENGINES:
        for identity, ranks in engine.replicas_in(model):
            found[identity].append(tuple(ranks))
    return dict(found)


def inner_model(model: nn.Module) -> nn.Module:
    """The model inside DDP or a DeepSpeed engine, so that names do not depend on either."""
    module = unwrap("", model)[1]
    for engine in ENGINES:
        if (inner := engine.unwrap(module)) is not None:
            return inner_model(inner)
    return model


def without_wrappers(module: nn.Module) -> nn.Module:
    return unwrap("", inner_model(module))[1]


def reshard(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        maker_of(module).reshard(module)


def forget(module: nn.Module) -> None:
    for engine in ENGINES:
        engine.forget(module)


def is_engine_code(thing: object) -> bool:
    """Whether a class or a function is defined by an engine."""
    origin = getattr(thing, "__module__", None) or ""
    return any(origin.startswith(engine.packages) for engine in ENGINES)


def is_engine_hook(hook: object) -> bool:
    return is_engine_code(getattr(hook, "func", hook))


def is_engine_attribute(name: str) -> bool:
    return any(name.startswith(engine.added_attributes) for engine in ENGINES)


def is_managed(module: nn.Module) -> bool:
    return any(engine.managing_call(module) for engine in ENGINES)
