"""DeepSpeed's keys: the allocator's peak in a stock job on 4 GPUs, beside the plan."""

import contextlib
import gc
import warnings
from unittest import mock

import torch
import torch.distributed as dist

from tests.gpu import SIMULATED, own_gpu, run_on_gpus, simulator
from tests.planner import measure, on_gpus
from tests.planner.on_gpus import Case, llama, mixtral, tied_llama
from tests.zero import quick_deepspeed, zero_config

FLOAT32_SUMS = {"data_types": {"grad_accum_dtype": "fp32"}}
HALF_STATE = {
    "bf16": {"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
}
MICROBATCHES = {"gradient_accumulation_steps": 2}
TP = {"tensor_parallel": {"autotp_size": 2}}
PRESET = {"tensor_parallel": {"autotp_size": 2, "preset_model": "llama"}}
_EXPERTS = {"enabled": True, "autoep_size": 2, "preset_model": "mixtral", "use_grouped_mm": False}
EP = {"expert_parallel": _EXPERTS}


def case(stage, keys=None, build=llama, checkpointed=True, **zero):
    config = zero_config(stage, "bf16", **(measure.TIGHT if stage == 3 else {}), **zero)
    return Case(build, {"deepspeed": config | (keys or {})}, checkpointed, ranks=4)


def offload(ratio):
    return {"offload_optimizer": {"device": "cpu", "ratio": ratio}, "sub_group_size": 20_000}


CASES = {
    "hpz": case(3, zero_hpz_partition_size=2),
    "offload": case(3, **offload(1.0)),
    "offload of 0.3": case(3, **offload(0.3)),
    "offload, stage 2": case(2, offload_optimizer={"device": "cpu"}),
    "offload, stage 1": case(1, offload_optimizer={"device": "cpu"}),
    "offload of float32 sums, stage 2": case(2, FLOAT32_SUMS, offload_optimizer={"device": "cpu"}),
    "offload of float32 sums, stage 1": case(1, FLOAT32_SUMS, offload_optimizer={"device": "cpu"}),
    "overlap_comm": case(2, overlap_comm=True, reduce_bucket_size=10**6),
    "autotp with a tie": case(2, TP, tied_llama),
    "autotp with a preset": case(2, PRESET),
    "autotp without checkpoints": case(2, TP, checkpointed=False),
    "autoep without checkpoints": case(2, EP, mixtral, checkpointed=False),
    "autotp and autoep": case(2, TP | EP, mixtral),
    **{
        f"{name}, stage {stage}": case(stage, keys, build)
        for name, keys, build in [
            ("no key", {}, llama),
            ("float32 sums", FLOAT32_SUMS, llama),
            ("bfloat16 state", HALF_STATE, llama),
            ("microbatches", MICROBATCHES, llama),
            ("autotp", TP, llama),
            ("autoep", EP, mixtral),
        ]
        for stage in (1, 2, 3)
    },
}


class OffloadedAdam(torch.optim.AdamW):
    """A partial offload asks for DeepSpeed's CPU optimizer, which takes a minute to compile."""

    adam_w_mode = True

    def grad_scale_supported(self):
        return False


def peak_of(case):
    """In the second step, above what earlier cases have left behind."""
    gc.collect()
    before, config = torch.cuda.memory_allocated(), case.sharding["deepspeed"]
    torch.manual_seed(0)
    model = case.build()
    if case.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model.train()
    deepspeed = quick_deepspeed()
    with mock.patch.object(deepspeed.runtime.zero.stage3, "DeepSpeedCPUAdam", OffloadedAdam):
        engine, *_ = deepspeed.initialize(model=model, config=config, optimizer=_optimizer(config))
    batch = {k: v.to(own_gpu()) if torch.is_tensor(v) else v for k, v in case.batch().items()}
    for _ in range(2):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        for _ in range(config.get("gradient_accumulation_steps", 1)):
            engine.backward(engine(**batch).loss)
            engine.step()
    return torch.cuda.max_memory_allocated() - before


def _optimizer(config):
    from deepspeed.moe.utils import configure_moe_param_groups

    is_offloaded = "offload_optimizer" in config["zero_optimization"]
    grouped = configure_moe_param_groups if "expert_parallel" in config else list
    return lambda given: (OffloadedAdam if is_offloaded else torch.optim.AdamW)(grouped(given))


def peak_on_this_rank(name):
    warnings.simplefilter("ignore")
    with simulator.fused_attention() if SIMULATED else contextlib.nullcontext():
        peak = peak_of(CASES[name])
    dist.barrier()
    return peak


def planned_over_measured(name):
    """Each case has a launch of its own, since DeepSpeed keeps its groups for good."""
    measured = max(run_on_gpus(4, peak_on_this_rank, name, backend="nccl"))
    return on_gpus.planned(CASES[name]) / measured
