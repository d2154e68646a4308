"""Real training steps, and the bytes of their tensors. This shares no code with the planner."""

import functools
import gc
import warnings
import weakref

import torch
import torch.distributed as dist
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import paraminit
from tests.oracle import lazily
from tests.zero import quick_deepspeed, zero_config

# Odd sizes, so that shards are padded.
SIZES = {"hidden_size": 96, "intermediate_size": 251, "num_attention_heads": 4}


def llama():
    config = transformers.LlamaConfig(vocab_size=501, num_hidden_layers=3, **SIZES)
    return transformers.LlamaForCausalLM(config)


def t5():
    sizes = {"vocab_size": 501, "d_model": 96, "d_kv": 24, "d_ff": 251, "num_layers": 2}
    config = transformers.T5Config(**sizes, num_heads=4, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


def vit():
    config = transformers.ViTConfig(image_size=48, patch_size=8, num_hidden_layers=3, **SIZES)
    return transformers.ViTForImageClassification(config)


def frozen_llama():
    model = llama().requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.q_proj.requires_grad_(True)
    return model


def batch_for(build, samples):
    if build is vit:
        labels = torch.zeros(samples, dtype=torch.long)
        return {"pixel_values": torch.randn(samples, 3, 48, 48), "labels": labels}
    tokens = torch.randint(500, (samples, 40))
    return {"input_ids": tokens, "labels": tokens, "use_cache": False}


# With its defaults DeepSpeed keeps all of a small model gathered. This makes it act as on a large.
TIGHT = {
    "stage3_max_reuse_distance": 100_000,
    "stage3_prefetch_bucket_size": 30_000,
    "stage3_param_persistence_threshold": 100,
}
SHARDINGS = {
    "fsdp2": {},
    "zero3": {"deepspeed": zero_config(3, **TIGHT)},
    "fsdp2 bf16": {"param_dtype": "bf16", "reduce_dtype": "fp32"},
    "fsdp2 kept": {"reshard_after_forward": False},
    "zero3 bf16": {"deepspeed": zero_config(3, "bf16", **TIGHT)},
    "zero3 kept": {"deepspeed": zero_config(3)},
    "fsdp1": {"engine": "fsdp1"},
    "ddp": {"engine": "ddp"},
    **{f"zero{stage}": {"deepspeed": zero_config(stage)} for stage in (2, 1, 0)},
    **{f"zero{stage} bf16": {"deepspeed": zero_config(stage, "bf16")} for stage in (2, 0)},
}


def case(build, sharding, checkpointed):
    """Without checkpoints activations make most of the peak, and with them the engine does."""
    config = {"sharding": SHARDINGS[sharding], "checkpointing": checkpointed}
    config |= {"storage": {"dtype": "fp8"}} if build is frozen_llama else {}
    name = f"{build.__name__} {sharding}{' checkpointed' * checkpointed}"
    return name, (build, config, 2 if checkpointed else 4)


MAIN = dict(
    case(build, sharding, checkpointed)
    for build in (llama, t5, vit)
    for sharding in ("fsdp2", "zero3")
    for checkpointed in (False, True)
)
OTHERS = dict(
    [case(llama, sharding, True) for sharding in list(SHARDINGS)[2:]]
    + [case(frozen_llama, sharding, True) for sharding in ("fsdp2", "zero3")]
)


def storages_of(tensors):
    for tensor in tensors:
        tensor = getattr(tensor, "_local_tensor", tensor)
        if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
            if not tensor.is_meta:
                yield tensor.untyped_storage()


def bytes_of(tensors):
    return sum(storage.nbytes() for storage in set(storages_of(tensors)))


def live_storages():
    gc.collect()
    return storages_of(item for item in gc.get_objects() if issubclass(type(item), torch.Tensor))


class Census(TorchDispatchMode):
    """Adds up all live storages after each operator. FSDP resizes them, so it asks every time."""

    def __init__(self, foreign):
        super().__init__()
        self.foreign = foreign
        self.storages = weakref.WeakSet(s for s in live_storages() if s not in foreign)
        self.peak = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind.__name__ in ("DTensor", "UpcastWeight") for kind in types):
            return NotImplemented  # to see the operators that they run
        output = op(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]
        if fresh := [s for s in storages_of(tensors) if s not in self.storages]:
            self.storages.update(fresh)
        if fresh or not getattr(op, "is_view", False):
            self.peak = max(self.peak, sum(map(torch.UntypedStorage.nbytes, self.storages)))
        return output


class TorchTrainer:
    def __init__(self, model, config):
        self.model = model
        self.optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)

    def step(self, batch):
        self.optimizer.zero_grad()
        self.model(**batch).loss.backward()
        self.optimizer.step()

    def held(self):
        parameters = list(self.model.parameters())
        return {
            "parameters": bytes_of(parameters),
            "gradients": bytes_of(p.grad for p in parameters if p.grad is not None),
            "optimizer": bytes_of(state_of(self.optimizer)),
        }


class ZeroTrainer:
    def __init__(self, model, config):
        optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
        self.engine, *_ = quick_deepspeed().initialize(
            model=model, config=config["sharding"]["deepspeed"], optimizer=optimizer
        )

    def step(self, batch):
        self.engine.backward(self.engine(**batch).loss)
        self.engine.step()

    def held(self):
        if self.engine.zero_optimization_stage() < 3:
            return {"parameters": bytes_of(self.engine.parameters())}
        zero, shards = self.engine.optimizer, [p.ds_tensor for p in self.engine.parameters()]
        state = [*state_of(zero.optimizer), *zero.fp32_partitioned_groups_flat]
        return {
            "parameters": bytes_of(shards),
            "gradients": bytes_of([zero.grad_partitions_flat_buffer]),
            "optimizer": bytes_of([*state, *shards]) - bytes_of(shards),
        }


def state_of(optimizer):
    return [t for state in optimizer.state.values() for key, t in state.items() if key != "step"]


def measure(build, config, samples):
    """This rank's bytes in the second step: DeepSpeed looks ahead only once it has seen a step."""
    is_zero = "deepspeed" in config.get("sharding", {})
    if is_zero:
        quick_deepspeed()
    foreign = weakref.WeakSet(live_storages())
    batch = batch_for(build, samples)
    trainer = (ZeroTrainer if is_zero else TorchTrainer)(
        paraminit.prepare(lazily(build), config), config
    )
    trainer.step(batch)
    if not is_zero:
        trainer.optimizer.zero_grad()
    with Census(foreign) as census:
        trainer.step(batch)
    return trainer.held() | {"peak": census.peak}


def planned_and_measured(cases):
    """Ranks take turns to plan, inside the job's process group."""
    warnings.simplefilter("ignore")
    gc.freeze()  # or each census would walk all imported modules
    rank, ranks = dist.get_rank(), dist.get_world_size()
    plan = functools.partial(paraminit.plan, world_size=ranks, device="cpu")
    planned = {
        name: plan(build, config, example_inputs=batch_for(build, samples)).per_rank_bytes
        for name, (build, config, samples) in list(cases.items())[rank::ranks]
    }
    return planned, {name: measure(*case) for name, case in cases.items()}


def compare(results):
    """For each case, the plan and the fullest rank's figures."""
    planned = {name: figures for plans, _ in results for name, figures in plans.items()}
    return {
        name: (
            planned[name],
            {part: max(rank[name][part] for _, rank in results) for part in parts},
        )
        for name, parts in results[0][1].items()
    }
