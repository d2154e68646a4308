"""Save the Python state of a module tree, and restore it for the length of a recomputation.

The state is each module's attributes and forward hooks, and the contents of the lists, dicts, sets
and plain objects among them: PEFT's active adapter, a LoRA scale, a counter, the training mode.
Only references are saved, and containers are refilled in place, so aliases stay valid. The values
of tensors are left to tensors.py.
"""

import contextlib
from collections import ChainMap, UserDict, UserList
from collections.abc import Iterator
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from paraminit import engines
from paraminit._compat import torch_module
from paraminit._compat.torch_tensor import is_weight
from paraminit.simulate.structure import builtin_base, is_plain_object

# How far nested containers are followed. It keeps a linked list within Python's recursion limit.
_DEPTH = 32
_LEAVES = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size})
_ABSENT = object()


class Attributes:
    """The saved attributes of `root` and its submodules.

    It also lists the `parameters`, other `tensors` and `generators` that it finds. Each tensor is
    listed with its module and its key there.
    """

    def __init__(self, root: nn.Module) -> None:
        self.parameters: list[tuple[nn.Module, str, Tensor]] = []
        self.tensors: list[tuple[nn.Module, str, Tensor]] = []
        self.generators: list[torch.Generator] = []
        self._modules: list[tuple[nn.Module, type, dict[str, Any]]] = []
        self._containers: dict[int, tuple[Any, Any]] = {}
        modules, seen = [root], {id(root)}
        for module in modules:
            if isinstance(module, torch.jit.ScriptModule):  # Its other state is not in Python.
                buffers = module.named_buffers(recurse=False)
                self.tensors += [(module, key, buffer) for key, buffer in buffers]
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
            # An engine swaps its parameters as it gathers.
            if not engines.is_taken_by_engine(module):
                self._containers[id(parameters)] = parameters, _contents(parameters)
        for key, buffer in torch_module.buffers_of(module).items():
            self._note(module, key, buffer)
        for key in state.keys() - torch_module.STOCK_ATTRIBUTES:
            if type(value := state[key]) not in _LEAVES and not _belongs_to_engine(
                module, key, value
            ):
                saved[key] = self._note(module, key, value)

    def _note(self, module: nn.Module, key: str, value: Any, depth: int = _DEPTH) -> Any:
        """Record the tensors, generators and containers in `value`. Return what to save for it.

        Of a plain object, only the attributes are saved: it may be the module's trainer, with a
        whole dataset in it.
        """
        kind: Any = type(value)
        if isinstance(value, Tensor):
            if value.grad_fn is not None:
                # Detach an activation left over from the last step. Saving it with its graph would
                # keep the graphs of all earlier steps alive.
                return value.detach().requires_grad_()
            self.tensors.append((module, key, value))
        elif kind is torch.Generator:
            self.generators.append(value)
        elif isinstance(value, tuple):
            for item in value:
                if type(item) not in _LEAVES:
                    self._note(module, key, item, depth)
            self._note_own_attributes(module, key, value, depth)
        elif depth and builtin_base(kind):
            self._note_container(module, key, value, depth - 1)
            self._note_own_attributes(module, key, value, depth)
        elif depth and is_plain_object(kind) and hasattr(value, "__dict__"):
            is_container = issubclass(kind, ChainMap | UserDict | UserList)
            self._note_container(module, key, vars(value), depth if is_container else 0)
        return value

    def _note_own_attributes(self, module: nn.Module, key: str, value: Any, depth: int) -> None:
        """Record the attributes that a subclass of a container has beside its items."""
        if depth and type(value).__dictoffset__:
            self._note_container(module, key, vars(value), depth - 1)

    def _note_container(self, module: nn.Module, key: str, container: Any, depth: int) -> None:
        if id(container) in self._containers:
            return
        contents = _contents(container)
        self._containers[id(container)] = container, contents
        for n, item in enumerate(contents):
            if type(item) not in _LEAVES:
                contents[n] = self._note(module, key, item, depth)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Put the saved state back during the `with` block, and the present state afterwards."""
        modules = [(module, saved) for module, cls, saved in self._modules if type(module) is cls]
        # Skip modules that have changed class, as `nn.LazyLinear` does in its first forward. Their
        # old hooks would no longer work.
        changed = (module for module, cls, _ in self._modules if type(module) is not cls)
        skipped = {id(value) for module in changed for value in vars(module).values()}
        containers = [pair for key, pair in self._containers.items() if key not in skipped]
        present = [
            (container, _contents(container) if container else ()) for container, _ in containers
        ]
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
    """Return a container's items as a list. For a dict, that is all keys and then all values."""
    base = builtin_base(container.__class__)
    if isinstance(container, dict):
        return [*base.keys(container), *base.values(container)]
    return [*base.__iter__(container)]


def _are_same(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _put(container: Any, contents: Any) -> None:
    """Refill `container` in place from the result of `_contents`, unless nothing has changed."""
    if _are_same(_contents(container), contents):
        return
    base = builtin_base(container.__class__)
    base.clear(container)
    if isinstance(container, dict):
        half = len(contents) // 2
        for key, value in zip(contents[:half], contents[half:], strict=True):
            base.__setitem__(container, key, value)
    elif base is set:
        base.update(container, contents)
    else:
        base.extend(container, contents)


def _put_attributes(module: nn.Module, wanted: dict[str, Any]) -> None:
    """Make the module's attributes equal `wanted`, except for those that an engine manages."""
    state = vars(module)
    if _are_same(state.values(), wanted.values()) and state.keys() == wanted.keys():
        return
    for key in state.keys() | wanted.keys():
        now, value = state.get(key, _ABSENT), wanted.get(key, _ABSENT)
        if now is not value and not any(_belongs_to_engine(module, key, v) for v in (now, value)):
            if value is _ABSENT:
                del state[key]
            else:
                state[key] = value


def _belongs_to_engine(module: nn.Module, key: str, value: Any) -> bool:
    """Return whether an engine manages this attribute, so that it must not be restored.

    FSDP1 exposes its weights as plain attributes, and DeepSpeed counts passes in attributes.
    """
    if isinstance(value, Tensor) and engines.is_taken_by_engine(module):
        return is_weight(value)
    return engines.is_engine_attribute(key)
