"""Tiny models under each of DeepSpeed's own layouts, for tests on 4 real ranks.

`LAYOUTS[name].start(stage)` gives a running engine that was made without paraminit, and
`LAYOUTS[name].plain()` the same model in one process. DeepSpeed keeps its groups in globals, which
`start` resets, so one set of ranks can go through many layouts.
"""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn

from tests.zero import quick_deepspeed, zero_config

WORLD_SIZE, VOCABULARY, WIDTH = 4, 50, 24
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def causal_lm(model_type, seed=0, **sizes):
    """Biases and norms are random too, so that a misplaced element shows."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for tensor in model.state_dict().values():
        if tensor.dim() == 1 and tensor.is_floating_point():
            tensor.add_(torch.rand(tensor.shape) / 10)
    return model


def forget_groups():
    """Also starts DeepSpeed's own wrapper of the process group."""
    from deepspeed.utils import groups

    quick_deepspeed().init_distributed(dist.get_backend())
    for name, value in vars(groups).items():
        if name.startswith("_") and name.isupper():
            setattr(groups, name, {} if isinstance(value, dict) else None)
    groups.mpu = groups.mesh_device = None
    groups.expert_tensor_parallel_world_size = 1


def tokens_of(replica):
    generator = torch.Generator().manual_seed(replica)
    return torch.randint(VOCABULARY, (1, 8), generator=generator)


@dataclass
class Layout:
    """`plain(seed=)` builds the whole model, and `own(seed=)` what a rank gives to DeepSpeed."""

    plain: Callable[..., nn.Module]
    settings: dict = field(default_factory=dict)
    stages: tuple[int, ...] = (0, 1, 2, 3)
    own: Callable[..., nn.Module] | None = None
    mpu: Callable[[], object] = lambda: None

    def config(self, stage, precision=None):
        small = {"stage3_param_persistence_threshold": 30} if stage == 3 else {}
        return zero_config(stage, precision, **small) | copy.deepcopy(self.settings)

    def start(self, stage, precision=None, *, model=None, seed=0, optimizer=torch.optim.AdamW):
        from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer

        def make_optimizer(parameters):
            group = {"params": list(parameters), "name": "all"}
            return optimizer(split_params_into_different_moe_groups_for_optimizer(group), lr=0.01)

        deepspeed = quick_deepspeed()
        deepspeed.init_distributed(dist.get_backend())
        forget_groups()
        model = (self.own or self.plain)(seed=seed) if model is None else model
        config = self.config(stage, precision)
        return deepspeed.initialize(
            model=model, config=config, optimizer=make_optimizer, mpu=self.mpu()
        )[0]


def loss_of(model, tokens):
    if isinstance(getattr(model, "module", model), transformers.PreTrainedModel):
        return model(tokens, labels=tokens, use_cache=False).loss
    return cross_entropy(model(tokens), tokens)


def cross_entropy(logits, tokens):
    return F.cross_entropy(logits.flatten(0, 1).float(), tokens.flatten())


def own_tokens(engine):
    """The ranks that split one replica take the same batch."""
    return tokens_of(engine.data_parallel_group.rank()).to(engine.device)


def train_step(engine):
    tokens = own_tokens(engine)
    if engine.pipeline_parallelism:
        return engine.train_batch(iter([(tokens, tokens)]))
    engine.backward(loss := loss_of(engine, tokens))
    engine.step()
    return loss.detach()


# DeepSpeed's own MoE layer


class WithMoe(nn.Module):
    def __init__(self, ep_size):
        from deepspeed.moe.layer import MoE

        super().__init__()
        expert = nn.Sequential(nn.Linear(WIDTH, 10), nn.Tanh(), nn.Linear(10, WIDTH))
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.moe = MoE(WIDTH, expert, 4, ep_size, min_capacity=8, use_rts=False)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.moe(self.embed(tokens))[0])

    @property
    def experts(self):
        return self.moe.deepspeed_moe.experts.deepspeed_experts


def whole_moe(seed=0):
    torch.manual_seed(seed)
    model = WithMoe(1)
    for parameter in model.experts.parameters():
        nn.init.normal_(parameter, std=0.1)
    return model


def own_moe(seed=0):
    whole, model = whole_moe(seed), WithMoe(2)
    model.load_state_dict(whole.state_dict(), strict=False)
    for number, expert in enumerate(model.experts):
        expert.load_state_dict(whole.experts[dist.get_rank() % 2 * 2 + number].state_dict())
    return model


# A pipeline, whose first and last stage share the embedding


class Stacked(nn.Module):
    """What `PipelineModule` is with one stage."""

    def __init__(self, seed=0):
        super().__init__()
        self.tied_modules = nn.ModuleDict({"embed": _seeded(nn.Embedding, seed, VOCABULARY, WIDTH)})
        for number in (1, 2, 3, 4):
            self.add_module(str(number), _seeded(nn.Linear, seed + number, WIDTH, WIDTH))

    def forward(self, tokens):
        embed, *layers = self.children()
        return _as_head(embed["embed"], nn.Sequential(*layers)(embed["embed"](tokens)))


def _seeded(cls, seed, *sizes):
    torch.manual_seed(seed)
    return cls(*sizes)


def _as_head(embedding, hidden):
    return F.linear(hidden, embedding.weight)


def pipeline(seed=0, stages=2):
    from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec

    layers = [
        TiedLayerSpec("embed", nn.Embedding, VOCABULARY, WIDTH),
        *(LayerSpec(nn.Linear, WIDTH, WIDTH) for _ in range(4)),
        TiedLayerSpec("embed", nn.Embedding, VOCABULARY, WIDTH, forward_fn=_as_head),
    ]
    seeding = {"seed_layers": True, "seed_fn": torch.manual_seed, "base_seed": seed}
    return PipelineModule(
        layers, stages, loss_fn=cross_entropy, partition_method="uniform", **seeding
    )


# Megatron's style: the model cuts its own layers


class Mpu:
    """Neighbouring ranks split one replica."""

    def __init__(self):
        self.tensor, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
        self.data, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        for name, group in (("model", self.tensor), ("data", self.data)):
            setattr(self, f"get_{name}_parallel_group", lambda group=group: group)
            setattr(self, f"get_{name}_parallel_rank", group.rank)
            setattr(self, f"get_{name}_parallel_world_size", group.size)


shared_mpu = functools.cache(Mpu)


class Gated(nn.Module):
    """With a `group`, `up` is column-parallel in two blocks, and `down` is row-parallel."""

    def __init__(self, seed=0, group=None):
        super().__init__()
        torch.manual_seed(seed)
        self.group, self.embed = group, nn.Embedding(VOCABULARY, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 20), nn.Linear(10, VOCABULARY, bias=False)
        if group is not None:
            self._cut(self.up.weight, 0, 2)
            self._cut(self.up.bias, 0, 2)
            self._cut(self.down.weight, 1, 1)

    def _cut(self, parameter, dim, stride):
        blocks = parameter.data.chunk(self.group.size() * stride, dim)
        parameter.data = torch.cat(blocks[self.group.rank() :: self.group.size()], dim)
        parameter.tensor_model_parallel = True
        parameter.partition_dim, parameter.partition_stride = dim, stride

    def forward(self, tokens):
        from deepspeed.module_inject.layers import ColumnParallel, RowParallel

        hidden = ColumnParallel.apply(self.group, self.embed(tokens))
        gate, up = self.up(hidden).chunk(2, -1)
        return RowParallel.apply(self.group, self.down(gate.sigmoid() * up), False)


def autotp(model_type, size=2, stages=(0, 1, 2, 3), sizes=None, **settings):
    plain = functools.partial(causal_lm, model_type, **sizes or {})
    return Layout(plain, {"tensor_parallel": {"autotp_size": size, **settings}}, stages)


def autoep(model_type, size=2, stages=(0, 1, 2, 3), sizes=None, **settings):
    plain = functools.partial(causal_lm, model_type, num_experts_per_tok=2, **sizes or {})
    experts = {"enabled": True, "autoep_size": size, "use_grouped_mm": False}
    return Layout(plain, {"expert_parallel": experts, **settings}, stages)


def rules(*rules):
    specs = [
        {"patterns": [pattern], "partition_type": kind, **more} for pattern, kind, more in rules
    ]
    return {"use_default_specs": False, "layer_specs": specs}


_TIED = {"tie_word_embeddings": True}
_NO_DROPOUT = {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
_MIXTRAL = {"num_local_experts": 4}
_QWEN_MOE = {"num_experts": 4, "moe_intermediate_size": 12, "shared_expert_intermediate_size": 8}
_DEEPSEEK = {
    **{"n_routed_experts": 4, "moe_intermediate_size": 12, "first_k_dense_replace": 1},
    **{"n_group": 1, "topk_group": 1, "num_key_value_heads": 4, "kv_lora_rank": 8},
    **{"q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4},
}
_FOLDED = {"tensor_parallel": {"autotp_size": 2}}
LAYOUTS = {
    "autotp": autotp("llama", sizes={"attention_bias": True, "mlp_bias": True}),
    "autotp_uneven": autotp("llama", sizes={"num_attention_heads": 6, "num_key_value_heads": 3}),
    "autotp_fewer_heads_than_ranks": autotp("llama", 4, (0, 1, 2), {"num_key_value_heads": 1}),
    "autotp_tied": autotp("llama", sizes=_TIED, vocab_parallel_lm_head=False),
    "autotp_tied_vocabulary": autotp("llama", sizes=_TIED, vocab_parallel_lm_head=True),
    "autotp_vocabulary": autotp("llama", vocab_parallel_embedding=True),
    "autotp_tied_hidden": autotp(
        "llama", sizes=_TIED, partition_config=rules((r".*lm_head\.weight", "row", {}))
    ),
    "autotp_packed": autotp(
        "phi3",
        partition_config=rules(
            (r".*gate_up_proj\.weight", "column", {"shape": [2, -1], "partition_dim": 0}),
            (r".*down_proj\.weight", "row", {}),
        ),
    ),
    "autotp_heads_interleaved": autotp("gpt_neox"),
    "autotp_fused_qkv": autotp(
        "falcon", sizes={"multi_query": False, "bias": True, "num_key_value_heads": 4}
    ),
    "autotp_replicated_kv": autotp("gpt_bigcode", sizes={"num_key_value_heads": 1, **_NO_DROPOUT}),
    "autoep": autoep("mixtral", sizes=_MIXTRAL),
    "autoep_shared": autoep("qwen2_moe", 4, sizes=_QWEN_MOE),
    "autoep_score_bias": autoep("deepseek_v3", sizes=_DEEPSEEK),
    "folded": autoep("mixtral", stages=(0, 1, 2), sizes=_MIXTRAL, **_FOLDED),
    "folded_shared": autoep("qwen2_moe", 4, stages=(0, 1, 2), sizes=_QWEN_MOE, **_FOLDED),
    "moe": Layout(whole_moe, stages=(0, 1, 2), own=own_moe),
    "pipeline": Layout(Stacked, stages=(0, 1), own=pipeline),
    "pipeline_of_4": Layout(Stacked, stages=(0, 1), own=functools.partial(pipeline, stages=4)),
    "mpu": Layout(Gated, own=lambda seed: Gated(seed, shared_mpu().tensor), mpu=shared_mpu),
}
