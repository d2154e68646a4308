"""The tensors that `materialize` is responsible for."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import nn

from paraminit import tape
from paraminit._compat import bnb
from paraminit.managed.record import record_of
from paraminit.modules.holdings import Holding, TensorKind, registered, unregistered, walk
from paraminit.ranks.dtensor import is_dtensor, local, mesh_device

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

MAX_PART_DEPTH = 2  # a quantizer may keep the scales of its scales in an object in an object


@dataclass
class Target:
    """One tensor, with every place that holds it."""

    holdings: list[Holding]

    @property
    def name(self) -> str:
        return self.holdings[0].name

    @property
    def kind(self) -> TensorKind:
        return self.holdings[0].kind

    @property
    def tensor(self) -> torch.Tensor:
        return self.holdings[0].tensor

    @property
    def local(self) -> torch.Tensor:
        """This rank's part."""
        return local(self.tensor)

    @property
    def is_pending(self) -> bool:
        return tape.is_pending(self.local)

    @property
    def is_new(self) -> bool:
        """Whether no `materialize` has seen it yet."""
        record = record_of(self.holdings[0].module)
        return self.is_pending or (record is not None and record.tape is not None)


def find_targets(roots: list[nn.Module]) -> list[Target]:
    modules = [named for root in roots for named in walk(root, every_name=True)]
    # An attribute that aliases a sharded parameter would cost the whole tensor, so it waits.
    loose = (
        held
        for held in unregistered(modules)
        if tape.is_pending(local(held.tensor)) and not tape.was_sharded(held.tensor)
    )
    targets: dict[int, Target] = {}
    for held in (*registered(modules), *loose):
        targets.setdefault(id(held.tensor), Target([])).holdings.append(held)
    for target in list(targets.values()):
        for held in _parts_of(target.holdings[0]):
            targets.setdefault(id(held.tensor), Target([held]))
    return list(targets.values())


def _parts_of(held: Holding) -> Iterator[Holding]:
    """The lazy tensors that a parameter of a quantizer's class has: its codes and scales."""
    cls = tape.real_class(held.tensor)
    if cls in (torch.Tensor, nn.Parameter, *tape.PLAIN_PARAMETERS) or is_dtensor(held.tensor):
        return
    if bnb.is_4_bit_class(cls):  # fill/scales.py sees to those
        return
    todo = [(name, value, 0) for name, value in tape.attributes(held.tensor).items()]
    for path, value, depth in todo:
        if tape.is_pending(value) and not tape.was_sharded(value):
            key = f"{held.key}.{path}"
            yield Holding(f"{held.name}.{path}", held.module, key, TensorKind.ATTRIBUTE, value)
        elif depth < MAX_PART_DEPTH and not isinstance(value, nn.Module | torch.Tensor | type):
            inner = getattr(value, "__dict__", {})
            todo += [(f"{path}.{name}", each, depth + 1) for name, each in inner.items()]


def meshes_of(targets: Iterable[Target]) -> list["DeviceMesh"]:
    tensors = (target.tensor for target in targets)
    return list(dict.fromkeys(tensor.device_mesh for tensor in tensors if is_dtensor(tensor)))


def is_placed(model: nn.Module) -> bool:
    """Whether anyone has said where `model` goes: its context, its constructor or an engine."""
    modules = list(walk(model))
    tensors = (held.tensor for held in registered(modules))
    return any((record := record_of(module)) and record.device for _, module in modules) or any(
        is_dtensor(tensor) or tensor.device.type not in ("cpu", "meta") for tensor in tensors
    )


def common_device(targets: list[Target], device: torch.device | None) -> torch.device | None:
    """Where parameters and buffers that are not sharded go. None leaves each where it is."""
    sharded = [target for target in targets if is_dtensor(target.tensor)]
    for target in sharded:
        home = mesh_device(target.tensor.device_mesh)  # type: ignore[attr-defined]
        if device not in (None, home, target.local.device):
            raise ValueError(
                f"{target.name} is sharded over a {home.type} mesh, so it cannot go to "
                f"device={str(device)!r}. Leave device= out, or shard over a {device.type} mesh."
            )
    return mesh_device(sharded[0].tensor.device_mesh) if sharded else device  # type: ignore[attr-defined]
