"""Restore a saved scheduler in a job that has other groups or another kind of scheduler.

A scheduler keeps lists with an item for each of the optimizer's groups. Engines drop empty groups,
and a script may reorder or split groups, so each live group gets the item of the saved group that
had its parameters.

A scheduler from DeepSpeed's config and a `LambdaLR` both compute their rates from the step count
alone. So either can continue from the other's step, with its own rates. That count is the
scheduler's *position*.
"""

import contextlib
import copy
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from paraminit._compat import torch_optim
from paraminit.introspection import is_instance
from paraminit.resuming import settings
from paraminit.resuming.saved import SavedOptimizer
from paraminit.weights.checkpoint import load_error


class Schedule:
    """Restores one scheduler. The constructor only checks the saved state.

    Attributes:
        summary: What is restored, for the log.
    """

    def __init__(
        self,
        scheduler: Any,
        state: dict[str, Any],
        saved: SavedOptimizer,
        origins: list[list[int]] | None,
    ) -> None:
        """`origins` has, for each live group, the saved groups that its parameters were in."""
        self._scheduler, self._saved, self._origins = _unwrapped(scheduler), saved, origins
        self._position: int | None = None
        self.summary, live_state = "the scheduler", scheduler.state_dict()
        lacking = sorted(key for key in live_state.keys() - state.keys() if not key.startswith("_"))
        if not lacking:
            self._state = self._regrouped(state, live_state)
            return
        steps, per_step = _steps_taken(state, saved), _calls_per_step(scheduler)
        if steps is None or per_step is None:
            cause = f"its scheduler is of another kind than this one, and has no {lacking[0]}."
            raise load_error(saved.label, f"{cause} Resume with the scheduler that saved it.")
        self._position = steps * per_step
        kind = type(self._scheduler).__name__
        self.summary = f"the scheduler's step {steps}, with the rates of this job's own {kind}"

    def restore(self, undo: contextlib.ExitStack) -> None:
        """Load the saved state or position into the scheduler, and register the rollback on `undo`.

        This is separate from `commit`, since a scheduler's own code may fail.
        """
        undo.callback(self._scheduler.load_state_dict, copy.deepcopy(self._scheduler.state_dict()))
        if self._position is None:
            self._scheduler.load_state_dict(self._state)
            return
        for group in self._scheduler.optimizer.param_groups:
            rates = {key: copy.deepcopy(group[key]) for key in ("lr", "betas") if key in group}
            undo.callback(settings.put_settings, group, rates)
        self.commit()

    def commit(self) -> None:
        """Move a scheduler of another kind to the saved step, and set the groups' rates.

        Call it after the groups get their saved settings, which include the old schedule's rate.
        """
        if self._position is None:
            return
        if not isinstance(self._scheduler, LambdaLR):
            self._scheduler.step(self._position - 1)
            return
        rates = torch_optim.move_lambdas_to(self._scheduler, self._position)
        for group, rate in zip(self._scheduler.optimizer.param_groups, rates, strict=True):
            settings.put_settings(group, {"lr": rate})

    def _regrouped(self, state: dict[str, Any], live_state: dict[str, Any]) -> dict[str, Any]:
        """Return the saved `state`, with its per-group lists rearranged for the live groups."""
        new = dict(state)
        for key, saved_items in state.items():
            live_items = live_state.get(key)
            if not (isinstance(saved_items, list) and isinstance(live_items, list)):
                continue
            if key == torch_optim.INNER:
                if len(saved_items) != len(live_items):
                    cause = (
                        f"its scheduler has {len(saved_items)} inside, "
                        f"and this one has {len(live_items)}."
                    )
                    raise load_error(
                        self._saved.label, f"{cause} Resume with the one that saved it."
                    )
                new[key] = list(map(self._regrouped, saved_items, live_items))
            elif key in torch_optim.BY_GROUP:
                new[key] = self._by_group(key, saved_items, live_items)
            elif self._has_lengths_of_groups(saved_items, live_items) and not settings.is_same(
                saved_items, live_items
            ):
                # In another library's scheduler, only a list's length shows that it is per group. A
                # list that is the same in both jobs, such as milestones, keeps its order.
                new[key] = self._by_group(key, saved_items, live_items)
        return new

    def _has_lengths_of_groups(self, saved_items: list[Any], live_items: list[Any]) -> bool:
        if self._origins is None:
            return False
        return (len(saved_items), len(live_items)) == (len(self._saved.groups), len(self._origins))

    def _by_group(self, key: str, saved_items: list[Any], live_items: list[Any]) -> list[Any]:
        """Return the saved item for each live group. Raise if a group would need several items."""
        if self._origins is not None and self._has_lengths_of_groups(saved_items, live_items):
            choices = [[saved_items[index] for index in origins] for origins in self._origins]
        elif len(saved_items) == len(
            live_items
        ):  # nothing names the groups, so they go by position
            return saved_items
        else:
            choices = [saved_items] * len(live_items)
        if any(not settings.is_same(item, items[0]) for items in choices for item in items):
            raise load_error(
                self._saved.label,
                f"its scheduler has {saved_items} as {key} for its groups, and a group of this "
                "optimizer would need several of those values. Resume with the saved groups.",
            )
        # A group without saved parameters keeps its own item.
        return [
            items[0] if items else live_item
            for items, live_item in zip(choices, live_items, strict=True)
        ]


def _steps_taken(state: dict[str, Any], saved: SavedOptimizer) -> int | None:
    """Return the number of optimizer steps, or None unless the saved state is only a position."""
    if torch_optim.is_of_deepspeed(state):
        return state[torch_optim.DEEPSPEED_POSITION] + 1
    if not torch_optim.is_of_stateless_lambdas(state):
        return None
    if saved.is_of_trainer:
        return state["last_epoch"]
    # Accelerate may have stepped the scheduler once for each rank, so use the optimizer's step.
    steps = (parameter.state.get("step") for parameter in saved.parameters.values())
    return max((int(step) for step in steps if step is not None), default=None)


def _calls_per_step(scheduler: Any) -> int | None:
    """Return how often the scheduler is stepped for each step of the optimizer.

    Return None if that is unknown, or if the scheduler's state is more than a position.
    """
    inner, state = _unwrapped(scheduler), scheduler.state_dict()
    if torch_optim.is_of_deepspeed(state):
        return 1
    if not (isinstance(inner, LambdaLR) and torch_optim.is_of_stateless_lambdas(state)):
        return None
    is_stepped_by_engine = is_instance(
        scheduler, "accelerate.utils.deepspeed", "DeepSpeedSchedulerWrapper"
    )
    if inner is scheduler or is_stepped_by_engine:
        return 1
    if not scheduler.step_with_optimizer:
        return None  # the script steps it, perhaps once an epoch
    from accelerate import PartialState

    return 1 if scheduler.split_batches else PartialState().num_processes


def _unwrapped(scheduler: Any) -> Any:
    while is_instance(scheduler, "accelerate.scheduler", "AcceleratedScheduler"):
        scheduler = scheduler.scheduler
    return scheduler
