"""Measure what each block keeps alive and recomputes in each mode, in a single forward pass.

Each block runs under a `_Probe`, which records the block's inputs, the tensors that autograd saves,
and the outputs that a selective checkpoint would keep. Allocations are identified by the meter's
serial numbers, so one that several blocks keep alive is counted only once.
"""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from paraminit._compat.torch_ops import tensors_in_tree
from paraminit.recompute.forward import RecomputedCall, install
from paraminit.recompute.offload import can_park
from paraminit.simulate.fake import FakeRun
from paraminit.simulate.meter import Meter


class Cost(NamedTuple):
    """The extra work of checkpointing. Costs compare field by field, in this order."""

    flops: int = 0
    elements: int = 0
    """How many elements the cheap operators write again."""
    parked_bytes: int = 0
    """The bytes that are offloaded to the host."""
    lateness: int = 0
    """Breaks ties in favor of early blocks: a late block is recomputed while most activations are
    still alive.
    """

    def plus(self, other: "Cost") -> "Cost":
        return Cost(*map(sum, zip(self, other, strict=True)))


@dataclass
class Option:
    """One way to run one block."""

    serials: set[int] = field(default_factory=set)
    """The allocations that this option keeps alive, which other blocks may keep alive too."""
    extra_bytes: int = 0
    """The bytes of saved generator states, which the meter does not see."""
    cost: Cost = field(default_factory=Cost)

    def add(self, serials: set[int], cost: Cost = Cost(), extra_bytes: int = 0) -> None:  # noqa: B008
        self.serials |= serials
        self.cost = self.cost.plus(cost)
        self.extra_bytes += extra_bytes


@dataclass
class Costs:
    """The measurements of all blocks. Allocations are identified by their index in `sizes`."""

    sizes: list[int]
    """The bytes of each allocation."""
    always: set[int]
    """The allocations that live in any case: the outputs, and what is saved outside the blocks."""
    options: list[dict[str | None, Option]]
    """Each block's options, by mode. The mode None means no checkpointing."""

    def bytes_of(self, allocations: Iterable[int]) -> int:
        return sum(self.sizes[serial] for serial in allocations)


def measure_costs(run: FakeRun, blocks: Iterable[str]) -> Costs:
    """Run the twin's forward once, with a probe on each block. The twin cannot be reused."""
    install(run.model, {})
    meter = Meter(run.device)
    probes = [_Probe(run.model.get_submodule(name), meter) for name in blocks]
    with meter:
        output = run.forward()
        options = [probe.options(place) for place, probe in enumerate(probes, 1)]
        always = meter.alive()
    del output
    return Costs(meter.sizes, always, options)


def generator_bytes(device: torch.device) -> int:
    """Return the bytes on `device` of the CPU generator's state, which each checkpoint saves."""
    return torch.default_generator.get_state().numel() if device.type == "cpu" else 0


class _Saved:
    """Stands in for a tensor that autograd saves. It is freed with its part of the graph."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensors = [tensor.detach()]
        self.can_park = can_park(tensor)


@dataclass
class _Record:
    """One call of a block. `kept` has the outputs that a selective checkpoint would keep."""

    inputs: set[int]
    saved: "weakref.WeakSet[_Saved]" = field(default_factory=weakref.WeakSet)
    kept: set[int] = field(default_factory=set)
    full: Cost = field(default_factory=Cost)
    selective: Cost = field(default_factory=Cost)


class _Probe:
    """Runs a block as a selective checkpoint does, but lets autograd save, and records both."""

    def __init__(self, module: nn.Module, meter: Meter) -> None:
        self.meter = meter
        self.records: list[_Record] = []
        vars(module)["forward"] = partial(self._run, module, module.forward)

    def _run(
        self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        meter, call = self.meter, RecomputedCall(module, forward, args, kwargs, True, {})
        record = _Record(meter.serials(call.tensors()))
        start = end = len(meter.flops), meter.elements

        def pack(tensor: Tensor) -> _Saved:
            nonlocal end
            # Recomputation stops at the last tensor that is saved.
            end = len(meter.flops), meter.elements
            record.saved.add(saved := _Saved(tensor))
            return saved

        with saved_tensors_hooks(pack, lambda saved: saved.tensors[0]):
            output = call.run()
        assert call.snapshot is not None and call.kept is not None
        kept = call.kept.outputs
        flops, elements = meter.flops[start[0] : end[0]], end[1] - start[1]
        record.inputs |= meter.serials(call.snapshot.tensors())
        record.kept = meter.serials(tensors_in_tree([outputs for _, outputs in kept.values()]))
        record.full = Cost(sum(flops), elements)
        record.selective = Cost(sum(n for i, n in enumerate(flops) if i not in kept), elements)
        self.records.append(record)
        return output

    def options(self, place: int) -> dict[str | None, Option]:
        """Return the block's option in each mode, over all its calls, and free what they saved.

        `place` is the block's position in the model, from 1.
        """
        plain = Option()
        full = Option(cost=Cost(lateness=2 * place))
        selective, offload = Option(cost=Cost(lateness=place)), Option(cost=Cost(lateness=place))
        rng_bytes = generator_bytes(self.meter.device)
        for record in self.records:
            if not record.saved:
                continue
            full.add(record.inputs, record.full, rng_bytes)
            selective.add(record.inputs | record.kept, record.selective, rng_bytes)
            for saved in list(record.saved):
                serials = self.meter.serials(saved.tensors)
                plain.add(serials)
                if saved.can_park:
                    offload.add(set(), Cost(parked_bytes=saved.tensors[0].nbytes))
                else:
                    offload.add(serials)
                saved.tensors.clear()
        return {None: plain, "selective": selective, "full": full, "offload": offload}
