"""The degrees of parallelism of a live DeepSpeed engine, as its checkpoints record them."""

from typing import Any, NamedTuple

from torch import nn

from paraminit._compat import zero, zero_layouts
from paraminit.introspection import is_instance


class Splits(NamedTuple):
    """How the model is spread over ranks, apart from ZeRO."""

    stages: int
    tensor: int
    has_autoep: bool
    has_moe: bool


def of(engine: Any) -> Splits:
    """Return how `engine` spreads its model over ranks."""
    from deepspeed.runtime.engine import _checkpoint_parallel_metadata

    degrees = _checkpoint_parallel_metadata(engine.mpu)["checkpoint_parallel_dimensions"]
    has_autoep = any(map(zero_layouts.is_autoep_layer, engine.modules()))
    has_moe = any(map(zero_layouts.is_moe, engine.modules()))
    return Splits(degrees["pp_degree"], degrees["tp_degree"], has_autoep, has_moe)


def layout_name(stage: int, splits: Splits) -> str:
    """Return a name for messages, such as "ZeRO-1 with 2 pipeline stages"."""
    kinds = []
    if splits.stages > 1:
        kinds.append(f"{splits.stages} pipeline stages")
    if splits.tensor > 1:
        kinds.append(f"tensor parallelism of {splits.tensor}")
    if splits.has_autoep or splits.has_moe:
        kinds.append("expert parallelism")
    name = f"ZeRO-{int(stage)}"
    return f"{name} with {' and '.join(kinds)}" if kinds else name


def model_rank(engine: Any) -> int:
    """Return the number after `mp_rank_` in the names of this rank's files."""
    return engine.checkpoint_mp_rank


def expert_degree(engine: Any) -> int:
    return max((group.size() for group in engine.expert_parallel_group.values()), default=1)


def repeated_parameters(engine: Any) -> set[int]:
    """Return the ids of the parameters that an earlier tensor-parallel rank or stage has too.

    The set also has the parameters that tensor parallelism slices, although the ranks hold
    different parts of those. So look up only parameters that are not sliced.
    """
    repeated = set()
    if of(engine).tensor > 1 and (group := zero_layouts.tensor_parallel_group(engine)):
        if group.rank():
            repeated = {id(p) for p in engine.parameters() if not zero.is_local_expert(p)}
    if zero_layouts.is_pipeline(engine.module):
        ties = zero_layouts.tied_across_stages(engine.module)
        repeated |= {id(parameter) for parameter, stages in ties if stages.rank()}
    return repeated


def tied_layers(model: nn.Module) -> dict[int, str]:
    """Map the layer number of each `TiedLayerSpec` in a pipeline to its module's key prefix."""
    pipeline: Any = next(filter(zero_layouts.is_pipeline, model.modules()), None)
    if pipeline is None:
        return {}
    specs = enumerate(pipeline._layer_specs)
    return {
        number: f"tied_modules.{spec.key}."
        for number, spec in specs
        if is_instance(spec, "deepspeed.runtime.pipe.module", "TiedLayerSpec")
    }


def own_layers(model: nn.Module) -> range:
    """Return the numbers of the layers in this rank's pipeline stage."""
    pipeline: Any = next(filter(zero_layouts.is_pipeline, model.modules()))
    return range(pipeline._local_start, pipeline._local_stop)


def has_layer_files(engine: Any) -> bool:
    """Return whether the engine saves a file per layer, as a pipeline without MoE layers does."""
    return zero_layouts.is_pipeline(engine.module) and not engine.has_moe_layers
