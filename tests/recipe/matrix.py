"""Recipes that cover every pair of settings, and how each is trained with and without `prepare`."""

import itertools
from typing import NamedTuple

import peft
import torch
import torch.distributed as dist
import transformers
from torch import nn

import paraminit
from tests.oracle import lazily, plainly, whole
from tests.zero import quick_deepspeed, start_engine, zero_config

STEPS, RATE = 3, 0.5


class Case(NamedTuple):
    engine: str
    weights: str
    checkpointing: str
    storage: str
    norms: str
    compile: str

    def __str__(self):
        return "-".join(self)


LEVELS = Case(
    engine=("fsdp2", "fsdp1", "ddp", "zero2", "zero3"),
    weights=("seeded", "loaded", "real"),
    checkpointing=("none", "full", "selective", "mixed"),
    storage=("none", "e4m3", "e5m2", "bf16"),
    norms=("stock", "low", "fast", "both"),
    compile=("eager", "aot_eager"),
)
CHECKPOINTING = {
    "none": None,
    "full": {"target": "all"},
    "selective": {"target": "all", "mode": "selective"},
    "mixed": {"target": {"offload": [0], "full": {"mlp": [1]}}},
}
STORAGE = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "bf16": torch.bfloat16}


def is_refused(case):
    stores, compiles = case.storage != "none", case.compile != "eager"
    return (case.engine == "fsdp1" and stores) or (case.engine == "zero3" and compiles)


def pairs_in(case):
    return set(itertools.combinations(zip(Case._fields, case, strict=True), 2))


def possible_cases():
    return [case for case in map(Case._make, itertools.product(*LEVELS)) if not is_refused(case)]


def covering_cases():
    """Greedily. Compiling takes most of the time, so an eager case wins if it is nearly as good."""
    candidates = {case: pairs_in(case) for case in possible_cases()}
    left, chosen = set().union(*candidates.values()), []
    while left:
        cost = {"eager": 1, "aot_eager": 1.5}
        chosen.append(max(candidates, key=lambda c: len(candidates[c] & left) / cost[c.compile]))
        left -= candidates[chosen[-1]]
    return chosen


def llama():
    """With a tie, shards of unequal size, and a stock norm beside the hand-written ones."""
    config = transformers.LlamaConfig(
        vocab_size=37,
        hidden_size=16,
        intermediate_size=23,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
        initializer_range=0.2,
    )
    model = transformers.LlamaForCausalLM(config)
    model.model.norm = nn.LayerNorm(16)
    return model


def build():
    """LoRA over a frozen base, of which the norms are trained too."""
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(llama(), lora)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.requires_grad or "norm" in name)
    return model


def save_weights(path):
    torch.manual_seed(123)
    torch.save(build().state_dict(), path)


def config_for(case, weights):
    compiler = {"backend": case.compile, "fullgraph": case.checkpointing != "mixed"}
    is_zero = case.engine.startswith("zero")
    stage = {"stage3_param_persistence_threshold": 0} if case.engine == "zero3" else {}
    return {
        "norms": {
            "low_precision": case.norms in ("low", "both"),
            "fast": case.norms in ("fast", "both"),
        },
        "storage": case.storage != "none" and {"dtype": case.storage},
        "checkpointing": CHECKPOINTING[case.checkpointing],
        "compile": case.compile != "eager" and compiler,
        "sharding": (
            {"deepspeed": zero_config(int(case.engine[-1]), **stage)}
            if is_zero
            else {"engine": case.engine}
        ),
        "materialize": {"weights": weights} if case.weights == "loaded" else None,
    }


def batch(step, rank=0, ranks=1):
    tokens = torch.randint(37, (4, 8), generator=torch.Generator().manual_seed(step))
    tokens = tokens.chunk(ranks)[rank]
    return {"input_ids": tokens, "labels": tokens, "use_cache": False}


def sgd_stepper(model):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], RATE)

    def step(inputs):
        loss = model(**inputs).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def zero_stepper(engine):
    def step(inputs):
        loss = engine(**inputs).loss
        engine.backward(loss)
        engine.step()
        return loss.detach()

    return step


def train_plainly(case, weights):
    """In one process, with nothing of paraminit's but the rounding of stored weights."""
    model = plainly(build)
    if case.weights == "loaded":
        model.load_state_dict(torch.load(weights))
    if case.storage != "none":
        rounded = plainly(build)
        rounded.load_state_dict(model.state_dict())
        paraminit.apply_layerwise_upcasting(rounded, STORAGE[case.storage], torch.float32)
        model.load_state_dict(rounded.state_dict())
    step = sgd_stepper(model)
    losses = torch.stack([step(batch(number)) for number in range(STEPS)])
    return losses, {n: p.detach() for n, p in model.named_parameters() if p.requires_grad}


def trained_weights(model, case):
    from torch.distributed.fsdp import FullyShardedDataParallel

    if case.engine == "fsdp1":
        gathered = FullyShardedDataParallel.summon_full_params(model)
    else:
        gather = quick_deepspeed().zero.GatheredParameters
        gathered = gather(list(model.parameters()), enabled=case.engine == "zero3")
    with gathered:
        named = (model.module if case.engine == "ddp" else model).named_parameters()
        return {name: whole(p).detach().clone() for name, p in named if p.requires_grad}


def applied(model):
    """The traces that the steps leave, since none but storage changes the result."""
    modules = list(model.modules())
    norms = [module for module in modules if type(module).__name__.endswith("Norm")]
    return {
        "modes": [m.forward.mode for m in modules if hasattr(m.forward, "mode")],
        "stored": any(p.dtype == torch.uint8 for p in model.parameters()),
        "low": any(isinstance(norm, paraminit.LPLayerNorm) for norm in norms),
        "fast": any(type(norm).__name__ == "FastLlamaRMSNorm" for norm in norms),
        "compiled": torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0,
    }


def train_prepared(case, weights):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    config = config_for(case, weights)
    model = paraminit.prepare((plainly if case.weights == "real" else lazily)(build), config)
    if deepspeed := config["sharding"].get("deepspeed"):
        step = zero_stepper(start_engine(model, deepspeed, lr=RATE))
    else:
        step = sgd_stepper(model)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    losses = torch.stack([step(batch(number, rank, ranks)) for number in range(STEPS)])
    dist.all_reduce(losses)
    return losses / ranks, trained_weights(model, case), applied(model)


def train_all(cases, weights):
    quick_deepspeed()
    return {case: train_prepared(case, weights) for case in cases}
