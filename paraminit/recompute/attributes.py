"""The Python state of a module tree, kept so that it can be put back for a while.

That is each module's attributes and forward hooks, and what is in the lists, dicts, sets and plain
objects among them: PEFT's active adapter, a LoRA scale, a counter, the training mode.
"""

import contextlib
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from paraminit import engines
from paraminit._compat import torch_module
from paraminit._compat.torch_tensor import is_weight
from paraminit.simulate.structure import is_plain_object

# Enough for a dict of lists. It stops a walk into, say, a trainer that a module refers to.
_DEPTH = 2
_DICTS = (dict, OrderedDict, defaultdict)
_CONTAINERS = frozenset({*_DICTS, list, set, deque})
_LEAVES = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size})
_ABSENT = object()


class Attributes:
    """Also lists the `parameters`, other `tensors` and `generators` that it meets on the way."""

    def __init__(self, root: nn.Module) -> None:
        self.parameters: list[tuple[nn.Module, str, Tensor]] = []
        self.tensors: list[tuple[nn.Module, str, Tensor]] = []
        self.generators: list[torch.Generator] = []
        self._modules: list[tuple[nn.Module, type, dict[str, Any]]] = []
        self._containers: dict[int, tuple[Any, Any]] = {}
        modules, seen = [root], {id(root)}
        for module in modules:
            if isinstance(module, torch.jit.ScriptModule):  # whose other state is not Python's
                self.tensors += [(module, *each) for each in module.named_buffers(recurse=False)]
            else:
                self._note_module(module)
            for child in torch_module.children_of(module).values():
                if child is not None and id(child) not in seen:
                    seen.add(id(child))
                    modules.append(child)

    def _note_module(self, module: nn.Module) -> None:
        state = vars(module)
        saved = state.copy()
        self._modules.append((module, type(module), saved))
        for name in torch_module.FORWARD_TABLES:
            table = state[name]
            self._containers[id(table)] = table, _contents(table) if table else ()
        if parameters := torch_module.parameters_of(module):
            items = torch_module.parameter_items(module)
            self.parameters += [(module, key, p) for key, p in items if p is not None]
            if not engines.is_managed(module):  # an engine swaps them as it gathers
                self._containers[id(parameters)] = parameters, _contents(parameters)
        for key, buffer in torch_module.buffers_of(module).items():
            self._note(module, key, buffer, 0)
        for key in state.keys() - torch_module.STOCK_ATTRIBUTES:
            if type(value := state[key]) not in _LEAVES and not _is_an_engines(module, key, value):
                saved[key] = self._note(module, key, value, _DEPTH)

    def _note(self, module: nn.Module, key: str, value: Any, depth: int) -> Any:
        """Returns what to keep in place of `value`."""
        kind: Any = type(value)
        if isinstance(value, Tensor):
            if value.grad_fn is not None:
                # A value from the last step would chain each step's graph to the one before.
                return value.detach().requires_grad_()
            self.tensors.append((module, key, value))
        elif kind is torch.Generator:
            self.generators.append(value)
        elif kind is tuple:
            for item in value:
                if type(item) not in _LEAVES:
                    self._note(module, key, item, depth)
        elif depth and kind in _CONTAINERS:
            if id(value) not in self._containers:
                contents = _contents(value)
                self._containers[id(value)] = value, contents
                for n, item in enumerate(contents):
                    if type(item) not in _LEAVES:
                        contents[n] = self._note(module, key, item, depth - 1)
        elif depth == _DEPTH and is_plain_object(kind) and hasattr(value, "__dict__"):
            self._note(module, key, vars(value), 1)
        return value

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        modules = [(module, saved) for module, cls, saved in self._modules if type(module) is cls]
        # A lazy layer has changed its class, and its hooks would no longer work.
        changed = (module for module, cls, _ in self._modules if type(module) is not cls)
        skipped = {id(value) for module in changed for value in vars(module).values()}
        containers = [pair for key, pair in self._containers.items() if key not in skipped]
        present = [(each, _contents(each) if each else ()) for each, _ in containers]
        states = [(module, vars(module).copy()) for module, _ in modules]
        try:
            _put_all(containers, modules)
            yield
        finally:
            _put_all(present, states)


def _put_all(containers: list[Any], modules: list[tuple[nn.Module, dict[str, Any]]]) -> None:
    for container, contents in containers:
        if container or contents:
            _put(container, contents)
    for module, state in modules:
        _put_attributes(module, state)


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if type(container) in _DICTS else [*container]


def _are_same(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _put(container: Any, contents: Any) -> None:
    if _are_same(_contents(container), contents):
        return
    container.clear()
    if type(container) in _DICTS:
        half = len(contents) // 2
        container.update(zip(contents[:half], contents[half:], strict=True))
    else:
        (container.update if type(container) is set else container.extend)(contents)


def _put_attributes(module: nn.Module, wanted: dict[str, Any]) -> None:
    state = vars(module)
    if _are_same(state.values(), wanted.values()) and state.keys() == wanted.keys():
        return
    for key in state.keys() | wanted.keys():
        now, value = state.get(key, _ABSENT), wanted.get(key, _ABSENT)
        if now is not value and not any(_is_an_engines(module, key, v) for v in (now, value)):
            if value is _ABSENT:
                del state[key]
            else:
                state[key] = value


def _is_an_engines(module: nn.Module, key: str, value: Any) -> bool:
    """FSDP1 hands out its weights as attributes, and DeepSpeed counts passes in some."""
    if isinstance(value, Tensor) and engines.is_managed(module):
        return is_weight(value)
    return engines.is_engine_attribute(key)
