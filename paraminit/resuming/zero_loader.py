"""Decide whether DeepSpeed's own `load_checkpoint` can resume a save.

`integrations/trainers/resuming/deepspeed.py` asks, and leaves such a save to DeepSpeed.
"""

from pathlib import Path
from typing import Any

from paraminit._compat import torch_optim, zero, zero_optimizers, zero_splits
from paraminit.errors import WeightsError
from paraminit.resuming.zero import splits_of
from paraminit.weights.zero import ZeroSave, expecting_zero
from paraminit.weights.zero.experts import Experts
from paraminit.weights.zero.folder import FileKind, Folder, MissingFileError

_EXPERTS_FIRST = "use_data_before_expert_parallelism"


def can_load(save: Path, engine: Any, *, masters: bool, state: bool, scheduler: Any) -> bool:
    """Return whether the engine's own loader can read this save.

    `masters` and `state` say whether the master weights and the optimizer's state are wanted.
    `scheduler` is the scheduler to restore, if any. The result is also True if the files cannot be
    understood, so that DeepSpeed reports what is wrong with them.
    """
    try:
        with expecting_zero(save):
            folder = Folder(save)
            of_stage_0, ranks = folder.first.get("optimizer"), folder.first["dp_world_size"]
            reads_optimizer = masters if engine.zero_optimization() else state
            if not _has_same_split(folder, engine, reads_optimizer or folder.is_stage_3):
                return False
            is_partitioned = (
                masters and engine.zero_optimization() and engine.basic_optimizer is not None
            )
            own_file = folder.model(zero_splits.model_rank(engine)) if is_partitioned else {}
    except WeightsError:
        return True
    if scheduler is not None:
        was_configured = torch_optim.is_of_deepspeed(folder.first.get("lr_scheduler"))
        live_state = scheduler.state_dict()
        if was_configured and torch_optim.is_of_stateless_lambdas(live_state):
            return False  # DeepSpeed would start this schedule anew
        if not was_configured and torch_optim.is_of_deepspeed(live_state):
            return False
    if folder.is_stage_3 != engine.zero_optimization_partition_weights():
        return False
    if engine.zero_optimization():
        has_same_partitions = folder.has_optimizer_files and ranks == engine.seq_dp_world_size
        if has_same_partitions and _has_other_places(own_file.get("param_shapes"), engine):
            return False
        return has_same_partitions or not (masters or folder.is_stage_3)
    if not state:
        return True
    if folder.is_pipeline and folder.has_optimizer_files:
        return False  # DeepSpeed fails even on its own partitions of a pipeline in bfloat16
    # At stage 0 the state is not partitioned, so any number of ranks can load it. But DeepSpeed's
    # half-precision wrapper has a format of its own, so both jobs must use it, or neither.
    return bool(of_stage_0) and ("param_groups" in of_stage_0) != zero_optimizers.is_wrapped(engine)


def missing_file(save: Path, state: bool) -> str | None:
    """Return the message for a missing file of an expert or a layer, or None.

    The check applies only if this disk has all the model files.
    """
    try:
        with expecting_zero(save):
            folder = Folder(save)
            if any((0, r) not in folder.files[FileKind.MODEL] for r in range(folder.degrees.model)):
                return None
            if folder.first["ds_config"].get("checkpoint", {}).get("use_node_local_storage"):
                return None
            if not folder.is_stage_3:
                opened = ZeroSave(save)
                opened.shards()
                if state and opened.experts and folder.first.get("optimizer"):
                    for rank in range(opened.experts.degree_at_stage_0()):
                        folder.file(FileKind.EXPERT_OPTIMIZER, rank, rank % folder.degrees.tensor)
    except MissingFileError as error:
        return str(error).removeprefix(f"Cannot load {save}: ")
    except WeightsError:
        pass  # DeepSpeed reads layouts that cannot be joined
    return None


def _has_same_split(folder: Folder, engine: Any, reads_optimizer: bool) -> bool:
    """Return whether the save's model parallelism fits the engine's.

    The files of layers and experts fit any degree of parallelism. The optimizer's files fit only
    the degree that saved them.
    """
    saved, live = splits_of(folder), zero_splits.of(engine)
    if folder.files[FileKind.EXPERT] and folder.files[FileKind.LAYER]:
        # Only some stages have experts.
        return (saved.stages, saved.tensor) == (live.stages, live.tensor)
    is_pipeline = zero_splits.has_layer_files(engine)
    if folder.is_pipeline and is_pipeline and not reads_optimizer:
        saved = saved._replace(stages=live.stages)
    if saved != live or folder.is_pipeline != is_pipeline:
        return False
    maps = (folder.first.get("universal_checkpoint_info") or {}).get("affine_map")
    live_maps = getattr(engine.module, "universal_checkpoint_info", {}).get("affine_map")
    if live.tensor > 1 and maps and live_maps and maps != live_maps:
        return False
    if not (live.has_autoep or live.has_moe):
        return True
    degree, layers = zero_splits.expert_degree(engine), folder.first.get("ds_autoep_layers")
    if layers and (reads_optimizer or live.tensor > 1) and layers[0]["ep_size"] != degree:
        return False
    if not reads_optimizer:
        return True
    if folder.first.get("optimizer") and Experts(folder).degree_at_stage_0() != degree:
        return False
    configs = folder.first["ds_config"], engine.config
    return len({bool(config.get(_EXPERTS_FIRST)) for config in configs}) == 1


def _has_other_places(saved_groups: Any, engine: Any) -> bool:
    """Return whether the saved flat tensors have their parameters in other places.

    DeepSpeed loads flat tensors by position, whichever parameters they were saved for.
    """
    if not isinstance(saved_groups, list):
        return False
    live_groups = zero_optimizers.shapes_by_group(engine)
    # This rank may now have another pipeline stage or other experts than the saving rank had.
    if zero.has_own_model_parallelism(engine):
        return [[*g.items()] for g in saved_groups] != [[*g.items()] for g in live_groups]
    saved, live = ([list(group) for group in groups] for groups in (saved_groups, live_groups))
    return saved != live and set().union(*saved) == set().union(*live)
