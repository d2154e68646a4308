"""Read a live DeepSpeed model's layout under tensor, expert and pipeline parallelism.

AutoTP and AutoEP are DeepSpeed's automatic tensor and expert parallelism. An *affine map* is
AutoTP's record of where each rank's shard lies in the whole parameter.
"""

import dataclasses
import importlib
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from paraminit._compat import zero_copies
from paraminit.introspection import is_instance

LAYERS = "deepspeed.module_inject.layers"
ENGINE_HOOK = "DeepSpeedEngine._create_module_forward_pre_hook."
SLICE_MARK, EXPERTS_MARK = "ds_autotp_universal_checkpoint_meta", "ds_autoep_uc_meta"
# The layers whose affine maps say correctly how they are cut. The layers for Conv1D are left out,
# because they inherit the maps of another cut.
MAPPED_LAYERS = (
    *("LinearLayer", "LinearAllreduce", "LinearAllreduceWithReplicatedInput"),
    *("LmHeadLinearAllreduce", "SubParamLinearLayer", "SubParamLinearAllreduce"),
    *("fused_LinearLayer", "GateUpPack_LinearLayer", "Yuan_LinearLayer", "Yuan_LinearAllreduce"),
    *("VocabParallelLinear", "VocabParallelEmbedding", "HiddenParallelEmbedding"),
)
# A buffer that AutoEP adds to an MoE block. It is a statistic, and no state dict has it.
TOKEN_COUNTS = "tokens_per_expert"
SCORE_BIAS = "e_score_correction_bias"


def engine_of(module: nn.Module) -> Any:
    """Return `module` if it is an engine, or else the newest engine that took it, or None."""
    if is_instance(module, "deepspeed", "DeepSpeedEngine"):
        return module
    for hook in reversed(list(vars(module).get("_forward_pre_hooks", {}).values())):
        if getattr(hook, "__qualname__", "").startswith(ENGINE_HOOK):
            return inspect.getclosurevars(hook).nonlocals["self"]
    return None


def config_of(engine: Any) -> dict[str, Any]:
    return engine._config._param_dict


def engine_around(module: nn.Module) -> Any:
    """Return the newest engine that contains `module` at any depth, or None. Searches the heap."""
    engines = zero_copies.instances("deepspeed.runtime.engine", "DeepSpeedEngine")
    running = (engine for engine in reversed(engines) if "module" in vars(engine))
    return next((e for e in running if any(module is inner for inner in e.modules())), None)


def unmapped_split(module: Any) -> str | None:
    """Describe `module` for an error if DeepSpeed splits or encodes its weights without a map.

    Return None for any other module.
    """
    name = type(module).__name__
    if is_instance(module, LAYERS, "TensorParallelConv2d") and module.world_size > 1:
        return f"a {name}"
    if is_instance(module, "deepspeed.linear.optimized_linear", "LoRAOptimizedLinear"):
        return f"a {name} with base_weight_sharding" if module.zero_shards > 1 else None
    if is_slicing_layer(module):
        return None if type(module).__module__ == LAYERS and name in MAPPED_LAYERS else f"a {name}"
    return None


def is_quantized(tensor: torch.Tensor) -> bool:
    return is_instance(tensor, "deepspeed.linear.quantization", "QuantizedParameter")


# AutoTP


def is_slicing_layer(module: Any) -> bool:
    """Return whether `module` is an AutoTP layer that is spread over several ranks."""
    return is_instance(module, LAYERS, "TensorParallel_Layer") and module.tp_world_size > 1


def autotp_group(model: Any) -> dist.ProcessGroup | None:
    """Return the ranks over which AutoTP has spread `model`.

    Return None unless `model` is the very module that AutoTP was given.
    """
    if not vars(model).get("ds_autotp_parsed"):
        return None
    return next((layer.mp_group for layer in model.modules() if is_slicing_layer(layer)), None)


def slicing_group(module: Any, parameter: torch.Tensor) -> dist.ProcessGroup | None:
    """Return the ranks over which AutoTP has spread this parameter of `module`, or None."""
    if is_instance(module, LAYERS, "TensorParallel_Layer"):
        return module.mp_group if module.tp_world_size > 1 else None
    if SLICE_MARK in vars(parameter):  # an embedding that is cut by columns stays an nn.Embedding
        return importlib.import_module("deepspeed.utils.groups").get_tensor_model_parallel_group()
    return None


def slice_map(parameter: torch.Tensor) -> tuple[Mapping[str, Any], tuple[int, ...]] | None:
    """Return AutoTP's affine map of a parameter and its whole shape, or None without a map."""
    mark = vars(parameter).get(SLICE_MARK)
    if mark is None or mark["conversion"]["unsupported_reason"]:
        return None
    shape, affine_map = mark["original_shape"], mark["conversion"].get("affine_map")
    if affine_map is None and mark["partition_sizes"]:
        from deepspeed.checkpoint.affine import contiguous_split_map

        sizes = list(mark["partition_sizes"])
        affine_map = contiguous_split_map(shape, sizes, mark["partition_dim"]).to_dict()
    return None if affine_map is None else (affine_map, shape)


# Megatron's marks, under `mpu=`


def is_marked_as_split(parameter: torch.Tensor) -> bool:
    return bool(
        vars(parameter).get("tensor_model_parallel") or vars(parameter).get("model_parallel")
    )


def marked_cut(parameter: torch.Tensor) -> tuple[Any, Any]:
    """Return the dimension that is cut, and how many sections along it are cut separately."""
    return vars(parameter).get("partition_dim"), vars(parameter).get("partition_stride", 1)


def tensor_parallel_group(engine: Any) -> dist.ProcessGroup | None:
    """Return the engine's tensor-parallel group, or None if each rank has whole layers."""
    from deepspeed.utils import bwc

    if bwc.bwc_tensor_model_parallel_world_size(engine.mpu) == 1:
        return None
    return bwc.bwc_tensor_model_parallel_group(engine.mpu)


# Experts


def is_moe(module: nn.Module) -> bool:
    return is_instance(module, "deepspeed.moe.layer", "MoE")


def local_experts(module: Any) -> tuple[nn.ModuleList, dist.ProcessGroup] | None:
    """Return this rank's experts in DeepSpeed's own MoE layer, and its expert-parallel group.

    Return None for any other module, and until the layer has a group of several ranks.
    """
    if not is_instance(module, "deepspeed.moe.sharded_moe", "MOELayer"):
        return None
    if module.ep_group is None or module.ep_size == 1:
        return None
    return module.experts.deepspeed_experts, module.ep_group


def expert_group(engine: Any, parameter: Any) -> dist.ProcessGroup:
    """Return the ranks that hold the other experts of the layer that `parameter` is in."""
    return engine.expert_parallel_group[parameter.group_name]


def is_autoep_layer(module: nn.Module) -> bool:
    return is_instance(module, "deepspeed.module_inject.auto_ep_layer", "AutoEPMoELayer")


def is_packed_experts(parameter: torch.Tensor) -> bool:
    return EXPERTS_MARK in vars(parameter)


def expert_numbers(parameter: torch.Tensor) -> list[int]:
    """Return the model-wide number of each expert that AutoEP has packed into `parameter`."""
    return vars(parameter)[EXPERTS_MARK]["local_experts"]


def autoep_settings(engine: Any) -> Any:
    return engine._config.expert_parallel_config


def find_blocks(model: nn.Module, paths: list[str], settings: Any, family: str) -> dict[str, Any]:
    """Return AutoEP's own description of the MoE blocks at `paths`, by path.

    `model` must still have its original blocks, which AutoEP replaces.
    """
    from deepspeed.module_inject.auto_ep import AutoEP

    settings = dataclasses.replace(
        settings,
        moe_layer_pattern="|".join(map(re.escape, paths)),
        preset_model=None if family == "custom" else family,
    )
    return {spec.moe_module_name: spec for spec in AutoEP(model, settings).ep_parser()}


def is_stored_transposed(gate_up: torch.Size, down: torch.Size) -> bool:
    """Return whether fused experts have the layout (expert, in, out), as AutoEP judges by shape."""
    from deepspeed.moe.fused_expert_layout import classify_fused_gate_up_layout

    return classify_fused_gate_up_layout(tuple(gate_up), tuple(down)).needs_transpose


# Pipelines


def is_pipeline(module: nn.Module) -> bool:
    return is_instance(module, "deepspeed.runtime.pipe.module", "PipelineModule")


def layers_of_other_stages(pipeline: Any) -> Iterator[str]:
    """Yield the names of the layers that this stage lacks, as the other stages call them."""
    for number, spec in enumerate(pipeline._layer_specs):
        if is_instance(spec, "deepspeed.runtime.pipe.module", "TiedLayerSpec"):
            if spec.key not in pipeline.tied_modules:
                yield f"tied_modules.{spec.key}"
        elif not pipeline._local_start <= number < pipeline._local_stop:
            yield str(number)


def tied_across_stages(pipeline: Any) -> list[tuple[torch.Tensor, dist.ProcessGroup]]:
    return pipeline.get_tied_weights_and_groups()


def stage_group(engine: Any) -> dist.ProcessGroup | None:
    """Return the group with one rank of each stage, or None if there is only one stage."""
    from deepspeed.utils import bwc

    if bwc.bwc_pipeline_parallel_world_size(engine.mpu) == 1:
        return None
    return bwc.bwc_pipeline_parallel_group(engine.mpu)
