"""Save the state that a forward pass starts from, so that its recomputation starts from it too.

A `Snapshot` is taken before the forward pass, which runs under `watching`. Then `settle` frees the
copies that are not needed. The recomputation runs under `restored`, which undoes its effects
afterwards, so a KV cache grows only once and running statistics are updated only once.
"""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Generator, Tensor, nn

from paraminit import engines, tape
from paraminit._compat.torch_tensor import has_own_dispatch, is_plain, is_weight
from paraminit.recompute.attributes import Attributes
from paraminit.recompute.tensors import Earlier, rewound, watching_data
from paraminit.simulate.structure import copy_structure

Place = tuple[int, str]
"""The id of a module, and the key of one of its parameters."""
# batch_norm updates its running statistics without changing their version. So a buffer or argument
# that looks unchanged keeps its copy if it has at most this many elements, or is named like them.
SMALL = 2**14
# Marks an argument that is a tensor, which `checkpoint` saves and passes back itself.
_TENSOR_ARGUMENT = object()


class _Stream(NamedTuple):
    """The global random generator of Python or numpy. `checkpoint` restores torch's."""

    get: Callable[[], Any]
    set: Callable[[Any], None]

    def has_moved(self, state: tuple[Any, ...]) -> bool:
        pairs = zip(state, self.get(), strict=True)
        return any((a != b).any() if isinstance(a, np.ndarray) else a != b for a, b in pairs)


_STREAMS = (
    _Stream(random.getstate, random.setstate),
    _Stream(np.random.get_state, np.random.set_state),
)


class Snapshot:
    """A module's attributes, tensors and generators, and its arguments, before a call.

    Copying every weight for each call would be slow. So only the parameters in `written` are
    copied, or all of them if that is None.
    """

    def __init__(self, module: nn.Module, values: list[Any], written: set[Place] | None) -> None:
        self.module, self.attributes = module, Attributes(module)
        self.generators = {
            generator: generator.get_state() for generator in self.attributes.generators
        }
        self.streams = {stream: stream.get() for stream in _STREAMS}
        self.trained = [(p, p.requires_grad) for _, _, p in self.attributes.parameters if p.is_leaf]
        self.parameters = {
            (owner, key): Earlier(p, keep=written is None or (id(owner), key) in written)
            for owner, key, p in self.attributes.parameters
            if _has_own_values(p) and engines.owner_of(p) is engines.NONE
            if is_plain(p) or not has_own_dispatch(type(p))
        }
        self.state = [
            (owner, key, Earlier(tensor, keep=not tensor.requires_grad))
            for owner, key, tensor in self.attributes.tensors
            if _has_own_values(tensor)
        ]
        self.arguments: list[Earlier] = []
        # `checkpoint` saves the tensor arguments itself, through any outer saved-tensor hooks.
        memo: dict[int, Any] = {}
        self.values = [
            _TENSOR_ARGUMENT if isinstance(v, Tensor) else self._copy(v, memo) for v in values
        ]

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """Return the context for the forward pass, which notices writes through `.data`."""
        state = [earlier for _, _, earlier in self.state]
        return watching_data([*self.parameters.values(), *state, *self.arguments])

    def settle(self) -> set[Place]:
        """After the forward pass, free the unneeded copies. Return the parameters that it wrote."""
        for _, key, earlier in self.state:
            earlier.settle(keep=earlier.memory.numel() <= SMALL or key.startswith("running_"))
        for earlier in self.arguments:
            earlier.settle(keep=earlier.memory.numel() <= SMALL)
        for earlier in self.parameters.values():
            earlier.settle()
        self.streams = {s: state for s, state in self.streams.items() if s.has_moved(state)}
        return {(id(owner), key) for (owner, key), e in self.parameters.items() if e.is_written}

    def tensors(self) -> list[Tensor]:
        """Return the tensors that the snapshot keeps alive."""
        tracked = [earlier for _, _, earlier in self.state] + self.arguments
        copies = (earlier.copy for earlier in (*tracked, *self.parameters.values()))
        return [earlier.memory for earlier in tracked] + [
            copy for copy in copies if copy is not None
        ]

    @contextlib.contextmanager
    def restored(self, tensors: Iterable[Tensor]) -> Iterator[list[Any]]:
        """Restore the module during the `with` block, and yield the arguments as they were."""
        saved_tensors, memo = iter(tensors), dict[int, Any]()
        values = [
            next(saved_tensors)
            if value is _TENSOR_ARGUMENT
            else copy_structure(value, self._argument, memo)
            for value in self.values
        ]
        with contextlib.ExitStack() as undo:
            undo.enter_context(rewound(*self._changed_tensors()))
            undo.enter_context(self.attributes.restored())
            for parameter, flag in self.trained:
                if parameter.requires_grad != flag:
                    undo.callback(parameter.requires_grad_, not flag)
                    parameter.requires_grad_(flag)
            for generator, state in self.generators.items():
                undo.callback(generator.set_state, generator.get_state())
                generator.set_state(state)
            for stream, earlier in self.streams.items():
                undo.callback(stream.set, stream.get())
                stream.set(earlier)
            yield values

    def _changed_tensors(self) -> tuple[list[Earlier], list[Earlier]]:
        """Return the tensors whose values must be restored, and those whose `.data` must be.

        Raise if a tensor has changed and there is no copy of its earlier values.
        """
        copied, rebound = [], []
        parameters = ((*place, earlier) for place, earlier in self.parameters.items())
        for owner, key, earlier in (*parameters, *self.state):
            if earlier.copy is not None:
                copied.append(earlier)
            is_lost = earlier.copy is None and (earlier.is_written or earlier.has_changed())
            if not (is_lost or earlier.is_rebound()):
                continue
            if (
                not earlier.is_written
                and engines.is_taken_by_engine(owner)
                and is_weight(earlier.tensor)
            ):
                continue  # The engine has gathered the weight again.
            if is_lost:
                raise self._lost(owner, key, earlier)
            rebound.append(earlier)
        return copied, rebound

    def _lost(self, owner: nn.Module, key: str, earlier: Earlier) -> RuntimeError:
        """Return the error for a tensor that changed without a copy of its earlier values."""
        path = next((name for name, m in self.module.named_modules() if m is owner), "")
        name = ".".join(filter(None, (type(self.module).__name__, path, key)))
        if earlier.is_written:
            return RuntimeError(
                f"{name} was changed in place by a forward pass, for the first time, so it cannot "
                "be recomputed. Make it a buffer, or leave this module out of the target."
            )
        return RuntimeError(
            f"{name} was changed in place between the forward and the backward pass, so it cannot "
            "be recomputed. Change it after backward(), or leave this module out of the target."
        )

    def _copy(self, value: Any, memo: dict[int, Any]) -> Any:
        """Copy an argument's structure, with an `Earlier` in place of each tensor inside it."""

        def watch(item: Any) -> Any:
            if type(item) is Generator:
                self.generators[item] = item.get_state()
            if not isinstance(item, Tensor) or not _has_own_values(item):
                return item
            # A tuple of tensors is an input, such as rotary tables, and not state.
            keep = not (isinstance(value, tuple) or item.requires_grad)
            self.arguments.append(Earlier(item, keep))
            return self.arguments[-1]

        return copy_structure(value, watch, memo)

    def _argument(self, item: Any) -> Any:
        """Turn an `Earlier` from `_copy` back into a tensor with the earlier values."""
        if not isinstance(item, Earlier):
            return item
        if item.copy is not None:
            return item.copy.clone().requires_grad_(item.tensor.requires_grad)
        if item.is_written:
            raise RuntimeError(
                f"{type(self.module).__name__}.forward changed a tensor of shape "
                f"{tuple(item.tensor.shape)} inside one of its arguments in place, so it cannot be "
                "recomputed. Leave this module out of the target, or do not pass it that state."
            )
        return item.tensor


def _has_own_values(tensor: Tensor) -> bool:
    """Return whether `tensor` has values to save: it is neither lazy nor an inference tensor."""
    return not (nn.parameter.is_lazy(tensor) or tape.is_pending(tensor) or tensor.is_inference())
