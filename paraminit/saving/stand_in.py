"""Copy a model as a single process would have it, with placeholders that read the real tensors.

A library decides its keys, ties and conversions on this copy, and the tape records where each value
goes.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from paraminit import engines, tape
from paraminit._compat import bnb, torch_module
from paraminit.base.source import Source
from paraminit.engines.interface import WholeTensor
from paraminit.managed.laziness import unguard
from paraminit.managed.record import Record
from paraminit.managed.targets import Target, find_targets
from paraminit.modules.classes import own_class
from paraminit.modules.copying import copy_tree, shallow_copy
from paraminit.modules.holdings import join, registered, walk
from paraminit.modules.stored import STORED
from paraminit.saving.casting import cast, kept_in_float32
from paraminit.saving.local_tensors import LocalStoredWeight, LocalTensor
from paraminit.upcasting.copies import check_no_write_is_lost
from paraminit.upcasting.layer import stored_weights
from paraminit.upcasting.stored import Format


class StandIn:
    """Builds `model`, a shallow copy without wrappers, engines or low-precision storage.

    The copy's placeholders read from the shards that this rank holds. `stored` lists the weights
    that are in low-precision storage in the original.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype | None) -> None:
        self.stored: list[LocalStoredWeight] = []
        bnb.undo_cpu_packing(model)
        self._wholes = engines.whole_parameters(model)
        self._replicas = engines.declared_replicas(model)
        declared = (engine.buffer_replicas(model) for engine in engines.ENGINES)
        self._buffer_replicas = [tuple(ranks) for ranks in declared if ranks is not None]
        self._lazy: dict[Hashable, Target] = {
            id(target.tensor): target for target in find_targets([model]) if target.is_pending
        }
        self._placeholders: dict[Hashable, torch.Tensor] = {}
        self._sources: dict[int, tuple[str, Source]] = {}
        self.model = copy_tree(model, self._copy, engines.without_wrappers)
        self._cast(dtype)

    def _cast(self, dtype: torch.dtype | None) -> None:
        """Cast the placeholders to `dtype`, except those that the model keeps in float32.

        This step comes last, because a model names those tensors by their unwrapped names.
        """
        float32_ids = kept_in_float32(self.model, dtype)
        for holding in registered(walk(self.model)):
            if (named_source := self._sources.pop(id(holding.tensor), None)) is not None:
                name, source = named_source
                result = cast(
                    name, source, torch.float32 if id(holding.tensor) in float32_ids else dtype
                )
                if result is not source:
                    holding.tensor.data = tape.from_source(result)

    def _copy(self, prefix: str, module: nn.Module) -> nn.Module:
        """Return a copy of one module, with placeholders as parameters and persistent buffers."""
        copy = self._empty_copy(module)
        torch_module.set_parameters(copy, self._parameters(prefix, module))
        if state := bnb.state_of(module):
            vars(copy)["quant_state"] = state
            self._sources.pop(id(copy.weight), None)  # codes are never cast
        buffers = {
            key: buffer if buffer is None else self._buffer(join(prefix, key), buffer)
            for key, buffer in torch_module.buffers_of(module).items()
            if torch_module.is_persistent(copy, key)
        }
        torch_module.set_buffers(copy, dict(torch_module.buffers_of(module).items()) | buffers)
        return copy

    def _empty_copy(self, module: nn.Module) -> nn.Module:
        """Copy the module's class, attributes and hooks, without an engine's or paraminit's."""
        if isinstance(module, torch.jit.ScriptModule):
            return nn.Module()  # its state lives in C++, and its state dict is its tensors
        copy = shallow_copy(module, own_class(module))
        # FSDP1 leaves views of its flat parameter as plain attributes.
        for key in (*self._wholes[module], STORED):
            vars(copy).pop(key, None)
        for key, value in vars(module).items():
            if isinstance(getattr(value, "__self__", value), Record):
                del vars(copy)[key]  # `InitContext`'s record is of the original module
        for table in (*torch_module.HOOK_TABLES, *torch_module.STATE_DICT_HOOK_TABLES):
            hooks = vars(module)[table].items()
            vars(copy)[table] = {k: hook for k, hook in hooks if not engines.is_engine_hook(hook)}
        unguard(copy)
        return copy

    def _parameters(self, prefix: str, module: nn.Module) -> dict[str, torch.Tensor | None]:
        wholes = self._wholes[module]
        weights = {name: w for w in stored_weights(module).values() for name in w.parameter_names}
        parameters: dict[str, torch.Tensor | None] = {}
        for key, whole in wholes.items():
            if (weight := weights.get(key)) is None:
                parameters[key] = whole and self._parameter({join(prefix, key): whole})
            elif weight.name not in parameters:
                parts = {join(prefix, name): wholes[name] for name in weight.parameter_names}
                parameters[weight.name] = self._parameter(parts, weight.format)
        return parameters

    def _parameter(self, parts: dict[str, Any], format: Format | None = None) -> torch.Tensor:
        """Return the placeholder for a parameter. Tied parameters get the same placeholder.

        `parts` has one parameter, or the scales and codes of a weight that is stored in `format`.
        """
        name, first = next(iter(parts.items()))
        if first.identity not in self._placeholders:
            tensors = [self._local_tensor(*part, is_parameter=True) for part in parts.items()]
            if format:
                check_no_write_is_lost(format)
                self.stored.append(LocalStoredWeight(format, tensors[0], tensors[1]))
            source = self.stored[-1] if format else tensors[0]
            parameter = nn.Parameter(tape.from_source(source), first.like.requires_grad)
            self._placeholders[first.identity] = parameter
            if not (bnb.is_4_bit(first.like) and bnb.state_of_weight(first.like)):
                self._sources[id(parameter)] = name, source
        return self._placeholders[first.identity]

    def _buffer(self, name: str, buffer: torch.Tensor) -> torch.Tensor:
        if id(buffer) not in self._placeholders:
            source = self._local_tensor(name, engines.whole_tensor(buffer), is_parameter=False)
            placeholder = self._placeholders[id(buffer)] = tape.from_source(source)
            self._sources[id(placeholder)] = name, source
        return self._placeholders[id(buffer)]

    def _local_tensor(self, name: str, whole: WholeTensor, is_parameter: bool) -> LocalTensor:
        replicas = self._replicas.get(whole.identity, ()) if is_parameter else self._buffer_replicas
        return LocalTensor(name, whole, is_parameter, replicas, self._lazy.get(whole.identity))
