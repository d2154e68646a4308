"""The keys of a DeepSpeed config that decide where parameters live."""

import re
from collections.abc import Iterator
from typing import Any

from paraminit._compat.zero import TESTED_VERSION
from paraminit.engines.deepspeed.config import ZeroConfig

# DeepSpeed has many other sections, and ignores top-level keys that it does not know. So at the
# top, only a name like these is taken to move parameters.
_MOVES_PARAMETERS = re.compile("parallel|shard|partition|offload")
_KNOWN_AT_THE_TOP = """
    tensor_parallel expert_parallel sequence_parallel_size data_parallel_size
    seq_parallel_communication_data_type use_data_before_expert_parallelism
"""
# Any key in one of these sections may move parameters, so all of the known ones are listed.
_KNOWN = {
    "zero_optimization": """
        stage contiguous_gradients reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce
        allgather_partitions allgather_bucket_size overlap_comm compute_grad_norm
        retain_gpu_grad_partition_until_step load_from_fp32_weights elastic_checkpoint offload_param
        offload_optimizer zenflow reflow sub_group_size cpu_offload_param cpu_offload_use_pin_memory
        cpu_offload prefetch_bucket_size param_persistence_threshold model_persistence_threshold
        max_live_parameters max_reuse_distance gather_16bit_weights_on_model_save
        gather_fp16_weights_on_model_save module_granularity_threshold
        use_all_reduce_for_fetch_params allgather_sequential ignore_unused_parameters legacy_stage1
        round_robin_gradients parameter_alignment zero_hpz_partition_size zero_quantized_weights
        zero_quantized_nontrainable_weights zero_quantized_gradients memory_efficient_linear
        pipeline_loading_checkpoint override_module_apply log_trace_cache_warnings
        enable_sanity_checks save_muon_momentum_buffer_in_memory leaf_module
    """,
    "zero_optimization.offload_param": """
        device nvme_path buffer_count buffer_size max_in_cpu pin_memory
    """,
    "tensor_parallel": """
        dtype autotp_size tp_overlap_comm vocab_parallel_lm_head vocab_parallel_ce_backend
        vocab_parallel_embedding tensor_parallel tp injection_policy_tuple partition_config
        preset_model keep_module_on_host replace_with_kernel_inject kernel_inject
    """,
    "tensor_parallel.tp": "tp_size tp_grain_size mpu tp_group",
    "expert_parallel": """
        enabled autoep_size expert_tensor_parallel_size validate_folding_routing async_split_plan
        preset_model moe_layer_pattern expert_pattern router_pattern use_grouped_mm
        disable_triton_grouped_mm route_norm route_scale score_apply combine_impl row_weighting_impl
        gate_up_impl overlap_weight_grad deferred_dw_flush_period deferred_dw_rows_per_expert
        comm_backend comm_num_sm comm_qp_margin comm_max_tokens_per_rank skip_recompute_combine
        num_expert_groups num_limited_groups score_func top_k load_balance_coeff
        routed_scaling_factor expert_w1 expert_w2 expert_w3 num_experts_attr top_k_attr
        has_shared_experts shared_experts_pattern shared_experts_gate_pattern expert_activation
    """,
}


def cuts_layers(config: ZeroConfig) -> bool:
    """Return whether AutoTP or AutoEP will replace layers with this rank's shards of them."""
    degree = _section(config, "tensor_parallel").get("autotp_size")
    return degree not in (None, 0, 1) or cuts_experts(config)


def cuts_experts(config: ZeroConfig) -> bool:
    """Return whether AutoEP is enabled."""
    return bool(_section(config, "expert_parallel").get("enabled"))


def unknown_keys(config: ZeroConfig) -> Iterator[str]:
    """Yield the dotted names of unknown keys that may change where parameters live."""
    for key in config.values:
        if _MOVES_PARAMETERS.search(str(key)) and key not in _KNOWN_AT_THE_TOP.split():
            yield key
    for path, known in _KNOWN.items():
        for key in _section(config, path):
            if str(key).removeprefix("stage3_") not in known.split():
                yield f"{path}.{key}"


def refuse_unknown_keys(config: ZeroConfig) -> None:
    if unknown := list(unknown_keys(config)):
        raise ValueError(
            f"The DeepSpeed config sets {', '.join(unknown)}, which may change where parameters "
            f"live. paraminit knows the keys of DeepSpeed {TESTED_VERSION} only. Remove the key, "
            "upgrade paraminit, or leave this model to DeepSpeed alone."
        )


def _section(config: ZeroConfig, path: str) -> dict[str, Any]:
    section: Any = config.values
    for key in path.split("."):
        section = section.get(key) if isinstance(section, dict) else None
    return section if isinstance(section, dict) else {}
