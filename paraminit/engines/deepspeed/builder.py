"""Fill a model for a DeepSpeed config, in `InitContext(deepspeed=)`, `materialize` or `prepare`.

A model is filled at once if this rank's part is known: the whole model below stage 3, or its
partitions at stage 3. If the engine is going to split the model, or the ranks hold different layers
or slices, the model stays lazy until the engine starts (start.py).

The ranks compare only the tensors that DeepSpeed would make equal. Buffers are never compared,
since DeepSpeed never sends them. Below stage 3, parameters are compared only if `group=` is given:
DeepSpeed broadcasts them itself later, within groups that `mpu=` may still change.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from paraminit._compat import zero, zero_layouts, zero_start
from paraminit.engines.deepspeed import filling, gathering, placement_keys, start
from paraminit.engines.deepspeed.config import ZeroConfig
from paraminit.engines.interface import Fill, Filler
from paraminit.engines.tools import Tools
from paraminit.errors import RankMismatchError
from paraminit.managed.binding import bind
from paraminit.managed.laziness import is_lazy
from paraminit.managed.notes import notes_of
from paraminit.managed.targets import Target
from paraminit.modules.holdings import TensorKind, registered, unregistered, walk
from paraminit.ranks import peers


@dataclasses.dataclass(frozen=True)
class ZeroBuilder:
    """The `Builder` for a DeepSpeed config. engines/interface.py documents its methods."""

    config: ZeroConfig

    def __post_init__(self) -> None:
        placement_keys.refuse_unknown_keys(self.config)

    @property
    def supports_two_dtypes(self) -> bool:
        return self.config.stage == 3 and not self.config.offload

    def dtype(self, given: torch.dtype | None) -> torch.dtype:
        return self.config.dtype(given)

    def not_to_cast(self, model: nn.Module, dtype: torch.dtype) -> set[int]:
        if self.supports_two_dtypes and placement_keys.cuts_experts(self.config):
            # AutoEP renames parameters, so only the engine can tell which ones a pattern covers.
            if filling.has_float32_patterns(model, self.config, dtype):
                return {id(parameter) for parameter in model.parameters()}
        return filling.kept_in_float32(model, self.config, dtype)

    def recording(
        self, tools: Tools, group: dist.ProcessGroup | None, meet: Callable[[], None], lazy: bool
    ) -> contextlib.AbstractContextManager[None]:
        if self.config.stage < 3:
            return contextlib.nullcontext()
        if not lazy:
            filling.join_job()  # as `zero.Init` does, so that a constructor can ask for its rank
        keep_sent = lazy or self._waits_for_engine([])
        return gathering.as_under_zero_init(
            gathering.PartitionRanks(group, tools.compare, meet, keep_sent)
        )

    def leave_lazy(self, roots: list[nn.Module], tools: Tools) -> None:
        start.wait_for_engine(roots, tools, fills_on_use=False)

    def fill(
        self,
        roots: list[nn.Module],
        fill: Fill,
        group: dist.ProcessGroup | None,
        device: torch.device | None,
    ) -> Any:
        filling.join_job()
        ranks = group or peers.world()
        if self._waits_for_engine(roots, group):
            return fill(functools.partial(self._postpone, roots, device), [ranks], _nothing)
        is_partitioned = self.config.stage == 3
        # A constructor that was written for `zero.Init` may leave other values on each rank.
        first_rank_decides = is_partitioned and filling.config_of(roots) is not None

        def stage(filler: Filler) -> None:
            if first_rank_decides:
                to_send.append(_follow_first_rank(filler, ranks))
            filling.stage(roots, self.config, ranks, device, True, filler)
            if is_partitioned:
                filler.on_commit.append(lambda: self.leave_lazy(roots, filler.tools))

        to_send: list[Callable[[], None]] = []
        shared = _is_parameter if is_partitioned or group is not None else _nothing
        report = fill(stage, [ranks], _is_loaded_parameter if first_rank_decides else shared)
        for send in to_send:
            send()
        return report

    def _waits_for_engine(
        self, roots: list[nn.Module], group: dist.ProcessGroup | None = None
    ) -> bool:
        """Return whether this rank's part of the model is known only when the engine starts."""
        if placement_keys.cuts_layers(self.config) or zero_start.tp_model_init_size() > 1:
            return True
        modules = [named for root in roots for named in walk(root)]
        if any(zero_layouts.is_pipeline(module) for _, module in modules):
            return True  # the `InitContext` block may have built other stages' layers too
        needs_group = self.config.stage == 3 and group is None
        tensors = (
            holding.tensor
            for holding in registered(modules)
            if holding.kind is TensorKind.PARAMETER
        )
        whole = (tensor for tensor in tensors if not zero.has_partition(tensor))
        return needs_group and any(map(zero_layouts.is_marked_as_split, whole))

    def _postpone(
        self, roots: list[nn.Module], device: torch.device | None, filler: Filler
    ) -> None:
        """Leave the model lazy, for the engine to fill. Raise if `keep_fp32` cannot
        work.
        """
        dtype = filling.checked_dtype(filler.targets, self.config)
        by_pattern = set[int]().union(*(self.not_to_cast(root, dtype) for root in roots))
        for target in filling.whole_parameters(filler.targets):
            if filling.is_kept_from(target, dtype) and id(target.tensor) not in by_pattern:
                raise ValueError(
                    f"keep_fp32 covers {target.name}, but DeepSpeed casts a model that it splits "
                    "by more than ZeRO. Leave keep_fp32 out. At stage 3, list the parameter in the "
                    "config's data_types.keep_in_fp32_modules."
                )
        filler.postpone()
        filler.on_commit.append(functools.partial(_leave_to_engine, roots, device, filler.tools))


def _leave_to_engine(roots: list[nn.Module], device: torch.device | None, tools: Tools) -> None:
    """Choose `device` for the lazy tensors, and make the model wait for its engine to fill them.

    Real tensors stay where they are, since the engine may keep only a part of each.
    """
    if device is not None:
        modules = [named for root in roots for named in walk(root)]
        lazy = (holding for holding in registered(modules) if is_lazy(holding.tensor))
        bind(((holding, device) for holding in lazy), unregistered(modules))
    start.wait_for_engine(roots, tools, fills_on_use=True)


def _follow_first_rank(filler: Filler, group: dist.ProcessGroup) -> Callable[[], None]:
    """Take over the first rank's draws. All ranks must call it.

    Return a function that sends the first rank's unproved parameters, once they are partitioned.
    """
    parameters: dict[str, torch.Tensor] = {}
    for number, target in enumerate(filling.whole_parameters(filler.targets)):
        name = target.name
        if name in parameters:  # from another model of the same `InitContext` block
            name += f" (parameter {number})"
        parameters[name] = target.tensor
    comparison = filler.tools.compare(parameters, group)
    if not comparison.is_possible:
        _raise_if_unlike(parameters, group)
        # DeepSpeed cannot take some parameter, and `stage` will raise an error that names it.
        return lambda: None
    comparison.keep_values()

    def send() -> None:
        for target in comparison.unproved:
            comparison.send(target.name, target.tensor)

    return send


def _raise_if_unlike(parameters: dict[str, torch.Tensor], group: dist.ProcessGroup) -> None:
    """Raise if the ranks' parameters differ in name, dtype or shape. All ranks must call it."""
    shaped = {name: p for name, p in parameters.items() if not nn.parameter.is_lazy(p)}
    forms = [f"{name} ({p.dtype} of shape {tuple(p.shape)})" for name, p in shaped.items()]
    (first, expected), *others = sorted((peers.Peers([group]).gather(forms)).items())
    for rank, actual in others:
        for there, here in zip([*expected, "nothing"], [*actual, "nothing"], strict=False):
            if here != there:
                raise RankMismatchError(
                    f"The model of rank {rank} is not that of rank {first}: it has {here} in the "
                    f"place of {there}. Build the same model on every rank that shares it."
                )


def _nothing(target: Target) -> bool:
    return False


def _is_parameter(target: Target) -> bool:
    return target.kind is TensorKind.PARAMETER


def _is_loaded_parameter(target: Target) -> bool:
    """Return whether `target` is a parameter that was loaded from a checkpoint.

    Such a parameter is compared even where the first rank's values decide, since ranks must give
    `load` and `weights=` the same checkpoint under every engine.
    """
    is_loaded = any(holding.key in notes_of(holding.module).loaded for holding in target.holdings)
    return is_loaded and _is_parameter(target)
