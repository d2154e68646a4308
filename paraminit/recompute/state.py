"""The state that a forward pass changes, kept so that its recomputation starts from it too.

The recomputation works on copies, so a cache grows once and running statistics move once.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Generator, Tensor, nn

from paraminit._compat.torch_module import buffers_of
from paraminit._compat.torch_tensor import is_weight, version
from paraminit.recompute.structure import copy_structure

# Up to this size a copy is always kept: batch_norm's writes do not bump the version counter.
_SMALL = 2**14
_MISSING = object()


class _Earlier:
    """A tensor as it was before the forward pass."""

    __slots__ = ("copy", "lost", "tensor", "version")

    def __init__(self, tensor: Tensor, protect: bool) -> None:
        self.tensor, self.version, self.lost = tensor, version(tensor), False
        self.copy = tensor.clone() if protect and not tensor.requires_grad else None

    def settle(self) -> None:
        changed = version(self.tensor) != self.version
        if self.copy is None:
            self.lost = changed
        elif changed or self.copy.numel() <= _SMALL:
            self.tensor = self.copy
        else:
            self.copy = None

    def value(self, owner: nn.Module) -> Tensor:
        if self.lost:
            raise RuntimeError(
                f"{type(owner).__name__}.forward changed a tensor of shape "
                f"{tuple(self.tensor.shape)} inside one of its arguments in place, so it cannot be "
                "recomputed. Leave this module out of the target, or do not pass it that state."
            )
        return self.tensor if self.copy is None else self.copy.clone()


class Snapshot:
    """A module's buffers, tensor attributes and generators, and its arguments, before a call."""

    def __init__(self, module: nn.Module, values: list[Any]) -> None:
        self.module = module
        self.earlier: list[_Earlier] = []
        self.generators = {
            value: value.get_state()
            for part in module.modules()
            for value in vars(part).values()
            if type(value) is Generator
        }
        memo: dict[int, Any] = {}
        # Tensors that are arguments themselves are kept by `checkpoint`, through any outer hooks.
        self.values = [
            _MISSING if isinstance(value, Tensor) else self._copy(value, memo) for value in values
        ]
        self.attributes = [(vars(m), vars(m).copy()) for m in module.modules()]
        self.slots = [
            (buffers, name, self._copy(buffer, memo))
            for buffers in map(buffers_of, module.modules())
            for name, buffer in buffers.items()
        ]

    def settle(self) -> None:
        """After the forward pass, let go of what it did not change."""
        for earlier in self.earlier:
            earlier.settle()
        self.slots = [
            (buffers, name, old)
            for buffers, name, old in self.slots
            if old is None or old.copy is not None or old.tensor is not buffers.get(name)
        ]
        for now, before in self.attributes:
            for name, value in now.items():
                old = before.get(name, _MISSING)
                # FSDP1 hands out its weights as attributes, and looks after them itself.
                if old is not value and isinstance(value, Tensor) and not is_weight(value):
                    self.slots.append((now, name, _without_history(old)))
        self.attributes = []

    def tensors(self) -> list[Tensor]:
        """Those that the snapshot keeps alive."""
        attributes = [old for _, _, old in self.slots if isinstance(old, Tensor)]
        return attributes + [earlier.tensor for earlier in self.earlier]

    @contextmanager
    def restored(self, tensors: Iterable[Tensor]) -> Iterator[list[Any]]:
        """Put the module back as it was for a while, and give copies of the arguments."""
        given, memo = iter(tensors), dict[int, Any]()
        values = [
            next(given) if value is _MISSING else copy_structure(value, self._value, memo)
            for value in self.values
        ]
        present = [(where, name, where.get(name, _MISSING)) for where, name, _ in self.slots]
        states = {generator: generator.get_state() for generator in self.generators}
        try:
            _set_states(self.generators)
            for where, name, old in self.slots:
                _assign(where, name, copy_structure(old, self._value, memo))
            yield values
        finally:
            _set_states(states)
            for slot in present:
                _assign(*slot)

    def _copy(self, value: Any, memo: dict[int, Any]) -> Any:
        def watch(item: Any) -> Any:
            if type(item) is Generator:
                self.generators[item] = item.get_state()
            if not isinstance(item, Tensor):
                return item
            # A tuple of tensors is an input, such as rotary tables, and not state.
            self.earlier.append(_Earlier(item, protect=not isinstance(value, tuple)))
            return self.earlier[-1]

        return copy_structure(value, watch, memo)

    def _value(self, item: Any) -> Any:
        return item.value(self.module) if isinstance(item, _Earlier) else item


def _without_history(value: Any) -> Any:
    """A value from the last step would otherwise chain each step's graph to the one before."""
    if isinstance(value, Tensor) and value.grad_fn is not None:
        return value.detach().requires_grad_()
    return value


def _set_states(states: dict[Generator, Tensor]) -> None:
    for generator, state in states.items():
        generator.set_state(state)


def _assign(where: dict[str, Any], name: str, value: Any) -> None:
    if value is _MISSING:
        where.pop(name, None)
    else:
        where[name] = value
