"""Models for tensor and expert parallelism, and their training on ranks and in one process."""

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel

from paraminit import fingerprint
from tests.oracle import whole

VOCABULARY = 101
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 52,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "use_cache": False,
    "pad_token_id": 60,
}


def causal(kind, **options):
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    return transformers.AutoModelForCausalLM.from_config(config)


def llama():
    return causal("llama", tie_word_embeddings=True, attention_bias=True, intermediate_size=51)


def mixtral():
    return causal("mixtral", num_local_experts=4)


def qwen3_moe():
    return causal("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)


def deepseek():
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    ranks = {"q_lora_rank": 16, "kv_lora_rank": 8, "moe_intermediate_size": 16}
    heads = {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
    others = {"first_k_dense_replace": 1, "num_key_value_heads": 4}
    return causal("deepseek_v3", **experts | ranks | heads | others)


def with_lora(model, **options):
    from peft import LoraConfig, get_peft_model

    options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options
    return get_peft_model(model, LoraConfig(**options))


def lora_llama():
    return with_lora(llama())


class Experts(nn.Module):
    """Every token visits every expert, so the ranks exchange all of their tokens."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(16, 4)
        self.stack = nn.Parameter(torch.randn(4, 16, 16) / 4)

    def forward(self, x):
        shares, stack = self.router(x).softmax(-1), self.stack
        if not isinstance(stack, DTensor):
            return torch.einsum("bte,btd,edf->btf", shares, x, stack)
        mesh = stack.device_mesh
        x, shares = (DTensor.from_local(t, mesh, [Shard(0)]) for t in (x, shares))
        x, shares = (t.full_tensor(grad_placements=[Partial()]) for t in (x, shares))
        own = shares.chunk(mesh.size(), -1)[mesh.get_local_rank()]
        part = torch.einsum("bte,btd,edf->btf", own, x, stack.to_local())
        return DTensor.from_local(part, mesh, [Partial()]).redistribute(mesh, [Shard(0)]).to_local()


class OneExpertEach(ParallelStyle):
    def _apply(self, module, mesh):
        module.stack = nn.Parameter(distribute_tensor(module.stack, mesh, [Shard(0)]))
        return module


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.experts = nn.Linear(16, 24), nn.Linear(24, 16), Experts()

    def forward(self, x):
        x = x + self.down(self.up(x).tanh())
        return x + self.experts(x)


class Own(nn.Module):
    """A model that has no plan."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY)
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, tokens, labels):
        logits = self.head(self.blocks(self.embedding(tokens)))
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return transformers.modeling_outputs.CausalLMOutput(loss=loss)


def tp_plan():
    return {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}


def ep_plan():
    return {"blocks.*.experts": OneExpertEach()}


def train(model, share=0, shares=1, device="cpu"):
    """The losses of three steps. Plain SGD shows a gradient that has the wrong scale."""
    optimizer, losses = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.3), []
    for step in range(3):
        batch = torch.randint(VOCABULARY, (4, 7), generator=torch.Generator().manual_seed(step))
        tokens = batch.chunk(shares)[share].to(device)
        loss = model.train()(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def assert_trains_as(model, plain, tensor_parallel=1, device="cpu", tolerance=1e-5):
    """Neighbouring ranks share a batch."""
    assert fingerprint(model) == fingerprint(plain)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    losses = train(model, rank // tensor_parallel, ranks // tensor_parallel, device)
    dist.all_reduce(losses)
    close = {"rtol": tolerance, "atol": tolerance}
    torch.testing.assert_close(losses.cpu() / ranks, train(plain), **close)
    trained = {name: whole(p.detach()).cpu() for name, p in model.named_parameters()}
    torch.testing.assert_close(trained, dict(plain.named_parameters()), **close)
