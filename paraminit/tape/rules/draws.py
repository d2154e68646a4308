"""Rules for random fills: record the generator's position, and jump the generator past the fill."""

from typing import Any

import torch

from paraminit import rng
from paraminit._compat.frames import user_site
from paraminit.tape.graph import CPU, Drawn, Ref
from paraminit.tape.rules.memory import allocate
from paraminit.tape.rules.operation import Operation, assign, check_writable
from paraminit.tape.rules.registry import RULES, overload, rule
from paraminit.tape.rules.whole import record_whole
from paraminit.tape.tensor.placeholder import Placeholder

_FILLS = {
    "normal": ("normal_", ("mean", "std")),
    "uniform": ("uniform_", ("from", "to")),
    "random": ("random_.from", ("from", "to")),
    "bernoulli": ("bernoulli_.float", ("p",)),
    "exponential": ("exponential_", ("lambd",)),
}


def _draw(call: Operation, target: Placeholder, kind: str, params: tuple[Any, ...]) -> Any:
    """Record a random fill of `target`. If rng/ cannot slice it, record it as a whole call."""
    check_writable(target)
    cell, view, generator = target._cell, target._view, call["generator"]
    label = f"{kind}_({', '.join(f'{value:g}' for value in params)})"
    draw = rng.plan_draw(kind, cell.dtype, view.numel, params, view.is_contiguous)
    is_on_host = call.runs_on == CPU and (generator is None or generator.device.type == "cpu")
    if draw is None or not is_on_host:
        op = overload(_FILLS[kind][0])
        fill = Operation(op, (target, *params), {"generator": generator}, call.block)
        return record_whole(fill, label)
    position = rng.skip(generator or torch.default_generator, draw)
    assign(cell, view, [Ref(Drawn(draw, position, label, user_site()), view.packed())])
    return target


@rule(" ".join(name for name, _ in _FILLS.values()))
def _fill_in_place(call: Operation) -> Any:
    kind = call.traits.name.rstrip("_")
    params = tuple(call[name] for name in _FILLS[kind][1])
    return NotImplemented if None in params else _draw(call, call["self"], kind, params)


@rule("randn randn.generator randn_like randn_like.generator")
@rule("rand rand.generator rand_like rand_like.generator")
def _standard(call: Operation) -> Any:
    kind = "normal" if call.traits.name.startswith("randn") else "uniform"
    return _draw(call, allocate(call), kind, (0.0, 1.0))


@rule("normal.float_float")
def _normal(call: Operation) -> Any:
    return _draw(call, allocate(call), "normal", (call["mean"], call["std"]))


@rule("randint randint.generator randint.low randint.low_generator")
def _randint(call: Operation) -> Any:
    return _draw(call, allocate(call, torch.int64), "random", (call["low"] or 0, call["high"]))


def record_on_device(call: Operation) -> Any:
    """Record an accelerator's operator as a whole call.

    A random factory is recorded as an allocation and an in-place fill, which draw the same values.
    """
    is_draw = RULES.get(call.op) in (_fill_in_place, _standard, _normal, _randint)
    result = RULES[call.op](call) if is_draw else NotImplemented
    return record_whole(call) if result is NotImplemented else result
