"""Whether DeepSpeed's own `load_checkpoint` can resume a save, and so is left to do it."""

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
    """Whether the engine reads this save, if asked for the `masters` and the optimizer's `state`.

    `scheduler` is the one that is to be restored, if any.
    True also where the files cannot be told, so that DeepSpeed says what is wrong with them.
    """
    try:
        with expecting_zero(save):
            folder = Folder(save)
            of_stage_0, ranks = folder.first.get("optimizer"), folder.first["dp_world_size"]
            reads_optimizer = masters if engine.zero_optimization() else state
            if not _has_same_split(folder, engine, reads_optimizer or folder.is_stage_3):
                return False
            is_cut = masters and engine.zero_optimization() and engine.basic_optimizer is not None
            own_file = folder.model(zero_splits.model_rank(engine)) if is_cut else {}
    except WeightsError:
        return True
    if scheduler is not None:
        was_configured = torch_optim.is_of_deepspeed(folder.first.get("lr_scheduler"))
        own = scheduler.state_dict()
        if was_configured and torch_optim.is_of_stateless_lambdas(own):
            return False  # DeepSpeed would start this schedule anew
        if not was_configured and torch_optim.is_of_deepspeed(own):
            return False
    if folder.is_stage_3 != engine.zero_optimization_partition_weights():
        return False
    if engine.zero_optimization():
        is_same_cut = folder.has_optimizer_files and ranks == engine.seq_dp_world_size
        if is_same_cut and _has_other_places(own_file.get("param_shapes"), engine):
            return False
        return is_same_cut or not (masters or folder.is_stage_3)
    if not state:
        return True
    if folder.is_pipeline and folder.has_optimizer_files:
        return False  # it fails even on its own partitions of a pipeline in bfloat16
    # Each rank has everything. Only the wrapper of half precision has master weights.
    return bool(of_stage_0) and ("param_groups" in of_stage_0) != zero_optimizers.is_wrapped(engine)


def missing_file(save: Path, state: bool) -> str | None:
    """Why a file of an expert or of a layer is missed, if this disk has all the model files."""
    try:
        with expecting_zero(save):
            folder = Folder(save)
            if any((0, r) not in folder.files[FileKind.MODEL] for r in range(folder.degrees.model)):
                return None
            if folder.first["ds_config"].get("checkpoint", {}).get("use_node_local_storage"):
                return None
            if not folder.is_stage_3:
                (opened := ZeroSave(save)).shards()
                if state and opened.experts and folder.first.get("optimizer"):
                    for rank in range(opened.experts.degree_at_stage_0()):
                        folder.file(FileKind.EXPERT_OPTIMIZER, rank, rank % folder.degrees.tensor)
    except MissingFileError as error:
        return str(error).removeprefix(f"Cannot load {save}: ")
    except WeightsError:
        pass  # DeepSpeed reads layouts that cannot be joined
    return None


def _has_same_split(folder: Folder, engine: Any, reads_optimizer: bool) -> bool:
    """The files of layers and experts fit any degree. The optimizer's fit only their own."""
    saved, own = splits_of(folder), zero_splits.of(engine)
    if (
        folder.files[FileKind.EXPERT] and folder.files[FileKind.LAYER]
    ):  # only some stages have experts
        return (saved.stages, saved.tensor) == (own.stages, own.tensor)
    is_pipeline = zero_splits.has_layer_files(engine)
    if folder.is_pipeline and is_pipeline and not reads_optimizer:
        saved = saved._replace(stages=own.stages)
    if saved != own or folder.is_pipeline != is_pipeline:
        return False
    maps = (folder.first.get("universal_checkpoint_info") or {}).get("affine_map")
    own_maps = getattr(engine.module, "universal_checkpoint_info", {}).get("affine_map")
    if own.tensor > 1 and maps and own_maps and maps != own_maps:
        return False
    if not (own.has_autoep or own.has_moe):
        return True
    degree, layers = zero_splits.expert_degree(engine), folder.first.get("ds_autoep_layers")
    if layers and (reads_optimizer or own.tensor > 1) and layers[0]["ep_size"] != degree:
        return False
    if not reads_optimizer:
        return True
    if folder.first.get("optimizer") and Experts(folder).degree_at_stage_0() != degree:
        return False
    configs = folder.first["ds_config"], engine.config
    return len({bool(config.get(_EXPERTS_FIRST)) for config in configs}) == 1


def _has_other_places(saved_groups: Any, engine: Any) -> bool:
    """DeepSpeed loads its flat tensors by position, whichever parameters they were saved for."""
    if not isinstance(saved_groups, list):
        return False
    own_groups = zero_optimizers.shapes_by_group(engine)
    if zero.has_own_model_parallelism(engine):  # the stage or the experts may be other ones
        return [[*each.items()] for each in saved_groups] != [[*e.items()] for e in own_groups]
    saved, own = ([list(each) for each in groups] for groups in (saved_groups, own_groups))
    return saved != own and set().union(*saved) == set().union(*own)
