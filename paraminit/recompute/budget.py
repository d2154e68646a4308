"""Predict a policy's memory, and choose the policy that fits a budget.

One forward pass on fake tensors measures each block's cost in each mode (costs.py), and search.py
lists the best combinations. The cheapest that should fit is then traced to confirm it.
"""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from paraminit.base.sizes import format_size
from paraminit.recompute.costs import generator_bytes, measure_costs
from paraminit.recompute.forward import install
from paraminit.recompute.policy import BlockPolicy
from paraminit.recompute.search import best_candidates
from paraminit.simulate.fake import FakeRun, measure_on_fakes
from paraminit.simulate.meter import Meter


def fit_budget(
    model: nn.Module,
    empty: BlockPolicy,
    numbers: list[int],
    budget: int,
    example_inputs: Any,
    offload: bool,
) -> BlockPolicy:
    """Return the cheapest policy within `budget`.

    `empty` is a policy that names the blocks and has no modes. `numbers` has each block's number
    within its stack.
    """
    costs = measure_on_fakes(model, example_inputs, lambda run: measure_costs(run, empty.blocks))
    allowed = [None, "selective", "full"]
    if offload:
        allowed.append("offload")
    first_n = [["full" if i < n else None for i in numbers] for n in range(max(numbers) + 2)]
    candidates = best_candidates(costs, allowed, also=first_n)
    # Trace a candidate to confirm its estimate. If it needs more than estimated, assume that the
    # next candidate exceeds its estimate by as much.
    excess = 0
    while True:
        candidate = next(
            (c for c in reversed(candidates) if c.bytes + excess <= budget), candidates[0]
        )
        modes = {
            name: mode for name, mode in zip(empty.blocks, candidate.modes, strict=True) if mode
        }
        policy = predict(model, replace(empty, modes=modes), example_inputs)
        assert policy.activation_bytes is not None
        if policy.activation_bytes <= budget:
            return policy
        if candidate is candidates[0]:
            raise _impossible(budget, policy.activation_bytes, offload)
        excess = policy.activation_bytes - candidate.bytes


def predict(model: nn.Module, policy: BlockPolicy, example_inputs: Any) -> BlockPolicy:
    """Return `policy` with the memory and FLOPs of a training step on fake tensors."""
    return measure_on_fakes(model, example_inputs, lambda run: _step(run, policy))


def _step(run: FakeRun, policy: BlockPolicy) -> BlockPolicy:
    install(run.model, policy.modes)
    checkpoints: list[nn.Module] = []
    for name, mode in policy.modes.items():
        if mode != "offload":
            module = run.model.get_submodule(name)
            module.register_forward_pre_hook(lambda module, _: checkpoints.append(module))
    for parameter in run.model.parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(_drop_gradient)
    with Meter(run.device) as meter:
        output = run.forward()
        rng_bytes = len(checkpoints) * generator_bytes(run.device)
        live_bytes, forward_ops = meter.bytes, len(meter.flops)
        run.backward(output)
    return replace(
        policy,
        activation_bytes=live_bytes + rng_bytes,
        peak_bytes=meter.peak + rng_bytes,
        recomputed_flops=sum(meter.flops[forward_ops:]),
    )


def _drop_gradient(parameter: Tensor) -> None:
    parameter.grad = None


def _impossible(budget: int, least: int, offload: bool) -> ValueError:
    other = "" if offload else ", allow offload=True"
    return ValueError(
        f"The activations cannot fit a budget of {format_size(budget)}: the least possible is "
        f"{format_size(least)} ({least} bytes), for the blocks' inputs and what lies outside the "
        f"blocks. Raise the budget{other}, or use a smaller batch."
    )
