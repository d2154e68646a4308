"""Give the 4-bit layers of a lazy model their scales, once their codes have been filled.

Every rank holds all of a layer's scales. If the weight was quantized here, a rank has computed only
the scales of the quantization blocks in its own shard (tape/four_bit.py), so the ranks all-reduce
what they know. If the checkpoint is in 4 bits already, each rank reads a share of its scales and
tables, and the ranks all-gather them (fill/split_reads.py). Both exchanges are used only for
tensors that are proved equal on all ranks. Otherwise each rank reads the rest itself.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from paraminit import tape
from paraminit._compat import bnb
from paraminit.engines.interface import Groups
from paraminit.fill import split_reads
from paraminit.fill.broadcast import Broadcast, targets_of
from paraminit.ranks import devices
from paraminit.ranks.peers import Ballot, Peers
from paraminit.tape.four_bit import UNKNOWN, Scales
from paraminit.tape.provenance import sources_in

# The most scales in one collective, unless one layer has more.
_BATCH = 1 << 20


class _Layer(NamedTuple):
    """The quantization state of one 4-bit layer. `blocks` is the number of its scales."""

    blocks: int
    device: torch.device
    tensors: list[torch.Tensor]
    """Its scales, and its "tables": the lookup tables that give the value of each code."""
    source: Scales | None
    """None if the scales have values already, or are read from a checkpoint."""
    is_stored: bool
    """Whether its scales or tables have yet to be read from a checkpoint."""

    @property
    def lazy(self) -> list[torch.Tensor]:
        return list(filter(tape.is_pending, self.tensors))


def fill_known(modules: Iterable[nn.Module], whole_weights: Iterable[torch.Tensor]) -> None:
    """Fill the scales that no other rank would help with, such as those of `whole_weights`."""
    for state in filter(None, map(bnb.state_of_weight, whole_weights)):
        _fill(_layer_of(state))
    for layer in _layers_in(modules):
        if not layer.is_stored and (layer.source is None or layer.source.is_known):
            _fill(layer)


def exchange_and_fill(modules: Iterable[nn.Module], groups: Groups) -> None:
    """Fill the scales of all 4-bit layers among `modules`, sharing the work between ranks.

    If there is any 4-bit layer, whether lazy or not, all ranks must call it.
    """
    if not (layers := _layers_in(modules)):
        return
    peers = Peers(groups)
    with devices.current(layers[0].device):
        # First ask whether any rank has a lazy layer, which is much cheaper than comparing layers.
        with peers.together() as vote:
            vote.number = int(any(layer.lazy for layer in layers))
        if vote.is_unanimous and not vote.number:
            return
        proved = _proved_equal(layers, groups) if peers else set()
        with peers.together() as ballot:
            computed = [layer for number, layer in enumerate(layers) if _name(number) in proved]
            _share_computed(computed, peers, ballot)
            _share_stored(layers, proved, peers, ballot)
            for layer in layers:
                _fill(layer)


def _proved_equal(layers: list[_Layer], groups: Groups) -> set[str]:
    """Return the `_name`s of the computed scales and checkpoint tensors that are proved equal."""
    offers = {}
    for number, layer in enumerate(layers):
        blank = _blank((layer.blocks,), Scales.dtype)
        offers[_name(number)] = tape.from_source(layer.source) if layer.source else blank
        for index, tensor in enumerate(layer.tensors):
            offer = tensor if layer.is_stored else _blank(tensor.shape, tensor.dtype)
            offers[_name(number, index)] = offer
    proof = Broadcast(targets_of(offers), groups, fixed=offers)
    return offers.keys() - {target.name for target in proof.unproved}


def _share_computed(layers: list[_Layer], peers: Peers, ballot: Ballot) -> None:
    """All-reduce the scales that each rank computed for its own shard, and fill the layers."""
    for batch in _batches(layers):
        known = np.concatenate([_known_bits(layer) for layer in batch])
        with peers.collectives(ballot):
            bits = peers.reduce(torch.from_numpy(known), dist.ReduceOp.MAX)
        for layer, part in zip(batch, bits.split([member.blocks for member in batch]), strict=True):
            if layer.source:
                layer.source.learn(part.numpy())
            _fill(layer)


def _share_stored(
    layers: list[_Layer], proved: Collection[str], peers: Peers, ballot: Ballot
) -> None:
    """Read the `proved` checkpoint tensors in shares, all-gather them, and fill the layers."""
    shared = []
    for number, layer in enumerate(layers):
        tensors = [t for index, t in enumerate(layer.tensors) if _name(number, index) in proved]
        if tensors:
            shared.append(layer._replace(tensors=tensors))
    if not shared:
        return
    # Layers may share a table, which would no longer be lazy by a later batch.
    recordings = {id(t): tape.source_of(t) for layer in shared for t in layer.tensors}
    ranks = split_reads.ranks_among(peers, ballot)
    for batch in _batches(shared):
        tensors = [tensor for layer in batch for tensor in layer.tensors]
        sources = [recordings[id(tensor)] for tensor in tensors]
        everything = split_reads.read_together(sources, ranks, peers, ballot)
        for tensor, values in zip(tensors, everything, strict=True):
            if tape.is_pending(tensor):
                tape.set_values(tensor, values)
        for layer in batch:
            _fill(layer)


def _layers_in(modules: Iterable[nn.Module]) -> list[_Layer]:
    return [_layer_of(state) for state in filter(None, map(bnb.state_of, modules))]


def _layer_of(state: Any) -> _Layer:
    tensors = [*bnb.scales_in(state), *bnb.tables_in(state)]
    sources = [s for t in filter(tape.is_pending, tensors) for s in sources_in(t)]
    source = next((s for s in sources if isinstance(s, Scales)), None)
    is_stored = bool(sources) and source is None
    return _Layer(state.absmax.numel(), state.absmax.device, tensors, source, is_stored)


def _name(layer: int, tensor: int | None = None) -> str:
    """Return the comparison's name for a layer's computed scales, or for one of its `tensors`."""
    return f"{layer}.{'computed' if tensor is None else tensor}"


def _blank(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Return a dummy to offer where this rank has nothing to share.

    All ranks must offer the same shapes and dtypes. The dummy is real, so it is never proved equal.
    """
    return torch.empty((), dtype=dtype, device="cpu").expand(shape)


def _known_bits(layer: _Layer) -> np.ndarray:
    """Return the layer's scales as int32 bits, with `UNKNOWN` for those that this rank lacks."""
    return layer.source.known_bits() if layer.source else np.full(layer.blocks, UNKNOWN, np.int32)


def _batches(layers: list[_Layer]) -> Iterator[list[_Layer]]:
    """Group the layers into batches of at most `_BATCH` scales, unless one layer has more."""
    batch: list[_Layer] = []
    for layer in layers:
        if batch and sum(member.blocks for member in batch) + layer.blocks > _BATCH:
            yield batch
            batch = []
        batch.append(layer)
    if batch:
        yield batch


def _fill(layer: _Layer) -> None:
    """Fill the layer's scales and tables that are still lazy, on this rank alone."""
    if not (lazy := layer.lazy):
        return
    with tape.replaying(threads=1) as session:
        staging = tape.Staging(session)
        for tensor in lazy:
            staging.add(tensor)
    staging.commit()
    if layer.source:
        layer.source.forget()
