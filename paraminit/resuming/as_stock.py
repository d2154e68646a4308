"""Check that reading a checkpoint by region gives exactly what `load_state_dict` would.

FSDP's own loaders can resume a full checkpoint, but they read all of it on one rank or on every
rank. Reading by region replaces them only if these checks find no way for the results to differ.
"""

from typing import Any

from torch import nn

from paraminit._compat.torch_optim import has_load_hooks
from paraminit.errors import WeightsError
from paraminit.resuming import settings
from paraminit.resuming.matching import OptimizerMatch
from paraminit.resuming.saved import COUNTERS, SavedOptimizer
from paraminit.resuming.slots import LiveOptimizer


class RegroupedError(WeightsError):
    """Parameters were saved in other groups. The stock code would match them by position."""


def check_model(model: nn.Module) -> None:
    """Raise WeightsError if the model overrides `load_state_dict`."""
    if not _is_defined_in(model.load_state_dict, "torch.nn."):
        raise _may_differ("the model has a load_state_dict of its own")


def check_optimizer(saved: SavedOptimizer, live: LiveOptimizer, match: OptimizerMatch) -> None:
    """Raise WeightsError if the optimizer's `load_state_dict` might give another result."""
    optimizer = live.optimizer
    if has_load_hooks(optimizer) or not all(
        _is_defined_in(method, "torch.optim.")
        for method in (optimizer.load_state_dict, optimizer.__setstate__)
    ):
        raise _may_differ("the optimizer has its own code for loading")
    origins = enumerate(match.origins_of_groups() or ())
    if any(groups not in ([], [number]) for number, groups in origins):
        raise RegroupedError("The parameters were saved in other groups.")
    if match.warnings or len(saved.groups) != len(optimizer.param_groups):
        raise _may_differ("the groups differ")
    for group, saved_group in zip(optimizer.param_groups, saved.groups, strict=True):
        if not settings.restores_all(optimizer, group, saved_group):
            raise _may_differ("a setting such as fused differs")
    for assignment in match.assignments:
        for member in (slot := assignment.slot).members:
            parameter = match.parameters.get(member.name)
            if parameter is None or optimizer.param_groups[parameter.group] is not slot.group:
                raise _may_differ("the groups differ")
            # `load_state_dict` casts all counters but the step to the parameter's dtype.
            if assignment.uncut_state or (parameter.state.keys() & COUNTERS) - {"step"}:
                raise _may_differ("the state is not moments and a step")


def _is_defined_in(method: Any, package: str) -> bool:
    return getattr(method, "__module__", "").startswith(package)


def _may_differ(cause: str) -> WeightsError:
    return WeightsError(f"Reading by region may not give the stock result, since {cause}.")
