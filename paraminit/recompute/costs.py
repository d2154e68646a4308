"""What each block holds and recomputes in each mode, from a single forward pass."""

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
    """Compared in this order."""

    flops: int = 0
    elements: int = 0
    parked_bytes: int = 0
    lateness: int = 0
    """Breaks ties for early blocks: a late one is recomputed while most activations still live."""

    def plus(self, other: "Cost") -> "Cost":
        return Cost(*map(sum, zip(self, other, strict=True)))


@dataclass
class Option:
    """One way to run one block."""

    held: set[int] = field(default_factory=set)
    """The allocations that it keeps alive, which other blocks may keep too."""
    extra_bytes: int = 0
    cost: Cost = field(default_factory=Cost)

    def add(self, held: set[int], cost: Cost = Cost(), extra_bytes: int = 0) -> None:  # noqa: B008
        self.held |= held
        self.cost = self.cost.plus(cost)
        self.extra_bytes += extra_bytes


@dataclass
class Costs:
    sizes: list[int]
    """The bytes of each allocation."""
    always: set[int]
    """The allocations that live in any case: the outputs, and what is saved outside the blocks."""
    options: list[dict[str | None, Option]]
    """For each block, by mode. None is no checkpointing."""

    def bytes_of(self, allocations: Iterable[int]) -> int:
        return sum(self.sizes[serial] for serial in allocations)


def measure_costs(run: FakeRun, blocks: Iterable[str]) -> Costs:
    """Run the twin once with a probe in each block, which uses the twin up."""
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
    """Each checkpoint keeps the CPU generator's state, which is in host memory."""
    return torch.default_generator.get_state().numel() if device.type == "cpu" else 0


class _Saved:
    """What autograd holds in place of a saved tensor. It dies with its part of the graph."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensors = [tensor.detach()]
        self.can_park = can_park(tensor)


@dataclass
class _Record:
    """One call of a block."""

    inputs: set[int]
    saved: "weakref.WeakSet[_Saved]" = field(default_factory=weakref.WeakSet)
    kept: set[int] = field(default_factory=set)
    full: Cost = field(default_factory=Cost)
    selective: Cost = field(default_factory=Cost)


class _Probe:
    """Runs a block as a selective checkpoint does, but lets autograd save, and takes notes."""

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
        """Sum up the block's calls, and let go of what they saved."""
        plain = Option()
        full = Option(cost=Cost(lateness=2 * place))
        selective, offload = Option(cost=Cost(lateness=place)), Option(cost=Cost(lateness=place))
        state = generator_bytes(self.meter.device)
        for record in filter(lambda record: record.saved, self.records):
            full.add(record.inputs, record.full, state)
            selective.add(record.inputs | record.kept, record.selective, state)
            for saved in list(record.saved):
                held = self.meter.serials(saved.tensors)
                plain.add(held)
                if saved.can_park:
                    offload.add(set(), Cost(parked_bytes=saved.tensors[0].nbytes))
                else:
                    offload.add(held)
                saved.tensors.clear()
        return {None: plain, "selective": selective, "full": full, "offload": offload}
