"""Placeholders that take the place of modules' tensors while their load hooks run."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from paraminit import engines, tape
from paraminit._compat import torch_module, torch_ops
from paraminit.base.boxes import Region
from paraminit.base.source import Source
from paraminit.errors import WeightsError
from paraminit.loading.entries import Entry
from paraminit.modules.holdings import join, unregistered
from paraminit.modules.snapshot import restore_table
from paraminit.modules.stored import STORED, stored_weights
from paraminit.ranks.dtensor import local
from paraminit.tape.provenance import sources_in
from paraminit.weights.checkpoint import from_state_dict


class StandIns:
    """Replaces modules' tensors with placeholders, and collects what load hooks write to them.

    The hooks see plain modules, with no engine's hooks and with whole, decoded tensors.

    Attributes:
        sources: For each entry that was written to, its new values.
        replaced: The names of the buffers that were replaced with others of another shape.
        requires_grad: The new flag of each entry that was frozen or unfrozen.
    """

    def __init__(
        self,
        modules: dict[str, nn.Module],
        entries: dict[str, Entry],
        loaded: dict[str, Source],
    ) -> None:
        """`loaded` has the values that earlier checkpoints of the same call give."""
        self.sources: dict[str, Source] = {}
        self.replaced: set[str] = set()
        self.requires_grad: dict[Entry, bool] = {}
        self._entries, self._loaded = entries, loaded
        # A module with two names is loaded under each name, into the same stand-ins.
        self._modules = {id(m): (name, m) for name, m in reversed(modules.items())}.values()
        self._initial: dict[str, tuple[torch.Tensor, _Present]] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Install the stand-ins for the `with` block. Then collect the writes, and remove them."""
        before = {id(holding.tensor): holding for holding in unregistered(self._modules)}
        with contextlib.ExitStack() as restore:
            for name, module in self._modules:
                self._install(name, module, restore)
            yield
            for name, module in self._modules:
                self._collect_parameters(name, module)
        for name, module in self._modules:
            self._collect_buffers(name, module)
        for holding in unregistered(self._modules):
            if id(holding.tensor) not in before:
                tape.settle(holding.tensor, "a load hook")
        for source in self.sources.values():
            for origin in sources_in(source):
                if isinstance(origin, _Present):
                    origin.keep()

    def _install(self, prefix: str, module: nn.Module, restore: contextlib.ExitStack) -> None:
        """Give one module stand-ins for its tensors, and remove the engines' load hooks from it."""

        def swap(attribute: str, value: Any) -> None:
            restore.callback(vars(module).__setitem__, attribute, vars(module)[attribute])
            vars(module)[attribute] = value

        parameters: dict[str, nn.Parameter | None] = {}
        weights = stored_weights(module)
        decoded = {name: key for key, weight in weights.items() for name in weight.parameter_names}
        for key, parameter in torch_module.parameter_items(module):
            if parameter is None:
                parameters[key] = None
            elif (key := decoded.get(key, key)) not in parameters:
                values = self._stand_in(join(prefix, key), parameter, is_stored=key in weights)
                parameters[key] = nn.Parameter(values, parameter.requires_grad)
        swap(torch_module.PARAMETER_TABLE, parameters)
        if weights:
            swap(STORED, {})
        buffers = torch_module.buffers_of(module)
        for key, buffer in buffers.items():
            buffers[key] = buffer if buffer is None else self._stand_in(join(prefix, key), buffer)
        for table in torch_module.LOAD_HOOK_TABLES:
            hooks = vars(module)[table]
            restore.callback(restore_table, hooks, dict(hooks))
            of_engines = [number for number, hook in hooks.items() if engines.is_engine_hook(hook)]
            for number in of_engines:
                del hooks[number]
        module.register_load_state_dict_pre_hook(functools.partial(self._hold_back_misfits, prefix))

    def _stand_in(self, name: str, tensor: torch.Tensor, is_stored: bool = False) -> torch.Tensor:
        """Return a placeholder for the whole values that `tensor` has before this load."""
        shape = self._entries[name].shape if is_stored else engines.whole_shape(tensor)
        source = self._loaded.get(name)
        self._initial[name] = tensor, _Present(name, tensor, shape, source, is_stored)
        device = local(tensor).device
        return tape.from_source(self._initial[name][1], "cpu" if device.type == "meta" else device)

    def _hold_back_misfits(
        self, name: str, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any
    ) -> None:
        """Take tensors of another shape, or empty ones, out of `state`, and record them as sources.

        This runs as the last pre-hook. torch would refuse another shape, but `on_mismatch` must
        decide.
        """
        tensors = torch_module.parameters_of(module) | torch_module.buffers_of(module)
        for key, tensor in tensors.items():
            incoming = state.get(prefix + key)
            if join(name, key) in self._entries and isinstance(incoming, torch.Tensor):
                if tensor is not None and (incoming.shape != tensor.shape or not incoming.numel()):
                    self.sources[join(name, key)] = _source_of(state.pop(prefix + key))

    def _collect_parameters(self, prefix: str, module: nn.Module) -> None:
        """Record writes to a module's parameters. Raise if one was added, removed or resized."""
        for key, parameter in torch_module.parameter_items(module):
            name = join(prefix, key)
            if parameter is None and name not in self._initial:
                continue
            entry = self._entries.get(name)
            if parameter is None or entry is None or parameter.shape != entry.shape:
                raise WeightsError(
                    f"A load hook of {type(module).__name__} adds, removes or resizes the "
                    f"parameter {name}. Build the model with the checkpoint's shapes, or call "
                    "load_state_dict inside the block."
                )
            if parameter.requires_grad != self._initial[name][0].requires_grad:
                self.requires_grad[entry] = parameter.requires_grad
            if (source := _source_of(parameter)) is not self._initial[name][1]:
                self.sources[name] = source

    def _collect_buffers(self, prefix: str, module: nn.Module) -> None:
        """Record the writes to a module's buffers, and put the original buffers back.

        If a buffer cannot take its new values in place, the hook's replacement stays, and is filled
        now.
        """
        buffers = torch_module.buffers_of(module)
        for key, buffer in buffers.items():
            if buffer is None:
                continue
            name, source = join(prefix, key), _source_of(buffer)
            original, present = self._initial.get(name, (None, None))
            entry = self._entries.get(name)
            is_entry = entry is not None and entry.holdings[0].tensor is original
            if source is present:
                buffers[key] = original
            elif is_entry and present and (buffer.shape, buffer.dtype) == present.kind:
                buffers[key], self.sources[name] = original, source
            else:
                tape.settle(buffer, "a load hook")
                if entry:
                    self.replaced.add(name)


class _Present(Source):
    """A source of the values that a tensor has before the load. Most hooks never read them."""

    def __init__(
        self,
        name: str,
        tensor: torch.Tensor,
        shape: torch.Size,
        loaded: Source | None,
        is_stored: bool,
    ) -> None:
        self.shape, self.dtype, self._name = shape, tensor.dtype, name
        self._tensor: torch.Tensor | None = None
        is_whole = not is_stored and engines.owner_of(tensor) is engines.NONE
        if loaded or (is_whole and tape.is_pending(tensor)):
            self.inputs = (loaded or tape.source_of(tensor),)
        elif is_whole:
            self._tensor = tensor.detach()

    @property
    def is_thread_safe(self) -> bool:
        return not self.inputs

    @property
    def kind(self) -> tuple[torch.Size, torch.dtype]:
        return self.shape, self.dtype

    def keep(self) -> None:
        """Copy the values, since the load may overwrite them before they are read."""
        if not self.inputs:
            with torch_ops.plain_torch():
                self._tensor = self._values().clone()

    def read(self, region: Region, out: torch.Tensor) -> None:
        if self.inputs:
            self.inputs[0].read(region, out)
        else:
            out.copy_(self._values()[region])

    def _values(self) -> torch.Tensor:
        if self._tensor is None:
            raise WeightsError(
                f"A load hook needs the values that {self._name} has now, and this rank does not "
                "hold them whole. Call paraminit.load before you shard the model or cast it to "
                "low-precision storage."
            )
        return self._tensor


def _source_of(tensor: torch.Tensor) -> Source:
    """Return a source of the values of `tensor`.

    For a plain copy of one source this is that source itself, which keeps its dtype and its label.
    """
    if not tape.is_pending(tensor):
        with torch_ops.plain_torch():
            tensor = tape.settle(tensor, "a load hook").detach().clone()
        return from_state_dict({"": tensor}, "a load hook").tensors[""]
    if not tensor.numel():
        return sources_in(tensor)[0]
    copies = tape.copies_of(tensor) or ()
    if len(copies) == 1:
        [(source, piece)] = copies
        if source.shape == tensor.shape and piece.source == piece.target:
            return source
    return tape.source_of(tensor)
