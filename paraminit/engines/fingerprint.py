"""One digest of a model's values, whatever the engine and the layout."""

import collections
import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from paraminit import tape
from paraminit.engines import _private, fsdp1, zero
from paraminit.engines.checksum import MODULUS, Piece, checksum, signed
from paraminit.engines.dtensor import is_dtensor, local, owned_boxes, reshard
from paraminit.engines.peers import Peers
from paraminit.errors import NotMaterializedError
from paraminit.modules._private import children_of
from paraminit.tape.geometry import View

Groups = tuple[dist.ProcessGroup, ...]
# By name, because importing these takes seconds.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "FullyShardedDataParallel": "module",
    **_private.WRAPPED_MODULE_KEYS,
}


class _Part(NamedTuple):
    """What this rank holds of a tensor, and along which groups the rest lies."""

    shape: torch.Size
    dtype: torch.dtype
    pieces: list[Piece]
    groups: Groups


def fingerprint(model: nn.Module) -> str:
    """A digest of the names, shapes, dtypes and bits of all parameters and buffers.

    It is the same for a plain model and for one under DDP, FSDP, tensor parallelism or DeepSpeed,
    at any world size. Nothing is gathered: the ranks that split a tensor add up their sums, so all
    of them must call it. Replicas are not combined, and one that has drifted gets another digest.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fingerprint() takes an nn.Module, not {type(model).__name__}.")
    reshard(model.modules())  # gathered copies may be in the dtype of mixed precision
    total = 0
    sums: collections.Counter[Groups] = collections.Counter()
    for name, part in _parts(model):
        label = repr((name, tuple(part.shape), part.dtype)).encode()
        key = int.from_bytes(hashlib.sha256(label).digest()[:8], "little")
        total += key
        sums[part.groups] += sum(checksum(piece, key) for piece in part.pieces)
    for groups, own in sums.items():
        total += int(Peers(groups).reduce(torch.tensor([signed(own)]), dist.ReduceOp.SUM))
    return f"{total % MODULUS:016x}"


def _parts(model: nn.Module) -> Iterator[tuple[str, _Part]]:
    """A tied tensor comes under each of its names, so a tie is not part of the digest."""
    flattened = {
        (id(module), key): run
        for wrapper in model.modules()
        if "FullyShardedDataParallel" in _class_names(wrapper)
        for run in fsdp1.runs_of(wrapper)
        for module, key in run.names
    }
    keys = collections.defaultdict(list)
    for owner, key in flattened:
        keys[owner].append(key)
    for prefix, module in _modules("", model, ()):
        for key in keys[id(module)]:
            _, shape, start, values, group = flattened[id(module), key]
            groups = () if group is None else (group,)
            yield prefix + key, _Part(shape, values.dtype, [Piece.run(values, start)], groups)
        for key, tensor in _private.tensors_of(module).items():
            if tensor is not None and (id(module), key) not in flattened:
                yield from _parts_of_tensor(prefix + key, tensor)


def _parts_of_tensor(name: str, tensor: torch.Tensor) -> Iterator[tuple[str, _Part]]:
    if tape.is_pending(local(tensor)) or nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise NotMaterializedError(
            f"{name} has no values to digest. Call paraminit.materialize(model) first."
        )
    if zero.is_partitioned(tensor):
        with zero.own_values(name, tensor) as (values, start, group):
            pieces = [Piece.run(values, start)]
            yield name, _Part(zero.whole_shape(tensor), values.dtype, pieces, (group,))
        return
    whole = View.contiguous(tensor.shape)
    groups: Groups = ()
    pieces = [Piece.whole(tensor)]
    if is_dtensor(tensor):
        held = local(tensor).detach()
        pieces = [Piece(held[here], whole.box(box)) for box, here in owned_boxes(tensor)]
        groups = _shard_groups(tensor)
    yield name, _Part(tensor.shape, tensor.dtype, pieces, groups)


def _shard_groups(tensor: torch.Tensor) -> Groups:
    assert is_dtensor(tensor)
    if (mesh := tensor.device_mesh).get_coordinate() is None:
        return ()
    placements = enumerate(tensor.placements)
    return tuple(mesh.get_group(axis) for axis, each in placements if not each.is_replicate())


def _modules(
    prefix: str, module: nn.Module, above: tuple[int, ...]
) -> Iterator[tuple[str, nn.Module]]:
    """Modules under the names that they would have without wrappers."""
    while key := next(
        (_WRAPPERS[name] for name in _class_names(module) if name in _WRAPPERS), None
    ):
        module = getattr(module, key)
    if id(module) not in above:
        yield prefix, module
        for name, child in children_of(module).items():
            if child is not None:
                yield from _modules(f"{prefix}{name}.", child, (*above, id(module)))


def _class_names(module: nn.Module) -> list[str]:
    bases = type(module).__mro__
    return [cls.__name__ for cls in bases if cls.__module__.startswith(("torch.", "deepspeed."))]
