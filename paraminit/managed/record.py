"""The `Record` that `InitContext` attaches to each module, and the methods that it adds.

The module's class is not changed. `patch` puts the record and some of its bound methods into the
instance's `__dict__`, where they hide the class's `parameters()`, `__reduce_ex__` and so on.
`unpatch` removes them again.
"""

import contextlib
import copy
import re
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from paraminit import tape
from paraminit._compat import frames, zero
from paraminit._compat.torch_module import (
    REPLICATE,
    children_of,
    parameter_items,
    parameters_of,
    with_parameters,
)
from paraminit.managed.binding import on_the_host
from paraminit.managed.laziness import is_lazy, refuse_stock_wrappers, unguard
from paraminit.managed.parameter import ManagedParameter
from paraminit.modules.holdings import join, unregistered, walk
from paraminit.ranks.devices import CPU
from paraminit.tape.provenance import sources_in
from paraminit.weights.identity import identify

NamedParameters = Iterator[tuple[str, nn.Parameter]]
_RECORD = "_paraminit"
_LISTINGS = ("parameters", "named_parameters", "managed_parameters", "managed_named_parameters")
# Each method that a module gets, and its name in `Record`.
_METHODS = {name: name for name in _LISTINGS} | {
    "__reduce_ex__": "reduce_module",
    REPLICATE: "replicate_module",
}
# This method is patched only on a model that is bound for an accelerator.
_RESIZE = "resize_token_embeddings"
_ALL_METHODS = _METHODS | {_RESIZE: _RESIZE}
_FILTERS = ("trainable", "lazy", "pattern", "unregistered")


class Record:
    """The state that `InitContext` keeps for one module, and the module's patched methods.

    A strong reference to the module would form a cycle, so only the garbage collector could free
    its memory. A weak reference alone would fail in `Model().parameters()`, where the module dies
    before the call. So the record also refers to the module's `__dict__`, and removes itself from
    that dict when the module dies.
    """

    def __init__(self, module: nn.Module, state: dict[str, Any] | None = None) -> None:
        self._state = state = vars(module) if state is None else state
        self._class = type(module)
        is_exiting = sys.is_finalizing  # by then this file's globals may be gone
        self._module = weakref.ref(module, lambda _: None if is_exiting() else _remove_from(state))
        # The keys of the module's parameters that were made in the `InitContext` block.
        self.managed: tuple[str, ...] = ()
        # The parameters as they were built, which sharding may replace, and their tape.
        # `materialize` clears both.
        self.originals: dict[str, torch.Tensor] = {}
        self.tape: tape.Tape | None = None
        # The arguments of the `InitContext`, and the keys of the parameters that it did not cast.
        self.deepspeed: Any = None
        self.device: torch.device | None = None
        self.dtype: torch.dtype | None = None
        self.kept: tuple[str, ...] = ()
        # The module's `Wait` (waiting.py), for as long as it waits for its engine to start.
        self.wait: Any = None

    @property
    def module(self) -> nn.Module:
        """The module, or a new instance with the same attributes if the module has died."""
        module = self._module()
        if module is None:
            module = object.__new__(self._class)
            vars(module).update(self._state)
            vars(module)[_RECORD] = self
        return module

    def __reduce__(self) -> tuple[Any, ...]:
        return Record, (self.module,), {"managed": self.managed}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Record":
        # Parametrized modules copy their `__dict__` as a whole, and assign it afterwards.
        twin = Record(copy.deepcopy(self.module, memo), memo.get(id(self._state)))
        twin.managed, twin.tape, twin.device = self.managed, self.tape, self.device
        twin.deepspeed, twin.dtype, twin.kept = self.deepspeed, self.dtype, self.kept
        twin.wait = self.wait
        current = parameters_of(self.module)
        in_place = {key: p for key, p in self.originals.items() if current.get(key) is p}
        twin.originals = copy.deepcopy(in_place, memo)
        return twin

    def reduce_module(self, protocol: int) -> Any:
        """Act as the module's `__reduce_ex__`, and give a shallow copy a record of its own.

        A shallow copy shares all attributes, so its patched methods would otherwise still act on
        the original module.
        """
        module = self.module
        reduced: Any = type(module).__reduce_ex__(module, protocol)
        if len(reduced) < 3 or not isinstance(reduced[2], dict):
            return reduced
        make, args, state, *rest = reduced
        if not frames.is_shallow_copy():
            return make, args, _without_zero3_values(module, state), *rest
        twin = make(*args)
        return (lambda: twin), (), state | self._rebound(twin, state), *rest

    def replicate_module(self) -> nn.Module:
        """Return an unpatched replica for `nn.DataParallel`, which makes shallow copies."""
        module = self.module
        replica = getattr(type(module), REPLICATE)(module)
        _remove_from(vars(replica))
        return replica

    def _rebound(self, twin: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
        """Return a new record and its methods for `twin`, to replace these in a copy's `state`."""
        record = Record(twin)
        vars(record).update(vars(self) | {"_state": record._state, "_module": record._module})
        record.originals = dict(self.originals)
        patched = (
            name for name in _ALL_METHODS if getattr(state.get(name), "__self__", None) is self
        )
        return {_RECORD: record} | {name: getattr(record, _ALL_METHODS[name]) for name in patched}

    def named_parameters(self, *args: Any, **kwargs: Any) -> NamedParameters:
        """Act as the stock method, but also accept the filters of `_select`."""
        module = self.module
        if self.tape is not None:
            refuse_stock_wrappers(module)
        if any(name in kwargs for name in _FILTERS):
            return _select(module, False, *args, **kwargs)
        return type(module).named_parameters(module, *args, **kwargs)

    def parameters(self, *args: Any, **kwargs: Any) -> Iterator[nn.Parameter]:
        """Act as the stock method, but also accept the filters of `_select`."""
        module = self.module
        if self.tape is not None:
            refuse_stock_wrappers(module)
        if any(name in kwargs for name in _FILTERS):
            return (parameter for _, parameter in _select(module, False, "", *args, **kwargs))
        return type(module).parameters(module, *args, **kwargs)

    def managed_named_parameters(self, *args: Any, **kwargs: Any) -> NamedParameters:
        return _select(self.module, True, *args, **kwargs)

    def managed_parameters(self, *args: Any, **kwargs: Any) -> Iterator[nn.Parameter]:
        return (parameter for _, parameter in _select(self.module, True, "", *args, **kwargs))

    def patch_resizing(self) -> None:
        """Patch `resize_token_embeddings`, if the module has it and is bound for an accelerator."""
        if self.device not in (None, CPU) and hasattr(self._class, _RESIZE):
            self._state[_RESIZE] = self.resize_token_embeddings

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> Any:
        """Resize as if the lazy model were on the CPU.

        transformers draws the new rows on the device of the old rows, even if those are lazy.
        """
        module = self.module
        device = self.device if self.tape else None
        with on_the_host(module, device) if device else contextlib.nullcontext():
            return getattr(type(module), _RESIZE)(module, *args, **kwargs)


def patch(module: nn.Module) -> Record:
    """Return the module's record, first attaching the record and its methods if it has none."""
    record = record_of(module)
    if record is None:
        record = vars(module)[_RECORD] = Record(module)
        taken = (parameters_of(module), children_of(module), vars(module))
        for name, method in _METHODS.items():
            if not any(name in names for names in taken):
                vars(module)[name] = getattr(record, method)
    return record


def record_of(module: nn.Module) -> Record | None:
    return vars(module).get(_RECORD)


def unpatch(model: nn.Module) -> None:
    """Remove all trace of paraminit from a materialized model, in place.

    Its modules get their stock `parameters()` back, and its parameters become `nn.Parameter`s.
    """
    if is_lazy(model):
        raise ValueError("The model has no values yet. Call paraminit.materialize(model) first.")
    for name, module in walk(model):
        _remove_from(vars(module))
        unguard(module)
        loose = (holding.tensor for holding in unregistered([(name, module)]))
        for parameter in (*parameters_of(module).values(), *loose):
            if type(parameter) is ManagedParameter:
                tape.set_real_class(parameter, nn.Parameter)


def _without_zero3_values(module: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """Replace lazy ZeRO-3 parameters in `state` with descriptions, if `datasets` is hashing it.

    `datasets` pickles all that a `map` function refers to, which would fill a lazy model. Under
    `zero.Init` it would find only empty parameters, so a description of each is enough.
    """
    lazy = {
        key: p for key, p in parameter_items(module) if tape.is_pending(p) and zero.has_sizes(p)
    }
    if not (lazy and frames.is_hashing_for_datasets()):
        return state
    described = {
        key: (tape.History(p).digest(), identify(sources_in(p))) for key, p in lazy.items()
    }
    return with_parameters(state, described)


def _remove_from(state: dict[str, Any]) -> None:
    """Remove the record and its methods from a module's `__dict__`."""
    state.pop(_RECORD, None)
    for name in _ALL_METHODS:
        if isinstance(getattr(state.get(name), "__self__", None), Record):
            del state[name]


def _select(
    module: nn.Module,
    only_managed: bool,
    /,
    prefix: str = "",
    recurse: bool = True,
    remove_duplicate: bool = True,
    *,
    trainable: bool | None = None,
    lazy: bool | None = None,
    pattern: str | re.Pattern[str] | None = None,
    unregistered: bool = False,
) -> NamedParameters:
    """Yield the named parameters that pass all of the given filters.

    `pattern` is a regex that is searched for in each name. `unregistered` is no filter: it adds the
    parameters that modules keep in plain attributes.
    """
    # Duplicates are removed last, so that a pattern finds a tied parameter under any of its names.
    candidates = list(
        type(module).named_parameters(module, prefix, recurse, remove_duplicate=False)
    )
    if unregistered:
        candidates += _unregistered_parameters(module, prefix, recurse)
    managed = _managed_ids(module) if only_managed else set()
    seen: set[int] = set()
    for name, parameter in candidates:
        is_managed = id(parameter) in managed or isinstance(parameter, ManagedParameter)
        if (
            (is_managed or not only_managed)
            and trainable in (None, parameter.requires_grad)
            and (lazy is None or lazy == is_lazy(parameter))
            and (pattern is None or re.search(pattern, name))
            and not (remove_duplicate and id(parameter) in seen)
        ):
            seen.add(id(parameter))
            yield name, parameter


def _unregistered_parameters(module: nn.Module, prefix: str, recurse: bool) -> NamedParameters:
    modules = walk(module, every_name=True) if recurse else [("", module)]
    for holding in unregistered(modules):
        if isinstance(holding.tensor, nn.Parameter):
            yield join(prefix, holding.name), holding.tensor


def _managed_ids(model: nn.Module) -> set[int]:
    """Return the ids of the managed parameters, found by key since sharding replaces them."""
    return {
        id(parameters_of(module).get(key))
        for _, module in walk(model)
        if (record := record_of(module))
        for key in record.managed
    }
