"""Count the memory and the FLOPs of running code, on real or fake tensors."""

import math
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from paraminit._compat.torch_ops import TorchDispatchMode, tensors_in_tree
from paraminit._compat.torch_tensor import storages

_MATMULS = {"mm", "addmm", "bmm", "baddbmm", "convolution", "_scaled_mm", "_grouped_mm", "_int_mm"}


def is_expensive(op: Any) -> bool:
    """Return whether `op` is a matmul, a convolution or an attention kernel."""
    name = op.__name__.partition(".")[0]
    return name in _MATMULS or "attention" in name or "flash_attn" in name


class Meter(TorchDispatchMode):
    """Tracks each allocation on one type of device until it is freed.

    An allocation's serial number is its index in `sizes`.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.sizes: list[int] = []
        """The size in bytes of every allocation so far, freed or not."""
        self.bytes = self.peak = 0
        self.moves: list[int] = []
        """The allocations (positive sizes) and releases (negative), in order."""
        self.flops: list[int] = []
        """The FLOPs of each expensive operator that ran with gradients on: forward, or recomputed.
        """
        self.elements = 0
        """How many elements the cheap operators wrote."""
        self._live: dict[int, tuple[int, weakref.ref[Any]]] = {}

    def alive(self) -> set[int]:
        """Return the serial numbers of the allocations that are not yet freed."""
        return {serial for serial, _ in self._live.values()}

    def serials(self, tensors: Iterable[Tensor]) -> set[int]:
        """Return the serial numbers of the tensors' storages, except those older than the meter."""
        return {self._live[id(s)][0] for s in storages(tensors) if id(s) in self._live}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = op(*args, **kwargs)
        is_view = getattr(op, "is_view", True)
        if is_view or isinstance(output, torch.device) or not (results := tensors_in_tree(output)):
            return output
        if not is_expensive(op):
            self.elements += sum(tensor.numel() for tensor in results)
        elif torch.is_grad_enabled():
            self.flops.append(_flops(op, args, kwargs, output))
        inputs = {id(storage) for storage in storages(tensors_in_tree((args, kwargs)))}
        for storage in storages(t for t in results if t.device.type == self.device.type):
            if id(storage) not in inputs and id(storage) not in self._live:
                self._follow(storage)
        return output

    def _follow(self, storage: torch.UntypedStorage) -> None:
        """Count a new storage, and arrange to subtract it when it is freed."""
        watcher = weakref.ref(storage, partial(self._release, id(storage)))
        self._live[id(storage)] = len(self.sizes), watcher
        self.sizes.append(storage.nbytes())
        self._move(self.sizes[-1])

    def _release(self, key: int, watcher: Any) -> None:
        self._move(-self.sizes[self._live.pop(key)[0]])

    def _move(self, size: int) -> None:
        self.moves.append(size)
        self.bytes += size
        self.peak = max(self.peak, self.bytes)


def _flops(op: Any, args: Any, kwargs: dict[str, Any], output: Any) -> int:
    if op.overloadpacket in flop_registry:
        return flop_registry[op.overloadpacket](*args, **kwargs, out_val=output)
    first, second, *others = tensors_in_tree(args)
    if "_mm" in op.__name__:
        return 2 * first.numel() * second.shape[-1]
    # Attention: queries by keys, then weights by values.
    width = first.shape[-1] + (others[0].shape[-1] if others else 0)
    return 2 * math.prod(first.shape[:-1]) * second.shape[-2] * width
