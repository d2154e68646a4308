"""The model as one process would have it, made of placeholders that refer to the real one.

Libraries decide their keys, ties and conversions on it, and the tape notes where each value goes.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from paraminit import engines, tape
from paraminit._compat import torch_module
from paraminit.managed.laziness import unguard
from paraminit.managed.record import Record
from paraminit.modules.classes import own_class
from paraminit.modules.holdings import join
from paraminit.modules.stored import STORED
from paraminit.saving.held import Held, HeldStored
from paraminit.upcasting.layer import stored_weights
from paraminit.upcasting.stored import Format


class StandIn:
    """`model` is a shallow copy without wrappers, engines or low-precision storage.

    Its placeholders read from `parameters`, `buffers` and `stored`.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype | None) -> None:
        self.parameters: list[Held] = []
        self.buffers: list[Held] = []
        self.stored: list[HeldStored] = []
        self._dtype, self._wholes = dtype, engines.whole_parameters(model)
        self._made: dict[Hashable, torch.Tensor] = {}
        self._copies: dict[int, nn.Module] = {}
        self.model = self._copy("", model)

    def _copy(self, prefix: str, module: nn.Module) -> nn.Module:
        module = engines.without_wrappers(module)
        if id(module) in self._copies:
            return self._copies[id(module)]
        copy: nn.Module = object.__new__(own_class(module))
        self._copies[id(module)] = copy
        wholes = self._wholes[module]
        # FSDP1 leaves views of its flat parameter as plain attributes.
        vars(copy).update({k: v for k, v in vars(module).items() if k not in (*wholes, STORED)})
        for key, value in vars(module).items():
            if isinstance(getattr(value, "__self__", value), Record):
                del vars(copy)[key]  # it would answer for the original
        for table in (*torch_module.HOOK_TABLES, *torch_module.STATE_DICT_HOOK_TABLES):
            hooks = vars(module)[table].items()
            vars(copy)[table] = {k: hook for k, hook in hooks if not engines.is_engine_hook(hook)}
        unguard(copy)
        torch_module.set_parameters(copy, self._parameters(prefix, module))
        buffers = {
            key: buffer if buffer is None else self._buffer(join(prefix, key), buffer)
            for key, buffer in torch_module.buffers_of(module).items()
            if torch_module.is_persistent(module, key)
        }
        torch_module.set_buffers(copy, torch_module.buffers_of(module) | buffers)
        children = {
            key: child if child is None else self._copy(join(prefix, key), child)
            for key, child in torch_module.children_of(module).items()
        }
        torch_module.set_children(copy, children)
        return copy

    def _parameters(self, prefix: str, module: nn.Module) -> dict[str, torch.Tensor | None]:
        wholes = self._wholes[module]
        weights = {name: w for w in stored_weights(module).values() for name in w.parameter_names}
        found: dict[str, torch.Tensor | None] = {}
        for key, whole in wholes.items():
            if (weight := weights.get(key)) is None:
                found[key] = whole and self._parameter({join(prefix, key): whole})
            elif weight.name not in found:
                parts = {join(prefix, name): wholes[name] for name in weight.parameter_names}
                found[weight.name] = self._parameter(parts, weight.format)
        return found

    def _parameter(self, parts: dict[str, Any], format: Format | None = None) -> torch.Tensor:
        """`parts` are one parameter, or the scales and codes of a weight in that `format`."""
        first = next(iter(parts.values()))
        if first.identity not in self._made:
            held = [Held(*part, None if format else self._dtype) for part in parts.items()]
            self.parameters += held
            if format:
                self.stored.append(HeldStored(format, held[0], held[1], self._dtype))
            placeholder = tape.from_source(self.stored[-1] if format else held[0])
            self._made[first.identity] = nn.Parameter(placeholder, first.like.requires_grad)
        return self._made[first.identity]

    def _buffer(self, name: str, buffer: torch.Tensor) -> torch.Tensor:
        if id(buffer) not in self._made:
            self.buffers.append(Held(name, engines.whole_tensor(buffer), self._dtype))
            self._made[id(buffer)] = tape.from_source(self.buffers[-1])
        return self._made[id(buffer)]
