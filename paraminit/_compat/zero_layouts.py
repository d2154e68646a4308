"""What DeepSpeed keeps on a live model about its tensor, expert and pipeline parallelism."""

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
# The layers whose maps say how they cut. Those for Conv1D inherit the maps of another cut.
MAPPED_LAYERS = (
    *("LinearLayer", "LinearAllreduce", "LinearAllreduceWithReplicatedInput"),
    *("LmHeadLinearAllreduce", "SubParamLinearLayer", "SubParamLinearAllreduce"),
    *("fused_LinearLayer", "GateUpPack_LinearLayer", "Yuan_LinearLayer", "Yuan_LinearAllreduce"),
    *("VocabParallelLinear", "VocabParallelEmbedding", "HiddenParallelEmbedding"),
)
# A buffer that AutoEP adds to a block. It is a statistic, and no state dict has it.
TOKEN_COUNTS = "tokens_per_expert"
SCORE_BIAS = "e_score_correction_bias"


def engine_of(module: nn.Module) -> Any:
    """The engine that `module` is, or the newest that it was given to. Otherwise None."""
    if is_instance(module, "deepspeed", "DeepSpeedEngine"):
        return module
    for hook in reversed(list(vars(module).get("_forward_pre_hooks", {}).values())):
        if getattr(hook, "__qualname__", "").startswith(ENGINE_HOOK):
            return inspect.getclosurevars(hook).nonlocals["self"]
    return None


def config_of(engine: Any) -> dict[str, Any]:
    return engine._config._param_dict


def engine_around(module: nn.Module) -> Any:
    """The newest engine that runs `module` at any depth, or None. This searches the heap."""
    engines = zero_copies.instances("deepspeed.runtime.engine", "DeepSpeedEngine")
    running = (each for each in reversed(engines) if "module" in vars(each))
    return next((e for e in running if any(module is inner for inner in e.modules())), None)


def unmapped_split(module: Any) -> str | None:
    """What `module` is, if DeepSpeed splits or encodes its weights in a way that no map shows."""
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
    return is_instance(module, LAYERS, "TensorParallel_Layer") and module.tp_world_size > 1


def autotp_group(model: Any) -> dist.ProcessGroup | None:
    """The ranks over which AutoTP has spread `model`, if that is the module that it was given."""
    if not vars(model).get("ds_autotp_parsed"):
        return None
    return next((each.mp_group for each in model.modules() if is_slicing_layer(each)), None)


def slicing_group(module: Any, parameter: torch.Tensor) -> dist.ProcessGroup | None:
    """The ranks over which AutoTP has spread this parameter of `module`, if it has."""
    if is_instance(module, LAYERS, "TensorParallel_Layer"):
        return module.mp_group if module.tp_world_size > 1 else None
    if SLICE_MARK in vars(parameter):  # an embedding that is cut by columns stays an nn.Embedding
        return importlib.import_module("deepspeed.utils.groups").get_tensor_model_parallel_group()
    return None


def slice_map(parameter: torch.Tensor) -> tuple[Mapping[str, Any], tuple[int, ...]] | None:
    """AutoTP's affine map of a parameter and the parameter's whole shape, if there is a map."""
    mark = vars(parameter).get(SLICE_MARK)
    if mark is None or mark["conversion"]["unsupported_reason"]:
        return None
    shape, stored = mark["original_shape"], mark["conversion"].get("affine_map")
    if stored is None and mark["partition_sizes"]:
        from deepspeed.checkpoint.affine import contiguous_split_map

        sizes = list(mark["partition_sizes"])
        stored = contiguous_split_map(shape, sizes, mark["partition_dim"]).to_dict()
    return None if stored is None else (stored, shape)


# Megatron's marks, under `mpu=`


def is_marked_as_split(parameter: torch.Tensor) -> bool:
    return bool(
        vars(parameter).get("tensor_model_parallel") or vars(parameter).get("model_parallel")
    )


def marked_cut(parameter: torch.Tensor) -> tuple[Any, Any]:
    """The dimension that is cut, and how many blocks along it are each cut by themselves."""
    return vars(parameter).get("partition_dim"), vars(parameter).get("partition_stride", 1)


def tensor_parallel_group(engine: Any) -> dist.ProcessGroup | None:
    """None if each rank has whole layers."""
    from deepspeed.utils import bwc

    if bwc.bwc_tensor_model_parallel_world_size(engine.mpu) == 1:
        return None
    return bwc.bwc_tensor_model_parallel_group(engine.mpu)


# Experts


def is_moe(module: nn.Module) -> bool:
    return is_instance(module, "deepspeed.moe.layer", "MoE")


def local_experts(module: Any) -> tuple[nn.ModuleList, dist.ProcessGroup] | None:
    """The experts in DeepSpeed's own MoE layer and the ranks with the others, once there are."""
    if not is_instance(module, "deepspeed.moe.sharded_moe", "MOELayer"):
        return None
    if module.ep_group is None or module.ep_size == 1:
        return None
    return module.experts.deepspeed_experts, module.ep_group


def expert_group(engine: Any, parameter: Any) -> dist.ProcessGroup:
    """The ranks that hold the other experts of the layer that `parameter` is in."""
    return engine.expert_parallel_group[parameter.group_name]


def is_autoep_layer(module: nn.Module) -> bool:
    return is_instance(module, "deepspeed.module_inject.auto_ep_layer", "AutoEPMoELayer")


def is_packed_experts(parameter: torch.Tensor) -> bool:
    return EXPERTS_MARK in vars(parameter)


def expert_numbers(parameter: torch.Tensor) -> list[int]:
    """For each expert that AutoEP has packed into `parameter`, its number in the whole model."""
    return vars(parameter)[EXPERTS_MARK]["local_experts"]


def autoep_settings(engine: Any) -> Any:
    return engine._config.expert_parallel_config


def find_blocks(model: nn.Module, paths: list[str], settings: Any, family: str) -> dict[str, Any]:
    """AutoEP's own description of the blocks at `paths` of a model that still has them."""
    from deepspeed.module_inject.auto_ep import AutoEP

    settings = dataclasses.replace(
        settings,
        moe_layer_pattern="|".join(map(re.escape, paths)),
        preset_model=None if family == "custom" else family,
    )
    return {spec.moe_module_name: spec for spec in AutoEP(model, settings).ep_parser()}


def is_stored_transposed(gate_up: torch.Size, down: torch.Size) -> bool:
    """Whether fused experts are (expert, in, out), as AutoEP judges by their shapes."""
    from deepspeed.moe.fused_expert_layout import classify_fused_gate_up_layout

    return classify_fused_gate_up_layout(tuple(gate_up), tuple(down)).needs_transpose


# Pipelines


def is_pipeline(module: nn.Module) -> bool:
    return is_instance(module, "deepspeed.runtime.pipe.module", "PipelineModule")


def layers_of_other_stages(pipeline: Any) -> Iterator[str]:
    """The names that they have in the stages that hold them."""
    for number, spec in enumerate(pipeline._layer_specs):
        if is_instance(spec, "deepspeed.runtime.pipe.module", "TiedLayerSpec"):
            if spec.key not in pipeline.tied_modules:
                yield f"tied_modules.{spec.key}"
        elif not pipeline._local_start <= number < pipeline._local_stop:
            yield str(number)


def tied_across_stages(pipeline: Any) -> list[tuple[torch.Tensor, dist.ProcessGroup]]:
    return pipeline.get_tied_weights_and_groups()


def stage_group(engine: Any) -> dist.ProcessGroup | None:
    """One rank of each stage. None if there is one stage."""
    from deepspeed.utils import bwc

    if bwc.bwc_pipeline_parallel_world_size(engine.mpu) == 1:
        return None
    return bwc.bwc_pipeline_parallel_group(engine.mpu)
