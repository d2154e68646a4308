"""Speed up a trace: run only one of several equal transformer blocks, and copy its events.

Two blocks are equal if they have the same modules, settings and input shapes, and so do the blocks
just before them. A skipped block returns the previous block's output. The last block of a stack is
always traced, since the backward pass enters it from elsewhere. If skipping turns out to be unsafe,
`IrregularError` makes the estimator trace all blocks.
"""

import re
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple, NoReturn

from torch import Tensor, nn

from paraminit._compat import torch_module
from paraminit._compat.torch_ops import tensors_in_tree, tree_leaves, tree_map_only
from paraminit.planner.inventory import Inventory
from paraminit.planner.timeline import Event, Kind, changes, levels
from paraminit.simulate.meter import Meter

# Comparisons ignore two things: a block's own number, with which it finds its place in a cache, and
# the numbers in dotted names, which adapters keep.
_NUMBER = re.compile(r"(layer|block)_?(id|idx|index|number|num)$")
_NUMBER_IN_A_NAME = re.compile(r"\.\d+(?=\.|$)")


class IrregularError(Exception):
    """Skipping blocks changed more than their own events, so all blocks must be traced."""


class _HiddenNumber:
    """Replaces a block's own number, and raises when it is used.

    A block that uses its number may behave differently from blocks that look equal to it.
    """

    def _refuse(self, *_: Any) -> NoReturn:
        raise IrregularError

    # Refuse the operations that every object supports. Arithmetic and indexing fail anyway.
    __bool__ = __eq__ = __hash__ = __str__ = _refuse


class _Last(NamedTuple):
    """The block that has just ended."""

    kind: Hashable
    output: Any
    """The block's output, with weak references for tensors so that their lifetimes do not change.
    """
    live_bytes: int


class EqualBlocks:
    """Skips repeated blocks in one trace of `twin`. It implements `timeline.Shortcut`."""

    def __init__(self, twin: nn.Module, inventory: Inventory) -> None:
        owner_counts = Counter(place for direct in inventory.own.values() for place in direct)
        stacks = {name.rpartition(".")[0]: name for name in inventory.blocks}
        self._always_traced = set(stacks.values())
        self._subjects: dict[str, list[Any]] = {}
        """For each block, the module names and weight places that its events can have as subject.
        """
        self._structures: dict[str, Hashable] = {}
        for name in inventory.blocks:
            modules = dict(twin.get_submodule(name).named_modules(prefix=name))
            places = [place for inner in modules for place in inventory.own.get(inner, ())]
            is_tied = any(owner_counts[place] > 1 for place in places)
            self._subjects[name] = [*modules, *places]
            for module in modules.values():
                vars(module).update(dict.fromkeys(_numbers(vars(module)), _HiddenNumber()))
            settings = tuple(_settings(module) for module in modules.values())
            self._structures[name] = name if is_tied else settings
            vars(modules[name])["forward"] = partial(self._forward, name, modules[name].forward)
        self._last: _Last | None = None
        self._kinds: dict[str, Hashable] = {}
        self._traced: dict[Hashable, str] = {}
        self._copies: dict[str, str] = {}
        """Maps each skipped block to the traced block whose events it gets."""

    def skips(self, name: str, inputs: Any, meter: Meter) -> bool:
        if name not in self._structures:
            return False
        if name in self._kinds:  # a recomputation, or a second call
            if name in self._copies:
                raise IrregularError
            return False
        kind = self._kinds[name] = self._structures[name], _form(inputs)
        last = self._last
        if last is None or name in self._always_traced or meter.bytes > last.live_bytes:
            return False
        input_ids = {id(tensor) for tensor in tensors_in_tree(inputs)}
        if not all(id(tensor) in input_ids for tensor in _tensors_of(last.output)):
            return False
        if (original := self._traced.setdefault((last.kind, kind), name)) != name:
            self._copies[name] = original
        return name in self._copies

    def has_run(self, name: str, output: Any, meter: Meter) -> bool:
        if name in self._structures:
            is_first = self._last is None
            weak = tree_map_only(Tensor, weakref.ref, output)
            self._last = _Last((self._kinds[name], is_first), weak, meter.bytes)
        return name not in self._copies

    def _forward(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if name not in self._copies:
            return forward(*args, **kwargs)
        assert self._last is not None
        return tree_map_only(weakref.ref, lambda tensor: tensor(), self._last.output)

    def completed(self, events: list[Event]) -> list[Event]:
        steps = changes(events)
        turn = next(place for place, step in enumerate(steps) if step.kind is Kind.TURN)
        forward = self._with_copies(steps[:turn])
        backward = self._with_copies(steps[turn:][::-1])[::-1]
        whole = levels([*forward, *backward])
        # The totals differ if, say, a cache outlives the blocks' graphs.
        if whole[-1].allocated != events[-1].allocated:
            raise IrregularError
        return whole

    def _with_copies(self, steps: list[Event]) -> list[Event]:
        """Return `steps` with the skipped blocks' events put before the next traced block's."""
        order = list(self._kinds)
        blocks = {subject: name for name in order for subject in self._subjects[name]}
        steps_of: dict[str, list[Event]] = {name: [] for name in order}
        for step in steps:
            if step.subject in blocks:
                steps_of[blocks[step.subject]].append(step)
        before: dict[str, list[Event]] = {}
        waiting: list[Event] = []
        for name in order:
            if (original := self._copies.get(name)) is None:
                before[name], waiting = waiting, []
                continue
            renamed = dict(zip(self._subjects[original], self._subjects[name], strict=True))
            waiting += [step._replace(subject=renamed[step.subject]) for step in steps_of[original]]
        result = []
        for step in steps:
            result += [*before.pop(blocks.get(step.subject, ""), ()), step]
        if waiting or any(before.values()):
            raise IrregularError
        return result


def _tensors_of(weak: Any) -> list[Tensor | None]:
    return [leaf() for leaf in tree_leaves(weak) if isinstance(leaf, weakref.ref)]


def _numbers(state: dict[str, Any]) -> list[str]:
    """Return the names of the attributes that look like a block's own number."""
    return [key for key, value in state.items() if type(value) is int and _NUMBER.search(key)]


def _settings(module: nn.Module) -> Any:
    """Return a key for the module's own state, as far as it can affect what forward allocates."""
    state = dict(vars(module))
    hooks = [len(state.pop(table)) for table in torch_module.HOOK_TABLES]
    for table in torch_module.STOCK_ATTRIBUTES - {"training", *torch_module.TENSOR_TABLES}:
        state.pop(table, None)
    mode = getattr(state.get("forward"), "mode", None)
    return type(module), *hooks, mode, _form(state)


def _form(value: Any) -> Any:
    """Return a hashable summary of `value`: scalars, tensors' shapes, and other objects' types."""
    if isinstance(value, str):
        return _NUMBER_IN_A_NAME.sub("", value)
    if value is None or isinstance(value, bool | int | float):
        return value
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.requires_grad
    if isinstance(value, dict):
        return tuple((key, _form(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(_form(item) for item in value)
    return type(value)
