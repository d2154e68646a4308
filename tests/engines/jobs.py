"""A small Llama, and what one plain process makes of it."""

import contextlib
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import paraminit

STEPS, BATCH, LEARNING_RATE = 3, 12, 0.1


def llama(tied=True):
    """No world size divides its vocabulary."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=67,
        hidden_size=32,
        intermediate_size=52,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=tied,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def mlp():
    return nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Linear(7, 3))


def plain(build=llama, seed=0, dtype=None):
    torch.manual_seed(seed)
    model = build()
    for parameter in model.parameters() if dtype else ():
        parameter.data = parameter.data.to(dtype)
    return model


def lazy(build=llama, seed=0, **options):
    torch.manual_seed(seed)
    with paraminit.InitContext(lazy=True, **options):
        return build()


def batches(rank=0, ranks=1):
    tokens = torch.randint(67, (STEPS, BATCH, 8), generator=torch.Generator().manual_seed(1))
    return tokens.chunk(ranks, dim=1)[rank]


def step(model, optimizer, tokens):
    """Returns the loss. A DeepSpeed engine has its own optimizer."""
    loss = model(tokens, labels=tokens).loss
    if hasattr(model, "backward"):
        model.backward(loss)
        model.step()
    else:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.detach()


def train(model, rank=0, ranks=1):
    """The loss of each step, on this rank's share of the batch."""
    is_engine = hasattr(model, "backward")
    optimizer = None if is_engine else torch.optim.SGD(model.parameters(), LEARNING_RATE)
    return torch.stack([step(model, optimizer, tokens) for tokens in batches(rank, ranks)])


def train_on_all_ranks(model, rank=None, ranks=None):
    """The losses of the whole batch."""
    world = dist.get_world_size()
    losses = train(model, dist.get_rank() if rank is None else rank, ranks or world)
    dist.all_reduce(losses)
    return losses / world


def tensor_parallel(model, mesh):
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    for name in ("self_attn.[qkv]_proj", "mlp.gate_proj", "mlp.up_proj"):
        plan[f"model.layers.*.{name}"] = ColwiseParallel()
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        plan[f"model.layers.*.{name}"] = RowwiseParallel()
    return parallelize_module(model, mesh, plan)


def mesh_of(**sizes):
    from torch.distributed.device_mesh import init_device_mesh

    kind = "cuda" if torch.distributed.get_backend() == "nccl" else "cpu"
    return init_device_mesh(kind, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def whole_tensors(model):
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers())
    return {name: t.full_tensor() if hasattr(t, "full_tensor") else t for name, t in named}


def assert_same_values(model, expected):
    torch.testing.assert_close(whole_tensors(model), whole_tensors(expected), rtol=0, atol=0)


def failing_on(rank):
    """On that rank, making random values fails."""
    if dist.get_rank() != rank:
        return contextlib.nullcontext()
    return mock.patch("paraminit.rng.fill", side_effect=RuntimeError("out of memory"))


@contextlib.contextmanager
def peak_memory():
    """Gives a function for how far resident memory has risen above its level at entry."""

    def status(key):
        return int(Path("/proc/self/status").read_text().split(key)[1].split()[0]) << 10

    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS:")
    yield lambda: status("VmHWM:") - before
