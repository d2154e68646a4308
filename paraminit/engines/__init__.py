"""The engines, which spread a model over ranks and say which shard of each tensor a rank holds.

Read interface.py first: it defines `Engine`, which FSDP2, FSDP1, DDP and DeepSpeed implement. This
file has the table of engines, and functions that put a question to whichever engine applies.

A "whole" tensor is the tensor as the model's code sees it, before sharding. A "unit" is a module
whose parameters FSDP gathers together. The "unmodified" model has the names and shapes that the
user built, while the "live" model is what an engine has made of it. A "handle" is an empty tensor
that stands for a whole tensor in the unmodified model.
"""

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
    """Return the engine with this value of `sharding.engine`."""
    return next(engine for engine in ENGINES if engine.name == name)


def owner_of(tensor: torch.Tensor) -> Engine:
    """Return the engine that has sharded `tensor`, or `NONE`."""
    return next((engine for engine in ENGINES if engine.owns(tensor)), NONE)


def engine_of_wrapper(module: nn.Module) -> Engine:
    """Return the engine whose wrapper `module` is, or `NONE`."""
    return next((engine for engine in ENGINES if engine.is_wrapper(module)), NONE)


def whole_shape(tensor: torch.Tensor) -> torch.Size:
    """Return the shape that `tensor` had before it was sharded."""
    return owner_of(tensor).whole_shape(tensor)


def whole_tensor(tensor: torch.Tensor) -> WholeTensor:
    """Return a `WholeTensor` for `tensor`, whether or not it is sharded."""
    local_shard = functools.partial(owner_of(tensor).local_shard, tensor)
    return WholeTensor(id(tensor), whole_shape(tensor), tensor, local_shard)


def whole_parameters(model: nn.Module) -> dict[nn.Module, dict[str, WholeTensor | None]]:
    """Return each module's parameters by key, including those that an engine has taken off it."""
    added = {key for engine in ENGINES for key in engine.added_parameters}
    by_module = {
        module: {
            key: None if p is None else whole_tensor(p)
            for key, p in parameter_items(module)
            if key not in added
        }
        for module in model.modules()
    }
    for wrapper in by_module:
        for module, key, parameter in engine_of_wrapper(wrapper).taken_by(wrapper):
            by_module[module][key] = parameter
    return by_module


class Unmodified:
    """The model with the names, shapes and modules that it had before an engine changed them.

    The constructor communicates nothing, and raises for a layout that is not known.
    """

    def __init__(self, model: nn.Module) -> None:
        self._tables = [table for engine in ENGINES for table in engine.unmodified(model)]

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """Give the model itself its unmodified names and shapes for a `with` block.

        Each tensor that is split appears as an empty handle, which `whole_tensor` and `owner_of`
        understand, even after the block. The model cannot run inside the block.
        """
        with contextlib.ExitStack() as undo:
            for module, attribute, entries in self._tables:
                undo.callback(vars(module).__setitem__, attribute, vars(module)[attribute])
                vars(module)[attribute] = entries
            yield


def cuts_of(tensor: torch.Tensor) -> list[Cut]:
    """Return the live tensors that contain this rank's parts of a tensor of the unmodified model.

    If tensor or expert parallelism under DeepSpeed has not split `tensor`, the only cut is `tensor`
    itself.
    """
    cuts = owner_of(tensor).cuts(tensor)
    return [Cut(tensor, Regions.everything(whole_shape(tensor)))] if cuts is None else cuts


def declared_replicas(model: nn.Module) -> dict[Hashable, list[tuple[int, ...]]]:
    """Return, by a tensor's `identity`, each set of ranks on which an engine keeps it equal."""
    replicas = defaultdict(list)
    for engine in ENGINES:
        for identity, ranks in engine.replicas_in(model):
            replicas[identity].append(tuple(ranks))
    return dict(replicas)


def inner_model(model: nn.Module) -> nn.Module:
    """Return the model inside DDP or a DeepSpeed engine, so that names do not depend on either."""
    module = unwrap("", model)[1]
    for engine in ENGINES:
        if (inner := engine.unwrap(module)) is not None:
            return inner_model(inner)
    return model


def without_wrappers(module: nn.Module) -> nn.Module:
    """Return the model inside all wrappers, including FSDP1's and `torch.compile`'s."""
    return unwrap("", inner_model(module))[1]


def reshard(modules: Iterable[nn.Module]) -> None:
    """Free any parameters that a forward pass has left gathered in `modules`."""
    for module in modules:
        engine_of_wrapper(module).reshard(module)


def forget(module: nn.Module) -> None:
    """Drop the state that any engine keeps about `module` outside the module itself."""
    for engine in ENGINES:
        engine.forget(module)


def is_engine_code(thing: object) -> bool:
    """Return whether a class or a function is defined in an engine's library."""
    origin = getattr(thing, "__module__", None) or ""
    return any(origin.startswith(engine.packages) for engine in ENGINES)


def is_engine_hook(hook: object) -> bool:
    """Return whether `hook`, or the function inside a `partial`, comes from an engine's library."""
    return is_engine_code(getattr(hook, "func", hook))


def is_engine_attribute(name: str) -> bool:
    """Return whether an engine adds attributes with this name to modules."""
    return any(name.startswith(engine.added_attributes) for engine in ENGINES)


def is_taken_by_engine(module: nn.Module) -> bool:
    """Return whether an engine has taken `module`, so that its parameters cannot be replaced."""
    return any(engine.managing_call(module) for engine in ENGINES)
