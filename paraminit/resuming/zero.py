"""Read the optimizer's state from what DeepSpeed's `save_checkpoint` wrote, at any stage.

From stage 1 on, each moment is laid out exactly like the master weights, so `weights/zero` knows
where its regions are and how the ranks' shards join. At stage 0, each rank has an ordinary state
dict without names. `zero_stage_0.py` finds the names once the live optimizer is known.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paraminit._compat import zero_optimizers, zero_splits
from paraminit.resuming import state_dicts, zero_stage_0
from paraminit.resuming.rank_buffers import RankBuffers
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
from paraminit.resuming.zero_shards import Groups, joined
from paraminit.weights.safe_unpickle import Inert, SavedTensor
from paraminit.weights.zero import ZeroSave, expecting_zero
from paraminit.weights.zero.buffers import differing_buffers
from paraminit.weights.zero.folder import FileKind, Folder
from paraminit.weights.zero.partitions import Flat
from paraminit.weights.zero.shards import ShardKey


def in_zero_folder(folder: Path) -> SavedOptimizer | None:
    """Return the optimizer of the DeepSpeed save in `folder`, or None if it has none."""
    label = str(folder)
    with expecting_zero(folder):
        save = ZeroSave(folder)
        stage = save.model["ds_config"].get("zero_optimization", {}).get("stage", 0)
        ranks = save.model["dp_world_size"] * save.folder.degrees.model
        layout = zero_splits.layout_name(stage, splits_of(save.folder))
        layout = f"{layout} on {ranks} {'ranks' if ranks > 1 else 'rank'}"
        if save.has_optimizer_files:
            state_dict, saved = save.partitions.optimizer((0, 0)), _partitioned(label, layout, save)
        elif state_dict := save.model.get("optimizer"):
            saved = zero_stage_0.numbered(label, layout, state_dict)
            saved.groups, saved.stage_0 = zero_stage_0.groups_of(save).settings, save
        else:
            return None
        if save.is_stage_3:
            differing = functools.partial(differing_buffers, save.folder)
            saved.buffers = RankBuffers(save.folder.degrees.data, save.buffers, differing)
        scaler = state_dict.get("loss_scaler")
        scaler = scaler.attributes() if isinstance(scaler, Inert) else state_dict
        scale = (
            zero_optimizers.dynamic_scale(scaler) if state_dict.get("dynamic_loss_scale") else None
        )
        engine = {key: save.model.get(key) for key in (*zero_optimizers.COUNTS, "lr_scheduler")}
        saved.engine = with_values(label, engine | {"loss_scale": scale})
    return saved


def splits_of(folder: Folder) -> zero_splits.Splits:
    """Return the pipeline, tensor and expert parallelism of the job that wrote `folder`."""
    has_autoep = bool(folder.first.get("ds_autoep_layers") or folder.first.get("autoep_layers"))
    has_moe = bool(folder.files[FileKind.EXPERT]) and not has_autoep
    return zero_splits.Splits(folder.degrees.stages, folder.degrees.tensor, has_autoep, has_moe)


def _partitioned(label: str, layout: str, save: ZeroSave) -> SavedOptimizer:
    """Return the optimizer of a save whose state is in flat partitions."""
    partitions, groups = save.partitions, Groups(save)

    def part_of(flat: Flat, key: str) -> Callable[[int], SavedTensor]:
        return lambda partition: unnested(partitions.state(flat, partition))[key]

    @functools.cache
    def groups_in(file: tuple[int, int]) -> dict[int, int]:
        """Map the number of each flat tensor in `file` to the number of its group."""
        inner = partitions.inner(file)
        of_file = (
            [{"params": range(len(inner))}] if isinstance(inner, list) else inner["param_groups"]
        )
        numbers = groups.add([state_dicts.settings_of(label, group) for group in of_file])
        return {
            flat: number
            for number, group in zip(numbers, of_file, strict=True)
            for flat in group["params"]
        }

    first_state = functools.cache(lambda flat: as_state(label, partitions.state(flat, 0)))
    shards: dict[ShardKey, SavedParameter] = {}
    for name, flat, master in partitions.masters():
        first = flat.files[0]
        shards[name] = parameter = SavedParameter(groups_in(first)[flat.number], master=master)
        # Only the master weights are saved without the padding at the end of their group.
        paddings = partitions.optimizer(first).get("group_paddings")
        padding = paddings[flat.number] if paddings else 0
        lengths = (master.first_length, master.first_length + padding)
        if not is_element_wise(first_state(flat), functools.partial(_is_flat, lengths)):
            parameter.is_by_rank = True
            continue
        for key, value in first_state(flat).items():
            is_shared = key in COUNTERS or value is None
            parameter.state[key] = value if is_shared else master.like(part_of(flat, key), key)
    return SavedOptimizer(label, layout, groups.settings, joined(save, shards))


def _is_flat(lengths: tuple[int, int], value: Any) -> bool:
    return is_source(value) and len(value.shape) == 1 and value.shape[0] in lengths
