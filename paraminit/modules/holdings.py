"""Walk a module tree and list its tensors, whether they are registered or plain attributes."""

import enum
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from paraminit._compat import torch_module
from paraminit._compat.torch_module import buffers_of, children_of, parameters_of

_MAY_CONTAIN_TENSORS = (torch.Tensor, list, tuple, dict)


class TensorKind(enum.Enum):
    """How a module refers to a tensor."""

    PARAMETER = "parameter"
    BUFFER = "buffer"
    ATTRIBUTE = "attribute"


class Holding(NamedTuple):
    """One place where a module refers to a tensor. A tied tensor has several.

    `name` is the dotted name from the root, and `key` is the name within `module`.
    """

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
    """Yield modules as `named_modules` does, at any depth, even if they override it or cannot hash.

    With `every_name`, a shared module comes once under each of its names. `unwrap` replaces each
    module before it is visited.
    """
    seen: set[int] = set()
    stack: list[tuple[str, nn.Module, tuple[int, ...]]] = [("", root, ())]
    while stack:
        name, module, path = stack.pop()
        module = unwrap(module) if unwrap else module
        if id(module) in (path if every_name else seen):
            continue
        seen.add(id(module))
        yield name, module
        path = (*path, id(module)) if every_name else ()
        children = reversed(children_of(module).items())
        stack += [(join(name, key), child, path) for key, child in children if child is not None]


def roots_of(modules: list[nn.Module]) -> list[nn.Module]:
    """Return a subset of `modules` from which all the others can be reached."""
    inner = {id(child) for module in modules for child in children_of(module).values()}
    roots = [module for module in modules if id(module) not in inner]
    reached = {id(module) for root in roots for _, module in walk(root)}
    for module in reversed(modules):
        if id(module) not in reached:  # it is part of a cycle, or its parent is not among these
            roots.append(module)
            reached.update(id(inside) for _, inside in walk(module))
    return roots


def holder_of(tensors: dict[str, torch.Tensor]) -> nn.Module:
    """Return a new module whose only buffers are `tensors`, under their full dotted names."""
    holder = nn.Module()
    buffers_of(holder).update(tensors)
    return holder


def registered(modules: Iterable[tuple[str, nn.Module]]) -> Iterator[Holding]:
    """Yield the parameters and buffers of the named `modules`, but not of their children."""
    for prefix, module in modules:
        for kind, tensors in (
            (TensorKind.PARAMETER, parameters_of(module)),
            (TensorKind.BUFFER, buffers_of(module)),
        ):
            for key, tensor in tensors.items():
                if tensor is not None:
                    yield Holding(join(prefix, key), module, key, kind, tensor)


def unregistered(modules: Iterable[tuple[str, nn.Module]]) -> Iterator[Holding]:
    """Yield the tensors in the modules' plain attributes, also inside lists, tuples and dicts."""
    for prefix, module in modules:
        attributes = [
            item for item in vars(module).items() if item[0] not in torch_module.STOCK_ATTRIBUTES
        ]
        for attribute, value in attributes:
            if isinstance(value, _MAY_CONTAIN_TENSORS):
                for key, tensor in _tensors(attribute, value, set()):
                    yield Holding(join(prefix, key), module, key, TensorKind.ATTRIBUTE, tensor)


def _tensors(key: str, value: Any, seen: set[int]) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each tensor in a nested container, with its dotted path from `key`."""
    if isinstance(value, torch.Tensor):
        yield key, value
    elif id(value) not in seen:
        seen.add(id(value))
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for index, item in items:
            if isinstance(item, _MAY_CONTAIN_TENSORS):
                yield from _tensors(f"{key}.{index}", item, seen)
