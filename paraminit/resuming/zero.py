"""The optimizer's state in what DeepSpeed's `save_checkpoint` wrote, at any stage.

From stage 1 on, each moment lies exactly as the master weights do, so `weights/zero.py` knows where
its regions are. At stage 0 the model's file has an ordinary state dict, without names.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paraminit._compat import zero_optimizers
from paraminit.resuming import state_dicts
from paraminit.resuming.saved import (
    COUNTERS,
    SavedOptimizer,
    SavedParameter,
    as_state,
    is_element_wise,
    is_source,
    unnested,
    with_values,
)
from paraminit.weights.inert import Inert, Stored
from paraminit.weights.zero import ZeroSave, expecting_zero


def in_zero_folder(folder: Path) -> SavedOptimizer | None:
    label = str(folder)
    with expecting_zero(folder):
        save = ZeroSave(folder)
        stage = save.model["ds_config"].get("zero_optimization", {}).get("stage", 0)
        ranks = save.model["dp_world_size"]
        layout = f"ZeRO-{stage} on {ranks} rank{'s' * (ranks > 1)}"
        if save.has_optimizer_files:
            own, saved = save.optimizer(0), _partitioned(label, layout, save)
        elif own := save.model.get("optimizer"):
            saved = _of_stage_0(label, layout, own)
        else:
            return None
        scaler = own.get("loss_scaler")
        scaler = scaler.attributes() if isinstance(scaler, Inert) else own
        scale = zero_optimizers.dynamic_scale(scaler) if own.get("dynamic_loss_scale") else None
        engine = {key: save.model.get(key) for key in (*zero_optimizers.COUNTS, "lr_scheduler")}
        saved.engine = with_values(label, engine | {"loss_scale": scale})
    return saved


def _of_stage_0(label: str, layout: str, own: dict[str, Any]) -> SavedOptimizer:
    """In half precision, a wrapper adds master weights: by parameter, or joined by group."""
    saved = state_dicts.from_state_dict(label, layout, own.get("optimizer_state_dict", own))
    saved.is_flat = "fp32_groups_flat" in own
    by_parameter = [master for group in own.get("fp32_groups", ()) for master in group]
    if masters := own.get("fp32_groups_flat", by_parameter):
        for parameter, master in zip(saved.parameters.values(), masters, strict=True):
            parameter.master = master.source()
    return saved


def _partitioned(label: str, layout: str, save: ZeroSave) -> SavedOptimizer:
    def inner(rank: int) -> Any:
        own = save.optimizer(rank)
        return own["optimizer_state_dict" if save.is_stage_3 else "base_optimizer_state"]

    def state_of(flat: int, rank: int) -> dict[str, Any]:
        states = inner(rank)  # with `elastic_checkpoint`, a list without the groups
        return states[flat] if isinstance(states, list) else states["state"].get(flat, {})

    def part_of(flat: int, key: str) -> Callable[[int], Stored]:
        return lambda rank: unnested(state_of(flat, rank))[key]

    is_elastic = isinstance(inner(0), list)
    groups = [{"params": range(len(inner(0)))}] if is_elastic else inner(0)["param_groups"]
    group_of = {flat: number for number, group in enumerate(groups) for flat in group["params"]}
    first_state = functools.cache(lambda flat: as_state(label, state_of(flat, 0)))
    parameters, paddings = {}, save.optimizer(0).get("group_paddings")
    for name, flat, master in save.masters():
        parameters[name] = parameter = SavedParameter(group_of[flat], master=master)
        # Only the master weights are saved without the padding at the end of their group.
        lengths = (master.first_length, master.first_length + (paddings[flat] if paddings else 0))
        if not is_element_wise(first_state(flat), functools.partial(_is_flat, lengths)):
            parameter.is_by_rank = True
            continue
        for key, value in first_state(flat).items():
            is_shared = key in COUNTERS or value is None
            parameter.state[key] = value if is_shared else master.like(part_of(flat, key), key)
    settings = [state_dicts.settings_of(label, group) for group in groups]
    return SavedOptimizer(label, layout, settings, parameters)


def _is_flat(lengths: tuple[int, int], value: Any) -> bool:
    return is_source(value) and len(value.shape) == 1 and value.shape[0] in lengths
