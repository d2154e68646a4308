"""A saved scheduler's state, for a job with other groups or with another kind of scheduler.

A scheduler keeps lists with an item for each of the optimizer's groups. Engines drop empty groups,
and a script may reorder or split them, so each group gets the item of the saved group that had its
parameters. A scheduler from DeepSpeed's config and a `LambdaLR` both compute their rates from the
count of steps alone, so each can go on at the other's step, with its own rates.
"""

import contextlib
import copy
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from paraminit._compat import torch_optim
from paraminit.introspection import is_instance
from paraminit.resuming import settings
from paraminit.resuming.saved import SavedOptimizer
from paraminit.weights.checkpoint import refuse


class Schedule:
    """Making one checks the saved state, and changes nothing.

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
        self.summary, own = "the scheduler", scheduler.state_dict()
        lacking = sorted(key for key in own.keys() - state.keys() if not key.startswith("_"))
        if not lacking:
            self._state = self._regrouped(state, own)
            return
        steps, per_step = _steps_taken(state, saved), _calls_per_step(scheduler)
        if steps is None or per_step is None:
            cause = f"its scheduler is of another kind than this one, and has no {lacking[0]}."
            raise refuse(saved.label, f"{cause} Resume with the scheduler that saved it.")
        self._position = steps * per_step
        kind = type(self._scheduler).__name__
        self.summary = f"the scheduler's step {steps}, with the rates of this job's own {kind}"

    def restore(self, undo: contextlib.ExitStack) -> None:
        """Apart from `commit`, since a scheduler's own code may fail."""
        undo.callback(self._scheduler.load_state_dict, copy.deepcopy(self._scheduler.state_dict()))
        if self._position is None:
            self._scheduler.load_state_dict(self._state)
            return
        for group in self._scheduler.optimizer.param_groups:
            own = {key: copy.deepcopy(group[key]) for key in ("lr", "betas") if key in group}
            undo.callback(settings.put_settings, group, own)
        self.commit()

    def commit(self) -> None:
        """Call it after the groups get their saved settings, which hold the old schedule's rate."""
        if self._position is None:
            return
        if not isinstance(self._scheduler, LambdaLR):
            self._scheduler.step(self._position - 1)
            return
        rates = torch_optim.move_lambdas_to(self._scheduler, self._position)
        for group, rate in zip(self._scheduler.optimizer.param_groups, rates, strict=True):
            settings.put_settings(group, {"lr": rate})

    def _regrouped(self, state: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
        new = dict(state)
        for key, theirs in state.items():
            ours = own.get(key)
            if not (isinstance(theirs, list) and isinstance(ours, list)):
                continue
            if key == torch_optim.INNER:
                if len(theirs) != len(ours):
                    cause = f"its scheduler has {len(theirs)} inside, and this one has {len(ours)}."
                    raise refuse(self._saved.label, f"{cause} Resume with the one that saved it.")
                new[key] = list(map(self._regrouped, theirs, ours))
            elif key in torch_optim.BY_GROUP:
                new[key] = self._by_group(key, theirs, ours)
            elif self._has_lengths_of_groups(theirs, ours) and not settings.is_same(theirs, ours):
                # In another library's scheduler, only the lengths show what a list is for. One that
                # is the same in both jobs, such as a list of milestones, stays in its order.
                new[key] = self._by_group(key, theirs, ours)
        return new

    def _has_lengths_of_groups(self, theirs: list[Any], ours: list[Any]) -> bool:
        if self._origins is None:
            return False
        return (len(theirs), len(ours)) == (len(self._saved.groups), len(self._origins))

    def _by_group(self, key: str, theirs: list[Any], ours: list[Any]) -> list[Any]:
        if self._origins is not None and self._has_lengths_of_groups(theirs, ours):
            choices = [[theirs[at] for at in each] for each in self._origins]
        elif len(theirs) == len(ours):  # nothing names the groups, so they go by position
            return theirs
        else:
            choices = [theirs] * len(ours)
        if any(not settings.is_same(item, items[0]) for items in choices for item in items):
            raise refuse(
                self._saved.label,
                f"its scheduler has {theirs} as {key} for its groups, and a group of this "
                "optimizer would need several of those values. Resume with the saved groups.",
            )
        # A group without saved parameters keeps its own item.
        return [items[0] if items else own for items, own in zip(choices, ours, strict=True)]


def _steps_taken(state: dict[str, Any], saved: SavedOptimizer) -> int | None:
    """None unless the saved state is only a position, and shows the optimizer's steps."""
    if torch_optim.is_of_deepspeed(state):
        return state[torch_optim.DEEPSPEED_POSITION] + 1
    if not torch_optim.is_of_stateless_lambdas(state):
        return None
    if saved.is_of_trainer:
        return state["last_epoch"]
    # Accelerate may have stepped the scheduler once for each rank, so the optimizer is asked.
    steps = (each.state.get("step") for each in saved.parameters.values())
    return max((int(step) for step in steps if step is not None), default=None)


def _calls_per_step(scheduler: Any) -> int | None:
    """How far each step of the optimizer moves it. None unless its state is only a position."""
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
