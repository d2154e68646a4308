"""Give the 4-bit layers of a lazy model their scales, once their codes have been filled.

Every rank holds all of a layer's scales, but has found only those of the blocks in its own shard
(tape/four_bit.py). So the ranks all-reduce what they know. They do that only for weights that are
proved equal on all of them. For any other, a rank reads the rest of the weight itself.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from paraminit import tape
from paraminit._compat import bnb
from paraminit.engines.interface import Groups
from paraminit.fill.broadcast import Broadcast, targets_of
from paraminit.ranks import devices
from paraminit.ranks.peers import Peers
from paraminit.tape.four_bit import UNKNOWN, Scales
from paraminit.tape.provenance import sources_in

# The most scales in one all-reduce, unless one layer has more.
_BATCH = 1 << 20


class _Layer(NamedTuple):
    blocks: int
    device: torch.device
    lazy: list[torch.Tensor]
    """Its scales and tables that have no values yet."""
    source: Scales | None
    """None if the scales have values already, or are read from a checkpoint."""


def fill_known(modules: Iterable[nn.Module]) -> None:
    """Fill the scales that this rank needs no other rank for."""
    for layer in _layers_in(modules):
        if layer.source is None or layer.source.is_known:
            _fill(layer)


def exchange_and_fill(modules: Iterable[nn.Module], groups: Groups) -> None:
    """A collective, if there is a 4-bit layer among `modules`, whether it is lazy or not."""
    if not (layers := _layers_in(modules)):
        return
    peers = Peers(groups)
    with devices.current(layers[0].device):
        stand_ins = {str(number): _stand_in(layer) for number, layer in enumerate(layers)}
        proof = Broadcast(targets_of(stand_ins), groups, fixed=stand_ins)
        unproved = {target.name for target in proof.unproved}
        shared = [
            layer for name, layer in zip(stand_ins, layers, strict=True) if name not in unproved
        ]
        with peers.together() as ballot:
            for batch in _batches(shared):
                own = np.concatenate([_known_bits(layer) for layer in batch])
                with peers.collectives(ballot):
                    bits = peers.reduce(torch.from_numpy(own), dist.ReduceOp.MAX)
                for layer, part in zip(
                    batch, bits.split([each.blocks for each in batch]), strict=True
                ):
                    if layer.source:
                        layer.source.learn(part.numpy())
                    _fill(layer)
            for layer in layers:
                _fill(layer)


def _layers_in(modules: Iterable[nn.Module]) -> list[_Layer]:
    layers = []
    for state in filter(None, map(bnb.state_of, modules)):
        lazy = list(filter(tape.is_pending, [*bnb.scales_in(state), *bnb.tables_in(state)]))
        sources = (source for tensor in lazy for source in sources_in(tensor))
        source = next((each for each in sources if isinstance(each, Scales)), None)
        layers.append(_Layer(state.absmax.numel(), state.absmax.device, lazy, source))
    return layers


def _stand_in(layer: _Layer) -> torch.Tensor:
    """A tensor that ranks can compare. One that is not lazy is never proved equal."""
    if layer.source is None:
        return torch.empty((), dtype=Scales.dtype, device="cpu").expand(layer.blocks)
    return tape.from_source(layer.source)


def _known_bits(layer: _Layer) -> np.ndarray:
    return layer.source.known_bits() if layer.source else np.full(layer.blocks, UNKNOWN, np.int32)


def _batches(layers: list[_Layer]) -> Iterator[list[_Layer]]:
    batch: list[_Layer] = []
    for layer in layers:
        if batch and sum(each.blocks for each in batch) + layer.blocks > _BATCH:
            yield batch
            batch = []
        batch.append(layer)
    if batch:
        yield batch


def _fill(layer: _Layer) -> None:
    if not (lazy := list(filter(tape.is_pending, layer.lazy))):
        return
    with tape.replaying(threads=1) as session:
        staging = tape.Staging(session)
        for tensor in lazy:
            staging.add(tensor)
    staging.commit()
    if layer.source:
        layer.source.forget()
