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

# How deep to look for tensors in a parameter's attributes. A quantizer may keep the scales of its
# scales two objects deep.
MAX_PART_DEPTH = 2


@dataclass
class Target:
    """One tensor, with every place in the model that refers to it."""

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
        """This rank's shard of a DTensor, or else the tensor itself."""
        return local(self.tensor)

    @property
    def is_pending(self) -> bool:
        """Whether the tensor is still lazy."""
        return tape.is_pending(self.local)

    @property
    def is_new(self) -> bool:
        """Whether the tensor is lazy, or its module has not been through `materialize` yet."""
        record = record_of(self.holdings[0].module)
        return self.is_pending or (record is not None and record.tape is not None)


def find_targets(roots: list[nn.Module]) -> list[Target]:
    """Return one target for each parameter, buffer and lazy tensor attribute under `roots`."""
    modules = [named for root in roots for named in walk(root, every_name=True)]
    # An attribute that aliases a sharded parameter stays lazy. Filling it would take the memory of
    # the whole tensor.
    loose = (
        holding
        for holding in unregistered(modules)
        if tape.is_pending(local(holding.tensor)) and not tape.was_sharded(holding.tensor)
    )
    targets: dict[int, Target] = {}
    for holding in (*registered(modules), *loose):
        targets.setdefault(id(holding.tensor), Target([])).holdings.append(holding)
    for target in list(targets.values()):
        for holding in _parts_of(target.holdings[0]):
            targets.setdefault(id(holding.tensor), Target([holding]))
    return list(targets.values())


def _parts_of(holding: Holding) -> Iterator[Holding]:
    """Yield the lazy tensors inside a quantizer's parameter subclass, such as codes and scales."""
    cls = tape.real_class(holding.tensor)
    if cls in (torch.Tensor, nn.Parameter, *tape.PLAIN_PARAMETERS) or is_dtensor(holding.tensor):
        return
    if bnb.is_4_bit_class(cls):  # fill/scales.py fills their scales
        return
    queue = [(name, value, 0) for name, value in tape.attributes(holding.tensor).items()]
    for path, value, depth in queue:
        if tape.is_pending(value) and not tape.was_sharded(value):
            key = f"{holding.key}.{path}"
            yield Holding(
                f"{holding.name}.{path}", holding.module, key, TensorKind.ATTRIBUTE, value
            )
        elif depth < MAX_PART_DEPTH and not isinstance(value, nn.Module | torch.Tensor | type):
            inner = getattr(value, "__dict__", {})
            queue += [(f"{path}.{name}", item, depth + 1) for name, item in inner.items()]


def meshes_of(targets: Iterable[Target]) -> list["DeviceMesh"]:
    """Return the meshes of the targets that are DTensors, each mesh once."""
    tensors = (target.tensor for target in targets)
    return list(dict.fromkeys(tensor.device_mesh for tensor in tensors if is_dtensor(tensor)))


def is_placed(model: nn.Module) -> bool:
    """Return whether `InitContext`, a constructor or an engine has chosen a device for `model`."""
    modules = list(walk(model))
    tensors = (holding.tensor for holding in registered(modules))
    return any((record := record_of(module)) and record.device for _, module in modules) or any(
        is_dtensor(tensor) or tensor.device.type not in ("cpu", "meta") for tensor in tensors
    )


def common_device(targets: list[Target], device: torch.device | None) -> torch.device | None:
    """Return the device for unsharded parameters and buffers, or None to leave them in place.

    If any target is a DTensor, its mesh decides, and a conflicting `device` raises.
    """
    sharded = [target for target in targets if is_dtensor(target.tensor)]
    for target in sharded:
        home = mesh_device(target.tensor.device_mesh)  # type: ignore[attr-defined]
        if device not in (None, home, target.local.device):
            raise ValueError(
                f"{target.name} is sharded over a {home.type} mesh, so it cannot go to "
                f"device={str(device)!r}. Leave device= out, or shard over a {device.type} mesh."
            )
    return mesh_device(sharded[0].tensor.device_mesh) if sharded else device  # type: ignore[attr-defined]
