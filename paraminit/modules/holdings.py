"""Every tensor that a model holds, registered or not."""

import enum
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from paraminit._compat import torch_module
from paraminit._compat.torch_module import buffers_of, children_of, parameters_of

_HOLDERS = (torch.Tensor, list, tuple, dict)


class TensorKind(enum.Enum):
    PARAMETER = "parameter"
    BUFFER = "buffer"
    ATTRIBUTE = "attribute"


class Holding(NamedTuple):
    """One place where a module holds a tensor."""

    name: str
    module: nn.Module
    key: str
    kind: TensorKind
    tensor: torch.Tensor


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def walk(
    root: nn.Module,
    every_name: bool = False,
    unwrap: Callable[[nn.Module], nn.Module] | None = None,
) -> Iterator[tuple[str, nn.Module]]:
    """Like `named_modules`, but for any depth, and for modules that override or cannot hash."""
    seen: set[int] = set()
    todo: list[tuple[str, nn.Module, tuple[int, ...]]] = [("", root, ())]
    while todo:
        name, module, path = todo.pop()
        module = unwrap(module) if unwrap else module
        if id(module) in (path if every_name else seen):
            continue
        seen.add(id(module))
        yield name, module
        path = (*path, id(module)) if every_name else ()
        children = reversed(children_of(module).items())
        todo += [(join(name, key), child, path) for key, child in children if child is not None]


def roots_of(modules: list[nn.Module]) -> list[nn.Module]:
    """A set of the modules from which all the others can be reached."""
    inner = {id(child) for module in modules for child in children_of(module).values()}
    roots = [module for module in modules if id(module) not in inner]
    reached = {id(module) for root in roots for _, module in walk(root)}
    for module in reversed(modules):
        if id(module) not in reached:  # it is part of a cycle, or its parent is not among these
            roots.append(module)
            reached.update(id(inside) for _, inside in walk(module))
    return roots


def holder_of(tensors: dict[str, torch.Tensor]) -> nn.Module:
    """A module that has just these tensors, under these full names."""
    holder = nn.Module()
    buffers_of(holder).update(tensors)
    return holder


def registered(modules: Iterable[tuple[str, nn.Module]]) -> Iterator[Holding]:
    for prefix, module in modules:
        for kind, tensors in (
            (TensorKind.PARAMETER, parameters_of(module)),
            (TensorKind.BUFFER, buffers_of(module)),
        ):
            for key, tensor in tensors.items():
                if tensor is not None:
                    yield Holding(join(prefix, key), module, key, kind, tensor)


def unregistered(modules: Iterable[tuple[str, nn.Module]]) -> Iterator[Holding]:
    """Tensors in plain attributes, and in lists, tuples and dicts there."""
    for prefix, module in modules:
        own = [
            item for item in vars(module).items() if item[0] not in torch_module.STOCK_ATTRIBUTES
        ]
        for attribute, value in own:
            if isinstance(value, _HOLDERS):
                for key, tensor in _tensors(attribute, value, set()):
                    yield Holding(join(prefix, key), module, key, TensorKind.ATTRIBUTE, tensor)


def _tensors(key: str, value: Any, seen: set[int]) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield key, value
    elif id(value) not in seen:
        seen.add(id(value))
        for index, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, _HOLDERS):
                yield from _tensors(f"{key}.{index}", item, seen)
