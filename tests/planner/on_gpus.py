"""The allocator's peak in real training steps on GPUs, beside plans made without one."""

import contextlib
import gc
import warnings
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import paraminit
from tests.gpu import SIMULATED, own_gpu, run_on_gpus, simulator
from tests.oracle import lazily
from tests.planner import measure
from tests.recipe import layouts

SIZES = {"vocab_size": 501, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4}
BF16 = {"param_dtype": "bf16", "reduce_dtype": "fp32"}


def llama():
    return layouts.causal("llama", **SIZES)


def tied_llama():
    return layouts.causal("llama", **SIZES | {"vocab_size": 2001}, tie_word_embeddings=True)


def lora():
    return layouts.with_lora(llama(), r=16)


def mixtral():
    return layouts.causal("mixtral", **SIZES, num_local_experts=4)


def gpt2():
    sizes = {"n_embd": 128, "n_layer": 4, "n_head": 4, "vocab_size": 501, "n_positions": 128}
    return layouts.transformers.GPT2LMHeadModel(layouts.transformers.GPT2Config(**sizes))


class Case(NamedTuple):
    build: Any
    sharding: dict
    checkpointing: bool = False
    ranks: int = 2
    stages: int = 1

    @property
    def config(self):
        return {"sharding": self.sharding, "checkpointing": self.checkpointing}

    def batch(self):
        """Without checkpoints activations make most of the peak, and with them the engine does."""
        shape = (1, 64) if self.checkpointing else (4, 128)
        tokens = torch.randint(500, shape, generator=torch.Generator().manual_seed(0))
        return {"input_ids": tokens, "labels": tokens, "use_cache": False}


TP, EP = {"tensor_parallel": 2}, {"expert_parallel": 2}
ENGINES = {name: Case(llama, sharding, True) for name, sharding in measure.SHARDINGS.items()}
ENGINES |= {
    "fused attention and dropout": Case(gpt2, {}),
    "flash attention": Case(llama, BF16),
    "unfused attention": Case(llama, {}),
    "lora": Case(lora, BF16),
    "lora checkpointed": Case(lora, BF16, True),
}
LAYOUTS = {
    f"{name}{' checkpointed' * checkpointed}": Case(build, sharding, checkpointed, 4, stages)
    for name, (build, sharding, stages) in {
        "tp": (llama, TP | BF16, 1),
        "tp with a tie": (tied_llama, TP, 1),
        "tp with lora": (lora, TP | BF16, 1),
        "ep": (mixtral, EP | BF16, 1),
        "tp and ep": (mixtral, TP | {"expert_parallel": 4}, 1),
        "pp": (llama, BF16, 2),
        "pp alone": (llama, {}, 4),
        "pp and ep": (mixtral, EP | BF16, 2),
    }.items()
    for checkpointed in (False, True)
}
CASES = ENGINES | LAYOUTS


class Stage(nn.Module):
    def __init__(self, model, number, count):
        super().__init__()
        inner, size = model.model, len(model.model.layers) // count
        self.config, self.rotary = model.config, inner.rotary_emb
        self.embedding = inner.embed_tokens if number == 0 else nn.Identity()
        self.layers = inner.layers[number * size : (number + 1) * size]
        self.head = nn.Sequential(*[inner.norm, model.lm_head] * (number == count - 1))

    def forward(self, x):
        x = self.embedding(x)
        positions = self.rotary(x, torch.arange(x.size(1), device=x.device)[None])
        for layer in self.layers:
            x = layer(x, position_embeddings=positions)
        return self.head(x)


class PipelineTrainer:
    def __init__(self, case):
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B
        from transformers.distributed.expert_parallel import apply_expert_parallelism

        def mesh(**inner):
            sizes = {"pp": case.stages, "rest": -1, **inner}
            sizes["rest"] = case.ranks // case.stages // max(inner.values())
            return init_device_mesh("cuda", (*sizes.values(),), mesh_dim_names=tuple(sizes))

        model, dense = lazily(case.build), mesh(tp=1)
        if degree := case.sharding.get("expert_parallel"):
            plan = model._expand_parallel_plan(model.ep_plan)
            apply_expert_parallelism(model, mesh(ep=degree)["ep"], dense["tp"], plan)
        self.number, self.count = dense["pp"].get_local_rank(), case.stages
        module = Stage(model, self.number, self.count)
        paraminit.prepare(module, case.config | {"blocks": "layers"}, mesh=dense["rest"])
        stage = PipelineStage(module, self.number, self.count, own_gpu(), group=dense.get_group(0))

        def loss(logits, labels):
            return model.loss_function(logits, labels, model.config.vocab_size)

        self.schedule = Schedule1F1B(stage, 2 * self.count, loss)
        self.optimizer = torch.optim.AdamW(module.parameters())

    def step(self, batch):
        self.optimizer.zero_grad()
        tokens = batch["input_ids"].repeat(2 * self.count, 1)
        self.schedule.step(*[tokens] * (self.number == 0), target=tokens, return_outputs=False)
        self.optimizer.step()


def peak_of(case):
    """In the second step, above what earlier cases have left behind."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    if case.stages > 1:
        trainer = PipelineTrainer(case)
    else:
        kind = measure.ZeroTrainer if "deepspeed" in case.sharding else measure.TorchTrainer
        trainer = kind(paraminit.prepare(lazily(case.build), case.config), case.config)
    batch = {k: v.to(own_gpu()) if torch.is_tensor(v) else v for k, v in case.batch().items()}
    trainer.step(batch)
    if hasattr(trainer, "optimizer"):
        trainer.optimizer.zero_grad()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    trainer.step(batch)
    return torch.cuda.max_memory_allocated() - before


def peaks_on_this_rank(names):
    warnings.simplefilter("ignore")
    with simulator.fused_attention() if SIMULATED else contextlib.nullcontext():
        peaks = {name: peak_of(CASES[name]) for name in names}
    dist.barrier()
    return peaks


def planned(case):
    options = {"example_inputs": case.batch(), "pipeline_parallel": case.stages, "device": "cuda"}
    with mock.patch("torch.accelerator.current_accelerator", return_value=None):
        result = paraminit.plan(case.build, case.config, world_size=case.ranks, **options)
    return result.per_rank_bytes["peak"]


def planned_over_measured(names):
    """For cases that all have the same number of ranks."""
    ranks = run_on_gpus(CASES[names[0]].ranks, peaks_on_this_rank, names, backend="nccl")
    return {name: planned(CASES[name]) / max(rank[name] for rank in ranks) for name in names}
