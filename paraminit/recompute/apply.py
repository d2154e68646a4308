"""The entry points: choose a policy, and install it on a model."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from paraminit import engines
from paraminit.base.sizes import parse_size
from paraminit.modules.matcher import Selector, plain_name, suggestion
from paraminit.modules.selector import find_blocks
from paraminit.recompute.policy import MODES, BlockPolicy
from paraminit.recompute.targets import modules_by_name, no_blocks_error, resolve


def apply_block_checkpointing(
    model: nn.Module,
    target: Any = None,
    *,
    blocks: "Selector | None" = None,
    mode: str = "full",
    budget: int | str | None = None,
    example_inputs: Any = None,
    offload: bool = False,
) -> BlockPolicy:
    """Choose what the backward pass recomputes. This works in place, and renames no parameter.

    The model may be lazy or sharded. A second call replaces the policy of the first.

    Args:
        model: The model.
        target: Which blocks, or which parts of them: `"all"` (the default), `"none"`, a count, a
            list of block numbers, `"first-2, last-1"`, `"middle-4"`, `"range-2-5"`, `"every-3"`,
            classes, their names or roles, `{class: numbers}`, `{mode: target}`, a predicate of
            (module, block number, last number), or an earlier result.
        blocks: What the blocks are, if not the model's repeated units.
        mode: `"full"` keeps a module's inputs only. `"selective"` keeps matmul and attention
            outputs too. `"offload"` recomputes nothing and parks saved tensors in host memory.
        budget: Instead of a target, the bytes that a forward pass may leave allocated, such as
            `"6GiB"`. The blocks and modes that fit it at the least recomputation are chosen.
        example_inputs: One rank's largest batch: a dict of keyword arguments, a tuple of positional
            ones, or a tensor. With it, the result predicts memory. Make the call under the
            autocast that you train with.
        offload: Whether a budget may be met by offloading.

    Returns:
        What was done. It prints block by block, and its `target` is plain data.
    """
    from paraminit.recompute.forward import install

    policy = choose_policy(model, target, blocks, mode, budget, example_inputs, offload)
    install(_bare(model), policy.modes)
    return policy


def choose_policy(
    model: nn.Module,
    target: Any = None,
    blocks: "Selector | None" = None,
    mode: str = "full",
    budget: int | str | None = None,
    example_inputs: Any = None,
    offload: bool = False,
) -> BlockPolicy:
    """Return or raise what `apply_block_checkpointing` would, without changing the model."""
    _check_options(target, mode, budget, example_inputs, offload)
    model = _bare(model)
    model_blocks = find_blocks(model, blocks)
    policy = BlockPolicy({}, tuple(plain_name(block.name) for block in model_blocks))
    if budget is None:
        policy = replace(policy, modes=resolve(model, model_blocks, target, mode))
    if example_inputs is None:
        return policy

    from paraminit.recompute.budget import fit_budget, predict

    if budget is None:
        return predict(model, policy, example_inputs)
    if not model_blocks:
        raise no_blocks_error(model)
    numbers = [block.index for block in model_blocks]
    return fit_budget(model, policy, numbers, parse_size(budget), example_inputs, offload)


def checkpoint_policy(
    model: nn.Module, target: Any = None, *, blocks: "Selector | None" = None
) -> Callable[[nn.Module], bool]:
    """Return a `check_fn` for `apply_activation_checkpointing` that selects `target`'s modules."""
    names = choose_policy(model, target, blocks=blocks).modes
    modules = modules_by_name(_bare(model))
    chosen = weakref.WeakSet(modules[name] for name in names)
    return lambda module: module in chosen


def _check_options(target: Any, mode: str, budget: Any, example_inputs: Any, offload: bool) -> None:
    if mode not in MODES:
        raise ValueError(
            f"mode={mode!r} is not one of {', '.join(MODES)}.{suggestion(str(mode), MODES)} "
            "To mix modes, use them as the target's keys: {'full': 'first-2', 'selective': [5]}."
        )
    if budget is None:
        if offload:
            raise ValueError("offload=True goes with a budget. With a target, use mode='offload'.")
        return
    parse_size(budget)
    if target is not None or mode != "full":
        raise ValueError(
            "A budget chooses the blocks and their modes itself, so leave out `target` and `mode`. "
            "blocks= narrows its choice, and offload=True lets it offload."
        )
    if example_inputs is None:
        raise ValueError("A budget needs example_inputs=, since activations depend on the batch.")


def _bare(model: nn.Module) -> nn.Module:
    """Return the model inside any engine's wrapper."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be an nn.Module, not {type(model).__name__}.")
    return engines.inner_model(model)
