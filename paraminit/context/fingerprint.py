"""One digest of a model's values, whatever the engine and the layout."""

import collections
import hashlib
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn

from paraminit import engines, tape
from paraminit._compat import bnb
from paraminit.base.views import View
from paraminit.engines.interface import WholeTensor
from paraminit.errors import NotMaterializedError
from paraminit.managed.laziness import is_lazy
from paraminit.managed.waiting import fill_if_waiting
from paraminit.modules.holdings import TensorKind, join, registered, walk
from paraminit.ranks.checksum import MODULUS, Placed, checksum, signed
from paraminit.ranks.peers import Peers

Groups = tuple[dist.ProcessGroup, ...]


@torch.no_grad()
def fingerprint(model: nn.Module) -> str:
    """Hash the names, shapes, dtypes and bits of all parameters, buffers and 4-bit scales.

    The digest is the same for a plain model and for one under DDP, FSDP, tensor parallelism or
    DeepSpeed, at any world size. Nothing is gathered: the ranks that split a tensor all-reduce
    their checksums, so all of them must call it. Replicas are not combined, so a replica that has
    drifted gets a different digest.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fingerprint() takes an nn.Module, not {type(model).__name__}.")
    fill_if_waiting(model)
    bnb.undo_cpu_packing(model)
    engines.reshard(model.modules())  # gathered copies may be in the dtype of mixed precision
    total = 0
    sums: collections.Counter[Groups] = collections.Counter()
    with engines.Unmodified(model).shown():
        tensors = list(_tensors(model))
    for name, tensor in tensors:
        with tensor.local_shard(name) as shard:
            label = repr((name, tuple(tensor.shape), shard.dtype)).encode()
            key = int.from_bytes(hashlib.sha256(label).digest()[:8], "little")
            total += key
            whole = View.contiguous(tensor.shape)
            parts = (Placed(values, whole.box(box)) for box, values in shard.boxes)
            sums[tuple(shard.groups)] += sum(checksum(part, key) for part in parts)
    for groups, local_sum in sums.items():
        total += int(Peers(groups).reduce(torch.tensor([signed(local_sum)]), dist.ReduceOp.SUM))
    return f"{total % MODULUS:016x}"


def _tensors(model: nn.Module) -> Iterator[tuple[str, WholeTensor]]:
    """Yield each tensor under every name that it has, so that ties do not affect the digest."""
    modules = list(walk(model, every_name=True, unwrap=engines.without_wrappers))
    for holding in registered(modules):
        if (
            nn.parameter.is_lazy(holding.tensor)
            or holding.tensor.is_meta
            or is_lazy(holding.tensor)
        ):
            raise NotMaterializedError(
                f"{holding.name} has no values to digest. Call paraminit.materialize(model) first."
            )
        if holding.kind is TensorKind.BUFFER:
            yield holding.name, engines.whole_tensor(holding.tensor)
    parameters = engines.whole_parameters(model)
    for prefix, module in modules:
        yield from ((join(prefix, key), p) for key, p in parameters[module].items() if p)
        if state := bnb.state_of(module) or bnb.state_of_embedding(module):
            for number, tensor in enumerate([*bnb.scales_in(state), *bnb.tables_in(state)]):
                values = tape.settle(tensor, "fingerprint()")
                yield join(prefix, f"quant_state.{number}"), engines.whole_tensor(values)
