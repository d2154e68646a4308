"""Save and load stored weights in a state dict, as compute-dtype values under the stock keys."""

import functools
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from paraminit._compat import torch_tensor
from paraminit.managed.laziness import is_lazy
from paraminit.ranks.dtensor import is_dtensor, local
from paraminit.upcasting import copies, sharded
from paraminit.upcasting.stored import Bytes, Format, StoredWeight

# The key and tensor under which each weight was last saved, so that tied names share memory.
_saved: "weakref.WeakKeyDictionary[Format, tuple[str, weakref.ref[Tensor]]]"
_saved = weakref.WeakKeyDictionary()
# Each tensor from `receiver`, with the weight that it was decoded from and its version then.
_receivers = WeakIdKeyDictionary()


def save(stored: Bytes, destination: dict[str, Any], key: str) -> None:
    """Put a decoded copy of the weight in `destination[key]`, and watch the copy for writes."""
    format = stored.format
    copies.check_no_write_is_lost(format)
    if stored.is_released:
        # The entry is empty, as for any ZeRO-3 parameter. The engine saves the partitions itself.
        destination[key] = torch.empty(0, dtype=stored.compute, device=stored.codes.device)
        return
    first, values = _saved.get(format, (key, lambda: None))
    if first != key and first in destination and destination[first] is values():
        destination[key] = copies.alias_of_last(format, destination[first])
    else:
        destination[key] = copies.watched_copy(stored, key)
        _saved[format] = key, weakref.ref(destination[key])
    copies.store_after_dcp_load(destination[key], functools.partial(_store, stored, key))


@torch.no_grad()
def _store(stored: Bytes, key: str, values: Tensor) -> None:
    """Encode `values` into the weight's existing scales and codes."""
    if problem := _problem(values, stored):
        raise RuntimeError(f"Cannot load {key}: {problem}")
    for current, new in zip(stored.tensors, _encoded(values, stored), strict=True):
        current.copy_(new)


def receiver(stored: Bytes) -> Tensor:
    """Return a decoded copy of the weight, for `set_model_state_dict` to put new values in.

    torch then loads every such copy, also those that the user's state dict had no values for.
    """
    # A tensor made in inference mode would not count writes.
    with torch.inference_mode(False), torch.no_grad():
        values = stored.decode(stored.format.original)
    _receivers[values] = stored.format, torch_tensor.version(local(values))
    return values


def _has_received_nothing(values: Any, stored: Bytes) -> bool:
    """Return whether `values` came from `receiver` for this weight, and were not written since."""
    if values not in _receivers:
        return False
    format, version = _receivers[values]
    return format is stored.format and version == torch_tensor.version(local(values))


@dataclass
class StateEncoder:
    """Turns a module's entries of a state_dict into codes and scales, for torch to load."""

    weights: list[StoredWeight]
    prefix: str
    errors: list[str]
    _seen_keys: set[str] = field(default_factory=set)

    def translate(self, module: nn.Module, state_dict: dict[str, Any], *_: Any) -> None:
        """Replace each weight's entry with its scales and codes. This is a load pre-hook."""
        for weight in self.weights:
            stored = weight.bytes_in(module)
            keys = [self.prefix + name for name in weight.parameter_names]
            if (key := self.prefix + weight.name) in state_dict:
                self._seen_keys.add(key)
                if tensors := self._encode(key, state_dict.pop(key), stored):
                    state_dict.update(zip(keys, tensors, strict=True))

    def rename(self, missing: list[str]) -> list[str]:
        """Return the `missing` keys as a stock layer would list them."""
        names = {
            self.prefix + name: self.prefix + weight.name
            for weight in self.weights
            for name in weight.parameter_names
        }
        keys = dict.fromkeys(names.get(key, key) for key in missing)
        return [key for key in keys if key not in self._seen_keys]

    def _encode(self, key: str, values: Any, stored: Bytes) -> list[Tensor]:
        if stored.is_released and isinstance(values, Tensor) and not values.numel():
            return []  # A ZeRO-3 checkpoint, whose partitions the engine restores itself.
        if isinstance(values, Tensor) and _has_received_nothing(values, stored):
            return []
        if problem := _problem(values, stored):
            self.errors.append(f"cannot load {key}: {problem}")
            return []
        return _encoded(values, stored)


@torch.inference_mode(False)  # where `detach` fails on a DTensor
@torch.no_grad()
def _encoded(values: Tensor, stored: Bytes) -> list[Tensor]:
    """Return the scales and codes to load for `values`. All ranks of the weight must call it."""
    copies.accept_writes(stored.format)
    if _is_unchanged(values, stored):
        # Keep the present bytes. Rounded values may fit a smaller scale, so encoding them again
        # could give the same weight other bytes.
        return [tensor.detach() for tensor in stored.tensors]
    new = Bytes.encode(stored.format, values, stored.compute)
    return [_laid_out(*pair) for pair in zip(new.tensors, stored.tensors, strict=True)]


def _problem(values: Any, stored: Bytes) -> str | None:
    """Return why `values` cannot be loaded into the weight, or None if they can."""
    if not isinstance(values, Tensor) or not values.is_floating_point():
        return f"expected floating values, not {getattr(values, 'dtype', type(values).__name__)}."
    if values.shape != stored.format.shape:
        return f"size mismatch, {values.shape} given and {stored.format.shape} in the model."
    if stored.is_released:
        return "ZeRO-3 has partitioned it. Load inside deepspeed.zero.GatheredParameters."
    return None


def _is_unchanged(values: Any, stored: Bytes) -> bool:
    """Return whether `values` are known to equal a scaled weight's values on all ranks."""
    codes: Any = stored.codes
    if not stored.format.scaled or values.dtype != stored.compute:
        return False
    if any(tensor.is_meta or is_lazy(tensor) for tensor in (values, *stored.tensors)):
        return False
    if is_dtensor(values) and not (is_dtensor(codes) and values.placements == codes.placements):
        return False
    current = stored.decode_local(stored.compute)
    new = values.to_local() if is_dtensor(values) else sharded.share(values.detach(), codes)
    return sharded.on_all_ranks(torch.equal(current, new.to(current.device)), codes)


def _laid_out(new: Tensor, like: Tensor) -> Tensor:
    """Return `new` sharded as `like` is, if `like` is a DTensor and `new` is not."""
    if is_dtensor(new) or not is_dtensor(like):
        return new
    return sharded.wrap(sharded.share(new, like), like, like.shape)
