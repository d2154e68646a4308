"""Private parts of optimizers and schedulers. tests/compat/test_resuming.py checks each."""

from collections.abc import Mapping
from typing import Any

import torch


def has_load_hooks(optimizer: Any) -> bool:
    before = optimizer._optimizer_load_state_dict_pre_hooks
    return bool(before or optimizer._optimizer_load_state_dict_post_hooks)


# The lists in torch's schedulers that have an item for each of the optimizer's groups.
BY_GROUP = {"base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs"}
BY_GROUP |= {"base_momentums", "max_momentums"}
# The key for the states of the schedulers inside a `SequentialLR` or a `ChainedScheduler`.
INNER = "_schedulers"
# The only key in the state of a scheduler from DeepSpeed's config. Its value is one less than the
# number of steps taken.
DEEPSPEED_POSITION = "last_batch_iteration"


def is_of_deepspeed(state: object) -> bool:
    """Return whether `state` is the state of a scheduler from DeepSpeed's config."""
    return isinstance(state, Mapping) and set(state) == {DEEPSPEED_POSITION}


def is_of_stateless_lambdas(state: object) -> bool:
    """Return whether `state` is the state of a `LambdaLR` whose functions have no state."""
    if not isinstance(state, Mapping) or "last_epoch" not in state:
        return False
    return "lr_lambdas" in state and not any(state["lr_lambdas"])


def move_lambdas_to(scheduler: torch.optim.lr_scheduler.LambdaLR, steps: int) -> list[Any]:
    """Give `scheduler` its state after `steps` steps, and return each group's learning rate."""
    pairs = zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
    rates = [base * factor(steps) for base, factor in pairs]
    position = {"last_epoch": steps, "_step_count": steps + 1, "_last_lr": rates}
    scheduler.load_state_dict(scheduler.state_dict() | position)
    return rates
