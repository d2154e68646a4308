"""A small Llama, and the check that it is on this rank's GPU and trains as on the CPU."""

import importlib.util
import os

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import LlamaConfig, LlamaForCausalLM

from paraminit import InitContext, fingerprint
from tests.gpu import RANKS, SIMULATED, own_gpu

CPU = torch.device("cpu")
VOCABULARY = 131

# Ranks as a launcher leaves them, and ranks that have selected their GPU and started NCCL.
launched = pytest.mark.cuda(ranks=RANKS)
joined = pytest.mark.cuda(ranks=RANKS, backend="nccl")


def needs(library):
    return pytest.mark.skipif(not importlib.util.find_spec(library), reason=f"needs {library}")


def rank():
    return int(os.environ["RANK"])


def world_size():
    return int(os.environ["WORLD_SIZE"])


def mesh(kind="cuda"):
    return init_device_mesh(kind, (world_size(),))


def llama(seed=0, **options):
    if seed is not None:
        torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    fixed = {"num_hidden_layers": 2, "vocab_size": VOCABULARY, "use_cache": False}
    return LlamaForCausalLM(LlamaConfig(**sizes | fixed | options))


def lazy(build=llama, device=None, **options):
    with InitContext(device, lazy=True, **options):
        return build()


def stock_shard(model, **options):
    for module in (*model.model.layers, model):
        fully_shard(module, **options)
    return model


def checkpoint_of(model, folder):
    save_file(model.state_dict(), path := folder / f"rank{rank()}.safetensors")
    return path


def batches():
    generators = (torch.Generator().manual_seed(step) for step in range(3))
    return [torch.randint(VOCABULARY, (4, 8), generator=generator) for generator in generators]


def losses(model, device=CPU):
    """On the CPU, of one process that sees the whole batch; else of ranks that share it."""
    optimizer, found = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.5), []
    for tokens in batches():
        tokens = tokens if device == CPU else tokens.chunk(world_size())[rank()].to(device)
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if device != CPU and dist.is_initialized():
            dist.all_reduce(loss.detach(), dist.ReduceOp.AVG)
        found.append(loss.item())
    return torch.tensor(found)


def devices_of(tensors):
    return {(t.to_local() if isinstance(t, DTensor) else t).device for t in tensors}


def assert_holds(model, plain, parameters_on=None):
    """The model is on this rank's GPU, and has the bits of `plain`."""
    assert devices_of(model.parameters()) == {parameters_on or own_gpu()}
    assert devices_of(model.buffers()) <= {own_gpu()}
    assert fingerprint(model) == fingerprint(plain)


def assert_trains(model, plain, parameters_on=None, tolerance=1e-5 if SIMULATED else 1e-3):
    assert_holds(model, plain, parameters_on)
    torch.testing.assert_close(losses(model, own_gpu()), losses(plain), rtol=tolerance, atol=0)
